"""Hands freed memory back to the system."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def limit_idle_heap() -> None:
    """glibc gives each thread a heap, and after one large request would keep 64 MB in each."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_TRIM_THRESHOLD, 8 << 20)
        set_option(_M_MMAP_THRESHOLD, 16 << 20)  # Setting the other stops this one from adapting.


def release_free_memory() -> None:
    """Loading and hashing a tokenizer leave up to 150 MB behind, which glibc would keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
