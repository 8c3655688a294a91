"""Requests whose IDs show how a renderer behaves."""
