"""The worker pool, the compatibility gate, the KV index and the routing policy."""
