"""Writes replies, whole or as server-sent events, in each dialect."""
