"""What the Orbax engines share: the state as a tree of sharded jax.Array."""

import functools
import logging
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hpcckpt.direct.handler import assemble
from hpcckpt.ranks import jax_runtime
from hpcckpt.ranks.engines import Engine
from hpcckpt.storage.boxes import Box, from_slices
from hpcckpt.storage.memory import Array
from hpcckpt.storage.zarr import ZarrArray
from hpcckpt.workload.state import Place, State

# Orbax warns on every save without OCDBT, and about each small chunk.
logging.getLogger("absl").setLevel(logging.ERROR)


class JaxTree(Engine):
    tree: Any = None

    def stage(self, state: State) -> Any:
        shards: list[dict[Box, Array]] = [{} for _ in self.written.leaves]
        for (index, box), data in state.items():
            shards[index][box] = data.view(self.written.leaves[index].dtype)
        shapes = (leaf.shape for leaf in self.written.leaves)
        arrays = map(assemble, shapes, jax_runtime.shardings(self.written), shards)
        return jax.block_until_ready(self._nested(arrays))

    def prepare_restore(self) -> None:
        self.like = self._nested(
            jax.ShapeDtypeStruct(leaf.shape, np.dtype(leaf.dtype), sharding=sharding)
            for leaf, sharding in zip(
                self.reading.leaves, jax_runtime.shardings(self.reading), strict=True
            )
        )

    def restored(self) -> Iterator[tuple[Place, Array]]:
        tree, self.tree = self.tree, None
        for index, leaf in enumerate(self.reading.leaves):
            array = functools.reduce(operator.getitem, leaf.name.split("/"), tree)
            for shard in array.addressable_shards if array.dtype.name == leaf.dtype else ():
                yield (index, from_slices(shard.index, array.shape)), np.asarray(shard.data)

    @property
    def pads(self) -> bool:
        pairs = zip(self.written.leaves, self.reading.leaves, strict=True)
        return any(stored.shape != wanted.shape for stored, wanted in pairs)

    def chunk_files(self, tree: Path) -> list[Path]:
        files = []
        for leaf in self.reading.leaves:
            array = ZarrArray.open(tree / leaf.name.replace("/", "."))
            for box in self.reading.boxes(leaf, self.world.rank):
                files += [path for path, _ in array.chunks(box)]
        return files

    def _nested(self, values: Iterable[Any]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for leaf, value in zip(self.written.leaves, values, strict=True):
            *parents, name = leaf.name.split("/")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = value
        return tree
