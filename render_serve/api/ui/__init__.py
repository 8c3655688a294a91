"""The prompt inspector: a static page, and the one route that it reads tokens from."""
