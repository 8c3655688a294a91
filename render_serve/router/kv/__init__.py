"""What each worker holds in its KV cache: its events, and what was sent to it."""
