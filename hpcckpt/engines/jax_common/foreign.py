"""Restores a foreign checkpoint: one that another program wrote with Orbax."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from hpcckpt.direct.stores import SavedTree
from hpcckpt.direct.type_handlers import naming_damage
from hpcckpt.engines.engine import Moved, Restored, Spec
from hpcckpt.engines.jax_common.runtime import shardings
from hpcckpt.engines.jax_common.tree import JaxTree, Tree
from hpcckpt.storage import ocdbt
from hpcckpt.storage.boxes import overlap, volume
from hpcckpt.storage.byte_ranges import FileRanges, whole_files
from hpcckpt.storage.memory import Array
from hpcckpt.workload import orbax_checkpoints
from hpcckpt.workload.state import Place, places

_IN_A_SEQUENCE = 1  # Orbax's type of key.
# The target of each type of leaf that is no array.
_OTHER_LEAVES: dict[str, object] = {"string": "", "Dict": {}, "List": [], "Tuple": ()}


class _Chunk(NamedTuple):
    """A chunk that a shard touches."""

    place: Place
    key: str
    file: Path | None  # None if the checkpoint lacks it.
    stored_bytes: float  # The part of its stored size that falls to the shard.


@dataclasses.dataclass
class ForeignCheckpoint(JaxTree[Spec]):
    """Mixed into an engine. Its layouts name a leaf by its tree's number, a slash and its name."""

    trees: Sequence[Path]  # The folders of the checkpoint's items.
    is_bare: bool  # It is not compressed.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._metadata = self.ranks.run_on_root(
            lambda: [
                (orbax_checkpoints.tree_metadata(tree), orbax_checkpoints.arrays_in(tree))
                for tree in self.trees
            ]
        )

    @abc.abstractmethod
    def load_tree(
        self, folder: Path, target: object, may_lack_chunks: bool
    ) -> tuple[object, Moved]:
        """Restores one item. It meets no other rank at the end, so none of its time is waiting."""

    def prepare_restore(self) -> Tree:
        pairs = zip(self.reading.leaves, shardings(self.reading), strict=True)
        wanted = {leaf.name: (leaf.shape, sharding) for leaf, sharding in pairs}
        targets = {}
        for number, (metadata, arrays) in enumerate(self._metadata):
            dtypes = {array.name: np.dtype(array.dtype) for array in arrays}
            leaves = []
            for entry in metadata["tree_metadata"].values():
                name, kind = orbax_checkpoints.name_of(entry), entry["value_metadata"]["value_type"]
                target = _OTHER_LEAVES.get(kind)
                if kind == "scalar":
                    target = dtypes[name].type(0).item()
                elif name in dtypes:
                    if f"{number}/{name}" not in wanted:
                        raise ValueError(f"{self.trees[number]} has changed since it was planned")
                    shape, sharding = wanted[f"{number}/{name}"]
                    target = jax.ShapeDtypeStruct(shape, dtypes[name], sharding=sharding)
                leaves.append((entry["key_metadata"], target))
            targets[str(number)] = _nested(leaves)
        return targets

    def restore(self, path: Path, target: Tree) -> Restored:
        held, parts = [], []
        for tree, own, (metadata, _) in zip(
            self.trees, target.values(), self._metadata, strict=True
        ):
            # Without this flag, the save has left out the chunks that were all zeros.
            may_lack_chunks = not metadata.get("store_array_data_equal_to_fill_value")
            with naming_damage(tree):
                restored, moved = self.load_tree(tree, own, may_lack_chunks)
            held.append(restored)  # A restarted job holds them all at once.
            parts.append(moved)
        return Restored(Moved.total(parts), _no_shards_of(held))

    def ranges_to_read(self, path: Path, scalars: bool = True) -> FileRanges:
        chunks = (chunk for chunk in self._chunks if scalars or chunk.place.box)
        return whole_files(chunk.file for chunk in chunks if chunk.file)

    def stored_sizes(self) -> dict[Place, float]:
        sizes: dict[Place, float] = {}
        for chunk in self._chunks:
            sizes[chunk.place] = sizes.get(chunk.place, 0) + chunk.stored_bytes
        return sizes

    def absent_chunks(self) -> set[str]:
        return {chunk.key for chunk in self._chunks if chunk.file is None}

    @property
    def reads_directly(self) -> bool:
        return self.is_bare and self.spec.uses_o_direct

    @functools.cached_property
    def _chunks(self) -> list[_Chunk]:
        own = places(self.reading, self.ranks.rank) if self.reads_files else []
        chunks: list[_Chunk] = []
        for number, tree in enumerate(self.trees):
            names = {place: self.reading.leaves[place.leaf].name.partition("/") for place in own}
            in_tree = {place: name for place, (of, _, name) in names.items() if of == str(number)}
            with naming_damage(tree):
                chunks += _chunks_in(tree, in_tree)
        return chunks


def _no_shards_of(trees: object) -> Iterator[tuple[Place, Array]]:
    """Yields nothing to verify. It only keeps the trees from being freed inside the clock."""
    yield from ()


def _chunks_in(tree: Path, names: dict[Place, str]) -> Iterator[_Chunk]:
    distinct = list(dict.fromkeys(names.values()))
    arrays = dict(zip(distinct, SavedTree(tree).arrays(distinct), strict=True))
    touched = [
        (place, key, box)
        for place, name in names.items()
        if (array := arrays[name])
        for key, box in array.chunks(place.box)
    ]
    keys, is_packed = {key for _, key, _ in touched}, (tree / ocdbt.MANIFEST).exists()
    stored = ocdbt.look_up(tree, keys) if is_packed else _files_of(tree, keys)
    for place, key, box in touched:
        value, file, nbytes = stored.get(key), None, 0.0
        if isinstance(value, ocdbt.Location):
            share = volume(overlap(box, place.box) or ()) / volume(box)
            file, nbytes = tree / value.file, share * value.length
        elif value is not None:  # The index holds the smallest chunks itself.
            file = tree / ocdbt.MANIFEST
        yield _Chunk(place, f"{tree}/{key}", file, nbytes)


def _files_of(tree: Path, keys: set[str]) -> dict[str, ocdbt.Value]:
    files = {key: tree / key for key in keys}
    return {key: ocdbt.Location(key, 0, f.stat().st_size) for key, f in files.items() if f.exists()}


def _nested(leaves: Sequence[tuple[list[dict[str, Any]], object]]) -> object:
    """The tree that has these leaves, each under its keys."""
    if not leaves[0][0]:
        return leaves[0][1]
    children: dict[str, list[tuple[list[dict[str, Any]], object]]] = {}
    for (first, *rest), leaf in leaves:
        children.setdefault(first["key"], []).append((rest, leaf))
    if leaves[0][0][0]["key_type"] == _IN_A_SEQUENCE:
        return [_nested(children[key]) for key in sorted(children, key=int)]
    return {key: _nested(own) for key, own in children.items()}
