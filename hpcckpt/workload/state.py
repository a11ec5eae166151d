"""One rank's shards of the state, in host memory."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from hpcckpt.storage import memory
from hpcckpt.storage.boxes import Box, extent, volume
from hpcckpt.storage.memory import Array, packed
from hpcckpt.workload import values
from hpcckpt.workload.layout import Layout
from hpcckpt.workload.tensors import ITEM_SIZES


class Place(NamedTuple):
    """Names a shard: the number of its leaf, and the part of that leaf."""

    leaf: int
    box: Box


State = dict[Place, Array]


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """NumPy and HDF5 have no bfloat16 or float8, so their bits are held as integers."""
    return np.dtype(f"u{ITEM_SIZES[dtype]}" if dtype.startswith(("bfloat", "float8")) else dtype)


def places(layout: Layout, rank: int) -> list[Place]:
    leaves = enumerate(layout.leaves)
    return [Place(index, box) for index, leaf in leaves for box in layout.boxes(leaf, rank)]


def allocate(layout: Layout, rank: int) -> State:
    """Fresh zeroed memory, so that nothing can verify with what it held before."""
    wanted = places(layout, rank)
    dtypes = [numpy_dtype(layout.leaves[index].dtype) for index, _ in wanted]
    lengths = [volume(p.box) * d.itemsize for p, d in zip(wanted, dtypes, strict=True)]
    offsets, total = packed(lengths)
    arena = memory.allocate(total)
    return {
        place: arena[offset : offset + length].view(dtype).reshape(extent(place.box))
        for place, dtype, offset, length in zip(wanted, dtypes, offsets, lengths, strict=True)
    }


def make(layout: Layout, rank: int, seed: int) -> State:
    state = allocate(layout, rank)
    for (index, box), data in state.items():
        leaf = layout.leaves[index]
        values.fill(data, values.seed_of(seed, leaf.name), leaf.dtype, leaf.shape, box)
    return state


def wrong_leaves(
    shards: Iterable[tuple[Place, Array]], written: Layout, reading: Layout, rank: int, seed: int
) -> list[str]:
    """The leaves with a shard that is missing or differs in any bit."""
    missing, wrong = set(places(reading, rank)), set()
    for (index, box), data in shards:
        leaf = written.leaves[index]
        missing.discard(Place(index, box))
        if not values.matches(data, values.seed_of(seed, leaf.name), leaf.dtype, leaf.shape, box):
            wrong.add(index)
    return [written.leaves[index].name for index in sorted(wrong | {i for i, _ in missing})]
