"""Finds out what kind of engine a server is, and whether it renders as we do."""
