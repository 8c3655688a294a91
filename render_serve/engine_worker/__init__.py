"""The scheduler, the paged KV cache, models and sampling."""
