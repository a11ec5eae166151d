"""Rectangular parts of arrays, as a (start, stop) for each dimension."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

Box = tuple[tuple[int, int], ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, length) for length in shape)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)


def corner(part: Box, outer: Box) -> list[int]:
    """Where `part` begins in an array that holds `outer`."""
    return [start - base for (start, _), (base, _) in zip(part, outer, strict=True)]


def from_slices(index: Sequence[slice], shape: Sequence[int]) -> Box:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


def overlap(first: Box, second: Box) -> Box | None:
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return common if all(start < stop for start, stop in common) else None


def within(part: Box, outer: Box) -> tuple[Any, ...]:
    """Indexes `part` in an array that holds `outer`. The ellipsis keeps a scalar a view."""
    pairs = zip(part, outer, strict=True)
    return (*(slice(start - base, stop - base) for (start, stop), (base, _) in pairs), ...)


def cell_box(cell: Sequence[int], cell_shape: Sequence[int]) -> Box:
    return tuple((n * size, (n + 1) * size) for n, size in zip(cell, cell_shape, strict=True))


def cells_touching(
    box: Box, cell_shape: Sequence[int], shape: Sequence[int]
) -> Iterator[tuple[int, ...]]:
    """The cells of a regular grid over `shape` that overlap the box."""
    if (inside := overlap(box, whole(shape))) is not None:
        spans = zip(inside, cell_shape, strict=True)
        yield from itertools.product(*(range(a // size, -(-b // size)) for (a, b), size in spans))


def cut(box: Box, cell_shape: Sequence[int], most_elements: int) -> list[Box]:
    """Halves the box along the lines of a grid, until each part is small enough or in one cell."""
    if volume(box) > most_elements:
        for axis, ((start, stop), size) in enumerate(zip(box, cell_shape, strict=True)):
            first, last = start // size, (stop - 1) // size
            if first < last:
                line = (first + last + 1) // 2 * size
                halves = ((*box[:axis], h, *box[axis + 1 :]) for h in ((start, line), (line, stop)))
                return [part for half in halves for part in cut(half, cell_shape, most_elements)]
    return [box]
