"""Reads this process's shards of stored arrays into host memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcckpt.direct.stores import FolderStore, Store
from hpcckpt.storage.boxes import Box, extent, overlap, within
from hpcckpt.storage.memory import Array, allocate
from hpcckpt.storage.ocdbt import Stretch
from hpcckpt.storage.reads import StoredBox
from hpcckpt.storage.transfer import Transfer, packed
from hpcckpt.storage.zarr import Trailer, ZarrArray

# Small shards share memory, so that they too get huge pages. It is freed when all of them are.
_ARENA_BYTES = 64 * 2**20


class Shard(NamedTuple):
    """A part of a stored array that is wanted. What reaches past the array stays zero."""

    array: ZarrArray
    box: Box

    @property
    def nbytes(self) -> int:
        return math.prod(extent(self.box)) * np.dtype(self.array.dtype).itemsize


def read_shards(store: Store, shards: Sequence[Shard], transfer: Transfer) -> list[Array]:
    chunks = [list(shard.array.chunks(shard.box)) for shard in shards]
    lengths = {
        key: _stored_length(shard.array)
        for shard, own in zip(shards, chunks, strict=True)
        for key, _ in own
    }
    places, targets = store.locate(lengths), list(_allocate(shards))
    paths = {
        place.file: store.folder / place.file
        for place in places.values()
        if isinstance(place, Stretch)
    }
    wanted = []
    for shard, own, target in zip(shards, chunks, targets, strict=True):
        checksummed = shard.array.trailer is Trailer.CHECKSUM
        for key, box in own:
            place = places[key]
            if isinstance(place, Stretch):
                file_size = place.length if isinstance(store, FolderStore) else None
                stored = StoredBox(
                    paths[place.file], file_size, place.offset, box, checksummed, key
                )
                wanted.append((stored, shard.box, target))
            elif (common := overlap(box, shard.box)) is not None:
                chunk = np.ndarray(extent(box), target.dtype, place)
                target[within(common, shard.box)] = chunk[within(common, box)]
    transfer.read(wanted)
    return targets


def files_holding(store: Store, shards: Iterable[Shard]) -> list[Path]:
    """The files that `read_shards` would read. Without OCDBT, also those of compressed arrays."""
    lengths = {
        key: _stored_length(shard.array)
        for shard in shards
        for key, _ in shard.array.chunks(shard.box)
    }
    files = {place.file for place in store.locate(lengths).values() if isinstance(place, Stretch)}
    return [store.folder / file for file in files]


def _stored_length(array: ZarrArray) -> int:
    return math.prod(array.chunk_shape) * np.dtype(array.dtype).itemsize + (array.trailer or 0)


def _allocate(shards: Sequence[Shard]) -> Iterator[Array]:
    groups: list[list[Shard]] = []
    filled = _ARENA_BYTES
    for shard in shards:
        if filled + shard.nbytes > _ARENA_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(shard)
        filled += shard.nbytes
    for group in groups:
        offsets, total = packed([shard.nbytes for shard in group])
        arena = allocate(total)
        for shard, offset in zip(group, offsets, strict=True):
            memory = arena[offset : offset + shard.nbytes]
            yield memory.view(shard.array.dtype).reshape(extent(shard.box))
