"""Page-aligned memory, which O_DIRECT can fill and drain with no copy."""

import contextlib
import mmap
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
PAGE = mmap.PAGESIZE
JAX_ALIGNMENT = 64  # On the CPU, JAX takes over memory that is aligned so, and copies any other.
_HUGE_PAGE = 2 * 2**20


def round_up(nbytes: int, unit: int = PAGE) -> int:
    return -(-nbytes // unit) * unit


def packed(lengths: Sequence[int]) -> tuple[list[int], int]:
    """Lays arrays end to end, each starting on a page. Returns their offsets, and the end."""
    offsets, end = [], 0
    for length in lengths:
        offsets.append(round_up(end))
        end = offsets[-1] + length
    return offsets, end


def allocate(nbytes: int) -> Array:
    """Zeroed bytes, in huge pages where there are any: a fault then maps 512 pages, not one."""
    alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE else PAGE
    mapping = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % alignment
    if alignment == _HUGE_PAGE:
        with contextlib.suppress(OSError):  # The kernel may be built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return whole[start : start + nbytes]


def as_bytes(array: Array) -> Array:
    """A flat view; a copy only if the array is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class ThreadBuffer(threading.local):
    """Page-aligned memory of each thread's own, which is reused, and grows as needed."""

    def __init__(self, least_bytes: int = 0) -> None:
        self._least_bytes, self._memory = least_bytes, np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Array:
        """Returns so many bytes, which are valid until this thread's next call."""
        if self._memory.size < nbytes:
            self._memory = allocate(max(nbytes, self._least_bytes))
        return self._memory[:nbytes]
