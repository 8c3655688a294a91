"""Hands freed memory back to the system."""

import ctypes


def release_free_memory() -> None:
    """Loading and hashing a tokenizer leave up to 150 MB behind, which glibc would keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
