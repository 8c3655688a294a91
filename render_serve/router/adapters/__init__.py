"""One adapter for each engine: what it can do, and how to ask it for tokens."""
