"""How many bytes a node must get from storage in one restore."""

import functools
import math
from collections import ChainMap
from typing import NamedTuple

import numpy as np

from hpcckpt.engines.engine import AnyEngine
from hpcckpt.ranks.world import World
from hpcckpt.storage.boxes import overlap, volume, whole
from hpcckpt.workload import state, values
from hpcckpt.workload.tensors import ITEM_SIZES

_SAMPLE = (2**15,)


class ReadSize(NamedTuple):
    """The size of the distinct shards that a node's ranks read."""

    bytes: int
    least_bytes: int  # The least that the engine's compression can leave of them.


def read_size_of_node(world: World, engine: AnyEngine) -> ReadSize:
    """Counts a shard once, however many ranks read it. All of the node's ranks must call it."""
    own = state.places(engine.reading, world.rank) if engine.reads_files else []
    needed, least = 0, 0.0
    for place in set().union(*world.node_comm.allgather(set(own))):
        leaf = engine.written.leaves[place.leaf]
        if (stored := overlap(place.box, whole(leaf.shape))) is not None:
            nbytes = volume(stored) * ITEM_SIZES[leaf.dtype]
            needed += nbytes
            least += nbytes * (best_compression_ratio(leaf.dtype) if engine.compresses(leaf) else 1)
    # Another program's values may compress to nothing, so their stored sizes replace the estimate.
    sizes = ChainMap(*world.node_comm.allgather(engine.stored_sizes()))
    return ReadSize(needed, max(1, math.ceil(sum(sizes.values()) if sizes else least)))


@functools.cache
def best_compression_ratio(dtype: str) -> float:
    """The share of our values that zstd must leave: their bytes' entropy, as they never repeat."""
    sample = np.empty(_SAMPLE, state.numpy_dtype(dtype))
    values.fill(sample, 0, dtype, _SAMPLE, whole(_SAMPLE))
    _, counts = np.unique(sample.view(np.uint8), return_counts=True)
    shares = counts / sample.nbytes
    return float(-(shares * np.log2(shares)).sum() / 8)
