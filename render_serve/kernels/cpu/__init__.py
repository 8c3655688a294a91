"""The CPU back end: a small C library, compiled on first use."""
