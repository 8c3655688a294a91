"""Requests to token IDs, and token IDs back to replies. No HTTP and no torch."""
