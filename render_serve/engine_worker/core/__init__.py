"""The synchronous engine. It needs torch, NumPy and xxhash, and no web library."""
