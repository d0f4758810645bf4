"""Returns freed memory to the system."""

import ctypes


def trim() -> None:
    """Only glibc keeps what a dump has freed, and only it has this call."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
