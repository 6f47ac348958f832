"""The config file: its settings, and how it is read."""
