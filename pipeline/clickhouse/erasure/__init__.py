"""Finds and deletes a person's stored rows: for `forget`, and for a worker that learns more of one who is forgotten."""
