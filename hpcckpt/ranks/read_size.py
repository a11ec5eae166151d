"""How many bytes a node must get from storage in one restore."""

import functools
import math
from typing import NamedTuple

import numpy as np

from hpcckpt.engines.engine import AnyEngine
from hpcckpt.ranks.world import World
from hpcckpt.storage.boxes import extent, overlap, whole
from hpcckpt.workload import state, values
from hpcckpt.workload.tensors import ITEM_SIZES

_SAMPLE = (2**15,)


class ReadSize(NamedTuple):
    """The distinct shards that a node's ranks read."""

    bytes: int
    least_bytes: int  # Once the engine has compressed them.


def read_size_of_node(world: World, engine: AnyEngine) -> ReadSize:
    """The node's ranks call it together."""
    own = state.places(engine.reading, world.rank) if engine.reads_files else []
    needed, least = 0, 0.0
    for place in set().union(*world.node_comm.allgather(set(own))):
        leaf = engine.written.leaves[place.leaf]
        if (stored := overlap(place.box, whole(leaf.shape))) is not None:
            nbytes = math.prod(extent(stored)) * ITEM_SIZES[leaf.dtype]
            needed += nbytes
            least += nbytes * (best_compression_ratio(leaf.dtype) if engine.compresses(leaf) else 1)
    # Real values may compress to nothing, so their stored sizes take the estimate's place.
    stored_sizes = {
        k: n for part in world.node_comm.allgather(engine.stored_sizes()) for k, n in part.items()
    }
    return ReadSize(
        needed, max(1, math.ceil(sum(stored_sizes.values()) if stored_sizes else least))
    )


@functools.cache
def best_compression_ratio(dtype: str) -> float:
    """What zstd can leave of the values. They never repeat, so it is the entropy of their bytes."""
    sample = np.empty(_SAMPLE, state.numpy_dtype(dtype))
    values.fill(sample, 0, dtype, _SAMPLE, whole(_SAMPLE))
    _, counts = np.unique(sample.view(np.uint8), return_counts=True)
    shares = counts / sample.nbytes
    return float(-(shares * np.log2(shares)).sum() / 8)
