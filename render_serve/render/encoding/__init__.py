"""Prompt text to token IDs."""
