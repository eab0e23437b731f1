"""Asking Linux for huge pages behind a large result, as NumPy does and PyTorch does not.

`malloc` returns large blocks to the system, so each new result is faulted in page by page. That can
take as long as the kernel which fills it.
"""

from __future__ import annotations

import ctypes
import mmap
import sys

LARGE_BYTES = 4 << 20  # a smaller block may not hold one whole huge page


def ask_for_huge_pages(address: int, size: int) -> None:
    """It is only advice, so a refusal is no error."""
    if sys.platform == "linux":
        start = address + -address % mmap.PAGESIZE
        length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


if sys.platform == "linux":
    _libc = ctypes.CDLL(None)
