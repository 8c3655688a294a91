"""Keeps control-token text from users and tools as text."""
