"""For engines that hold the state as a tree of sharded jax.Array."""

import errno
import functools
import logging
import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hpcckpt.direct.reading import Reader, Shard
from hpcckpt.direct.restoring import assemble
from hpcckpt.direct.stores import SavedTree
from hpcckpt.engines.engine import Engine, Spec, TrainingWork
from hpcckpt.engines.jax_common import training
from hpcckpt.engines.jax_common.runtime import shardings
from hpcckpt.storage.boxes import Box, from_slices
from hpcckpt.storage.byte_ranges import FileRanges, whole_files
from hpcckpt.storage.memory import Array
from hpcckpt.workload.state import Place, State

Tree = dict[str, Any]  # Nested, with an array or its shape at each leaf.

# Orbax warns on every save without OCDBT, and about each small chunk.
logging.getLogger("absl").setLevel(logging.ERROR)
# It also calls a zarr3 checkpoint without OCDBT malformed, since it looks for zarr2's files.
logging.getLogger().addFilter(lambda record: "data files not found" not in record.getMessage())


def _without_traceback(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a failed save's traceback. The watchdog prints it once."""
    record.exc_info = None
    return True


logging.getLogger("absl").addFilter(_without_traceback)


class JaxTree(Engine[Spec, Tree]):
    def prepare_save(self, state: State) -> Tree:
        shards: list[dict[Box, Array]] = [{} for _ in self.written.leaves]
        for place, data in state.items():
            shards[place.leaf][place.box] = data.view(self.written.leaves[place.leaf].dtype)
        shapes = (leaf.shape for leaf in self.written.leaves)
        arrays = map(assemble, shapes, shardings(self.written), shards)
        # One at a time, or a GPU's staging pool would grow to hold them all.
        return self._nested(array.block_until_ready() for array in arrays)

    def prepare_restore(self) -> Tree:
        return self._nested(
            jax.ShapeDtypeStruct(leaf.shape, np.dtype(leaf.dtype), sharding=sharding)
            for leaf, sharding in zip(self.reading.leaves, shardings(self.reading), strict=True)
        )

    def shards_of(self, tree: Tree) -> Iterator[tuple[Place, Array]]:
        """This rank's shards. A leaf of the wrong type is left out, and so fails to verify."""
        for index, leaf in enumerate(self.reading.leaves):
            array: Any = functools.reduce(operator.getitem, leaf.name.split("/"), tree)
            if array.dtype.name == leaf.dtype:
                for shard in array.addressable_shards:
                    box = from_slices(shard.index, array.shape)
                    yield Place(index, box), np.asarray(shard.data)

    @property
    def training_work(self) -> TrainingWork:
        return training.work

    def peak_device_memory(self) -> int:
        of_devices = (device.memory_stats() or {} for device in jax.local_devices())
        return max(int(stats.get("peak_bytes_in_use", 0)) for stats in of_devices)

    def own_shards(self, scalars: bool) -> list[list[Box]]:
        """For each leaf, the boxes that this rank restores."""
        layout, rank = self.reading, self.ranks.rank
        return [layout.boxes(leaf, rank) if scalars or leaf.shape else [] for leaf in layout.leaves]

    def chunk_files(self, folder: Path, boxes: Sequence[list[Box]]) -> FileRanges:
        """The files with these boxes of each leaf. It fails on a packed and compressed tree."""
        store, leaves = SavedTree(folder), self.reading.leaves
        arrays = store.arrays([leaf.name.replace("/", ".") for leaf in leaves])
        shards = []
        for leaf, array, own in zip(leaves, arrays, boxes, strict=True):
            if array is None:
                raise FileNotFoundError(errno.ENOENT, f"{leaf.name} is missing", str(folder))
            shards += [Shard(array, box) for box in own]
        return whole_files(Reader(store, shards).files)

    def _nested(self, values: Iterable[object]) -> Tree:
        tree: Tree = {}
        for leaf, value in zip(self.written.leaves, values, strict=True):
            *parents, name = leaf.name.split("/")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = value
        return tree
