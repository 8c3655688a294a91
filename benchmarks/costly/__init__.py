"""Costly requests, and the fleet that they are sent to."""
