"""Works out which stretches of a file fill an array, and puts what was read in its place."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcckpt.storage.boxes import Box, extent, overlap, within
from hpcckpt.storage.memory import Array, as_bytes

_NOWHERE = np.empty(0, np.uint8)


class StoredBox(NamedTuple):
    """A C-ordered box of an array, at an offset of a file."""

    path: Path
    file_size: int | None  # If it is known, the file must have it.
    offset: int
    box: Box


class Read(NamedTuple):
    """One stretch of a file, and the elements in it that are wanted."""

    source: StoredBox
    offset: int
    length: int
    target: Array
    start: int = 0  # Of the first wanted element, within the stretch.
    strides: tuple[int, ...] | None = None  # None if `target` is the bytes of the whole stretch.

    @property
    def path(self) -> Path:
        return self.source.path

    @property
    def landing(self) -> Array:
        """The memory into which the stretch can be read as it is, if there is any."""
        return self.target if self.strides is None else _NOWHERE

    def finish(self, start: int, stop: int, rest: Array) -> None:
        """The bytes from `start` to `stop` are in the target. `rest` begins with the others."""
        data = rest[: self.length - (stop - start)]
        if self.strides is None:
            self.target[:start], self.target[stop:] = data[:start], data[start:]
        else:
            shape, dtype = self.target.shape, self.target.dtype
            self.target[...] = np.ndarray(shape, dtype, data.data, self.start, self.strides)


def plan_reads(source: StoredBox, box: Box, array: Array, block: int) -> Iterator[Read]:
    """The reads that copy what the stored box shares with `box`, which `array` holds."""
    if (common := box if box == source.box else overlap(source.box, box)) is not None:
        yield from _cut(source, common, box, array, block)


def _cut(source: StoredBox, part: Box, box: Box, array: Array, block: int) -> Iterator[Read]:
    """Halves the part until the stretch of file under each piece fits one block."""
    target = array if part == box else array[within(part, box)]
    if part == source.box and target.flags.c_contiguous and target.nbytes <= block:
        yield Read(source, source.offset, target.nbytes, as_bytes(target))
        return
    shape = extent(source.box)
    strides = tuple(math.prod(shape[axis + 1 :]) * array.itemsize for axis in range(len(shape)))
    corner = (low - base for (low, _), (base, _) in zip(part, source.box, strict=True))
    start = sum(n * stride for n, stride in zip(corner, strides, strict=True))
    steps = sum((n - 1) * stride for n, stride in zip(target.shape, strides, strict=True))
    length = steps + array.itemsize
    if target.flags.c_contiguous and target.nbytes == length:
        data = as_bytes(target)
        for first in range(0, length, block):
            piece = data[first : first + block]
            yield Read(source, source.offset + start + first, piece.size, piece)
    elif length <= block:
        yield Read(source, source.offset + start, length, target, 0, strides)
    else:
        axis = next(axis for axis, n in enumerate(target.shape) if n > 1)
        low, high = part[axis]
        for half in ((low, (low + high) // 2), ((low + high) // 2, high)):
            yield from _cut(source, (*part[:axis], half, *part[axis + 1 :]), box, array, block)
