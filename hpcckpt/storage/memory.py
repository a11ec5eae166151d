"""Page-aligned memory, which O_DIRECT can fill and drain with no copy."""

import contextlib
import mmap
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
    """The offsets of arrays that follow each other, each starting on a page; and the last's end."""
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
    if alignment == _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_PAGE)
    return whole[start : start + nbytes]


def as_bytes(array: Array) -> Array:
    """A flat view; a copy only if the array is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
