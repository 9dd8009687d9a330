"""Tunes the C library's heap, for a process that repeats one step."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stops glibc from returning a step's activations to the kernel, only to fault every page in again next step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)  # A block that is mapped by itself is unmapped when it is freed.
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
