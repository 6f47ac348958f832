"""What operators do to a running copy: replay, rebuild, and retry dead letters."""
