"""Answers an access request."""
