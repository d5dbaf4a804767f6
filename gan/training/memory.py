"""Keeping a step's working memory for the next step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["reusing_memory"]

# The options of glibc's mallopt.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -2, -3, -4, -8
_DURING = {_TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 2**26, _MMAP_MAX: 0}
# The defaults, with the two thresholds where glibc itself puts them once it has freed large blocks.
_AFTER = {_TRIM_THRESHOLD: 2**26, _TOP_PAD: 2**17, _MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25}


@contextmanager
def reusing_memory(*, whole_process: bool = False) -> Iterator[None]:
    """A block in which glibc keeps freed memory. With another C library it does nothing.

    On a CPU, XLA allocates a step's working memory at every call, and the kernel must clear each fresh page.

    Args:
        whole_process: A thread's own heap holds no block over 64 MB, so make all later threads share the main
            one. That cannot be undone, and helps only before JAX's first computation.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in (_DURING | ({_ARENA_MAX: 1} if whole_process else {})).items():
        libc.mallopt(*option)
    try:
        yield
    finally:
        for option in _AFTER.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
