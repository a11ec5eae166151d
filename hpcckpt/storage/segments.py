"""Works out which segments of a file fill an array, and puts what was read in its place."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcckpt.storage.boxes import Box, corner, extent, overlap, within
from hpcckpt.storage.memory import Array, as_bytes

_NOWHERE = np.empty(0, np.uint8)


class StoredBox(NamedTuple):
    """A C-ordered box of an array, at an offset of a file."""

    path: Path
    file_size: int | None  # If it is known, the file must have it.
    offset: int
    box: Box


class Segment(NamedTuple):
    """Contiguous bytes of a file, and the memory that they move to or from."""

    path: Path
    file_size: int | None
    offset: int
    length: int
    memory: Array
    # Of the wanted elements within the segment. None if `memory` is all of its bytes.
    strides: tuple[int, ...] | None = None

    @property
    def contiguous(self) -> Array:
        """The memory that can take the segment as it is. Empty if there is none."""
        return self.memory if self.strides is None else _NOWHERE

    def fill(self, rest: Array, start: int = 0, stop: int = 0) -> None:
        """Copies in the bytes that begin `rest`. Those from `start` to `stop` are in place."""
        data = rest[: self.length - (stop - start)]
        if self.strides is None:
            self.memory[:start], self.memory[stop:] = data[:start], data[start:]
        else:
            shape, dtype = self.memory.shape, self.memory.dtype
            self.memory[...] = np.ndarray(shape, dtype, data.data, 0, self.strides)


def plan_reads(source: StoredBox, box: Box, array: Array, block: int) -> Iterator[Segment]:
    """The reads that copy what the stored box shares with `box`, which `array` holds."""
    if (common := box if box == source.box else overlap(source.box, box)) is not None:
        yield from _cut(source, common, box, array, block)


def _cut(source: StoredBox, part: Box, box: Box, array: Array, block: int) -> Iterator[Segment]:
    """Halves the part until the segment of the file under each half fits one block."""
    path, file_size, offset, _ = source
    target = array if part == box else array[within(part, box)]
    if part == source.box and target.flags.c_contiguous and target.nbytes <= block:
        yield Segment(path, file_size, offset, target.nbytes, as_bytes(target))
        return
    shape = extent(source.box)
    strides = tuple(math.prod(shape[axis + 1 :]) * array.itemsize for axis in range(len(shape)))
    start = sum(n * stride for n, stride in zip(corner(part, source.box), strides, strict=True))
    steps = sum((n - 1) * stride for n, stride in zip(target.shape, strides, strict=True))
    length = steps + array.itemsize
    if target.flags.c_contiguous and target.nbytes == length:
        data = as_bytes(target)
        for first in range(0, length, block):
            piece = data[first : first + block]
            yield Segment(path, file_size, offset + start + first, piece.size, piece)
    elif length <= block:
        yield Segment(path, file_size, offset + start, length, target, strides)
    else:
        axis = next(axis for axis, n in enumerate(target.shape) if n > 1)
        low, high = part[axis]
        for half in ((low, (low + high) // 2), ((low + high) // 2, high)):
            yield from _cut(source, (*part[:axis], half, *part[axis + 1 :]), box, array, block)
