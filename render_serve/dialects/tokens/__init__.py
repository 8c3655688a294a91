"""vLLM's routes that take or give token IDs."""
