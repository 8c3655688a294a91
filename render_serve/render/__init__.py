"""A conversation to prompt text, and that to segments of token IDs."""
