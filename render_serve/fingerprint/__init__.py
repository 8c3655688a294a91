"""Manifests, digests, differences and KV block hashes, as pure functions."""
