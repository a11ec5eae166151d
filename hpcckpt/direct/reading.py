"""Reads parts of stored arrays into host memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from hpcckpt.direct.stores import FolderStore, Store
from hpcckpt.storage.boxes import Box, extent, overlap, within
from hpcckpt.storage.memory import PAGE, Array, allocate, round_up
from hpcckpt.storage.ocdbt import Stretch
from hpcckpt.storage.reads import StoredBox
from hpcckpt.storage.transfer import Transfer
from hpcckpt.storage.zarr import Trailer, ZarrArray

# Small shards share memory, so that they too get huge pages. It is freed when all of them are.
_ARENA_BYTES = 64 * 2**20
_JAX_ALIGNMENT = 64  # On the CPU, JAX takes over memory that is aligned so, and copies any other.


class Shard(NamedTuple):
    """A part of a stored array that is wanted. What reaches past the array is zero."""

    array: ZarrArray
    box: Box

    @property
    def nbytes(self) -> int:
        return math.prod(extent(self.box)) * np.dtype(self.array.dtype).itemsize


class _HasBytes(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_HasBytes)


class Reader:
    """Looks up once where some shards are stored. It then reads them, or any parts of them."""

    def __init__(self, store: Store, shards: Iterable[Shard]) -> None:
        lengths: dict[str, int] = {}
        for array, box in shards:
            length = math.prod(array.chunk_shape) * np.dtype(array.dtype).itemsize
            lengths |= {key: length + (array.trailer or 0) for key, _ in array.chunks(box)}
        self._has_a_file_for_each_chunk = isinstance(store, FolderStore)
        self._places = store.locate(lengths)
        names = {place.file for place in self._places.values() if isinstance(place, Stretch)}
        self._paths = {name: store.folder / name for name in names}

    @property
    def files(self) -> list[Path]:
        """Those that hold the shards. Without OCDBT, also those of compressed arrays."""
        return list(self._paths.values())

    def read_into_fresh_memory(self, shards: Sequence[Shard], transfer: Transfer) -> list[Array]:
        targets: list[Array] = []
        for group in in_groups(shards, _ARENA_BYTES):
            targets += self.lay_out(group, allocate)
        self.read(shards, targets, transfer)
        return targets

    def lay_out(self, shards: Sequence[Shard], memory_of: Callable[[int], Array]) -> list[Array]:
        """An array for each shard, in the page-aligned bytes that `memory_of(a length)` gives.

        Each begins as far into a page as it does in its file, so that reading it takes no copy.
        """
        spans, end = [], 0
        for shard in shards:
            start = round_up(end) + self._lead(shard)
            end = start + shard.nbytes
            spans.append(slice(start, end))
        memory = memory_of(end)
        return [
            memory[span].view(shard.array.dtype).reshape(extent(shard.box))
            for shard, span in zip(shards, spans, strict=True)
        ]

    def read(self, shards: Sequence[Shard], targets: Sequence[Array], transfer: Transfer) -> None:
        """It leaves alone what reaches past the stored arrays."""
        wanted = []
        for (array, shard_box), target in zip(shards, targets, strict=True):
            checksummed = array.trailer is Trailer.CHECKSUM
            for key, box in array.chunks(shard_box):
                place = self._places[key]
                if isinstance(place, Stretch):
                    file_size = place.length if self._has_a_file_for_each_chunk else None
                    path = self._paths[place.file]
                    stored = StoredBox(path, file_size, place.offset, box, checksummed, key)
                    wanted.append((stored, shard_box, target))
                elif (common := overlap(box, shard_box)) is not None:
                    chunk = np.ndarray(extent(box), target.dtype, place)
                    target[within(common, shard_box)] = chunk[within(common, box)]
        transfer.read(wanted)

    def _lead(self, shard: Shard) -> int:
        for key, _ in shard.array.chunks(shard.box)[:1]:
            place = self._places[key]
            if isinstance(place, Stretch) and place.offset % _JAX_ALIGNMENT == 0:
                return place.offset % PAGE
        return 0


def in_groups(items: Iterable[T], most_bytes: float) -> Iterator[list[T]]:
    """In their order. An item that is larger than that is a group of its own."""
    group: list[T] = []
    filled = 0
    for item in items:
        nbytes = item.nbytes
        if group and filled + nbytes > most_bytes:
            yield group
            group, filled = [], 0
        group.append(item)
        filled += nbytes
    if group:
        yield group
