"""Keeps a large table's view fast: a settled table in the user's order, and the rounds that bring it up to date."""
