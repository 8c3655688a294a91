"""Hands freed memory back to the system."""

import ctypes

_M_ARENA_MAX = -8


def share_heaps() -> None:
    """Call it before threads start. glibc gives each a heap, which keeps up to 64 MB for good."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 2)


def release_free_memory() -> None:
    """Loading and hashing a tokenizer leave up to 150 MB behind, which glibc would keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
