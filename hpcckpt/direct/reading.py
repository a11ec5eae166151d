"""Reads parts of stored arrays into host memory."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpcckpt.direct.stores import SavedTree
from hpcckpt.storage import checksums
from hpcckpt.storage.batches import batched_by_bytes
from hpcckpt.storage.boxes import Box, cut, extent, overlap, volume, whole, within
from hpcckpt.storage.chunks import Chunk, CoalescedRead, Task, coalesce, copying_tasks
from hpcckpt.storage.memory import JAX_ALIGNMENT, Array, allocate, packed
from hpcckpt.storage.ocdbt import Location
from hpcckpt.storage.transfer import Transfer
from hpcckpt.storage.zarr import Trailer, ZarrArray

# Small shards share memory, so that they too get huge pages. It is freed when all of them are.
_ARENA_BYTES = 128 * 2**20


class Shard(NamedTuple):
    """A wanted part of a stored array. Where it reaches past the array, it reads as zeros."""

    array: ZarrArray
    box: Box

    @property
    def nbytes(self) -> int:
        return volume(self.box) * np.dtype(self.array.dtype).itemsize


class Reader:
    """Looks up once where some shards are stored. It then reads them, or any parts of them."""

    def __init__(self, tree: SavedTree, shards: Iterable[Shard]) -> None:
        wanted = {key: (array, box) for array, part in shards for key, box in array.chunks(part)}
        lengths: dict[str, int] = {}
        writers: dict[int, list[str]] = {}
        for key, (array, box) in wanted.items():
            lengths[key] = _chunk_bytes(array.chunk_shape, array.dtype) + (array.trailer or 0)
            if (writer := tree.catalogue.writer(array.name, box)) is not None:
                writers.setdefault(writer, []).append(key)

        path_of = functools.cache(tree.folder.joinpath)
        self._chunks: dict[str, Chunk | bytes] = {}  # The index holds the smallest itself.
        for key, place in tree.locate(lengths, writers).items():
            if isinstance(place, Location):
                array, box = wanted[key]
                nbytes = block = place.length - (array.trailer or 0)
                if array.trailer is not Trailer.CHECKSUM:
                    block = 0
                elif array.name in tree.catalogue.kind_of_leaf:  # Earlier releases kept one CRC.
                    block = checksums.block_bytes(nbytes)
                self._chunks[key] = Chunk(
                    path_of(place.file), place.offset, nbytes, key, box, block
                )
            else:
                self._chunks[key] = place

    @property
    def files(self) -> list[Path]:
        """The files that hold the shards. Without OCDBT, this works for compressed arrays too."""
        return list({c.path: None for c in self._chunks.values() if isinstance(c, Chunk)})

    def parts(self, shard: Shard, most_bytes: int) -> list[Box]:
        """Cuts a shard to size: between chunks if possible, and never through a sole checksum."""
        array = shard.array
        most = most_bytes // np.dtype(array.dtype).itemsize
        parts = cut(shard.box, array.chunk_shape, most)
        chunks = (self._chunks[key] for key, _ in array.chunks(shard.box))
        if any(isinstance(c, Chunk) and c.checked_block >= c.nbytes for c in chunks):
            return parts
        return [small for part in parts for small in cut(part, [1] * len(array.shape), most)]

    def read(
        self,
        shards: Sequence[Shard],
        transfer: Transfer,
        buffer: Callable[[int], Array] | None = None,
    ) -> list[Array]:
        """Reads into fresh memory, or into the page-aligned memory that `buffer(nbytes)` gives."""
        same = [self._chunk_that_is(shard) for shard in shards]
        areas: list[CoalescedRead | Shard] = [*coalesce(filter(None, same), _ARENA_BYTES)]
        areas += [shard for shard, chunk in zip(shards, same, strict=True) if not chunk]
        found: dict[str | Shard, tuple[Array, int]] = {}  # Some memory, and an offset in it.
        tasks: list[Task] = []
        for arena in batched_by_bytes(areas, math.inf if buffer else _ARENA_BYTES):
            offsets, size = packed([area.nbytes for area in arena])
            memory = (buffer or allocate)(size)
            for area, at in zip(arena, offsets, strict=True):
                if isinstance(area, CoalescedRead):
                    found |= {c.key: (memory, at + c.offset - area.offset) for c in area.chunks}
                    tasks += area.tasks(memory[at : at + area.nbytes], transfer)
                else:
                    found[area] = memory, at
                    tasks += self._copying_tasks(area, _view(area, memory, at), transfer)
        transfer.run(tasks)
        pairs = zip(shards, same, strict=True)
        return [_view(shard, *found[chunk.key if chunk else shard]) for shard, chunk in pairs]

    def _chunk_that_is(self, shard: Shard) -> Chunk | None:
        """The chunk that equals this shard, if any. It can be used where it is read to."""
        for key, box in shard.array.chunks(shard.box)[:1]:
            chunk = self._chunks[key]
            if box == shard.box and isinstance(chunk, Chunk) and not chunk.offset % JAX_ALIGNMENT:
                return chunk
        return None

    def _copying_tasks(self, shard: Shard, target: Array, transfer: Transfer) -> list[Task]:
        if overlap(shard.box, whole(shard.array.shape)) != shard.box:
            target[...] = 0  # A reused buffer holds an earlier part where this one is padding.
        tasks: list[Task] = []
        for key, box in shard.array.chunks(shard.box):
            chunk = self._chunks[key]
            if isinstance(chunk, Chunk):
                tasks += copying_tasks(chunk, shard.box, target, transfer)
            elif (common := overlap(box, shard.box)) is not None:
                inline = np.ndarray(extent(box), target.dtype, chunk)
                target[within(common, shard.box)] = inline[within(common, box)]
        return tasks


@functools.lru_cache(256)
def _chunk_bytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _view(shard: Shard, memory: Array, offset: int) -> Array:
    return np.ndarray(extent(shard.box), shard.array.dtype, memory, offset)
