"""Which device writes which piece of an array, and in which chunks."""

import collections
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from hpcckpt.direct import devices
from hpcckpt.direct.catalogue import StoredKind
from hpcckpt.storage.boxes import Box, cell_box, cells_touching, from_slices
from hpcckpt.storage.zarr import contiguous_chunk_shape

_MOST_CHUNK_BYTES = 2 * 2**30  # As in stock Orbax, which reads a chunk whole.
# The rest (random keys, 4-bit types) are not stored as the bytes that they have in memory.
PLAIN_DTYPES = {"bool", "bfloat16", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"} | {
    f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}


class SaveSettings(NamedTuple):
    """What our options and Orbax's say about a save. A limit of 0 is none."""

    checksums: bool
    replica_parallel: bool
    bytes_in_flight: int
    orbax_limit: int  # Stock Orbax refuses a shard of this size, and is left to do so.
    most_file_bytes: int


class ArraySpec(NamedTuple):
    """All about a jax.Array that decides how it is saved."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    sharding: jax.sharding.Sharding
    most_chunk_bytes: int | None


class OwnChunk(NamedTuple):
    """A chunk that this process writes. It leaves its device in one copy."""

    key: str  # The end of it.
    shard_number: int  # Among this process's.
    shard_box: Box
    box: Box
    copied_bytes: int  # 0 if it is in host memory already.


def stored_kind(leaf: ArraySpec, rules: SaveSettings) -> StoredKind | None:
    """None if stock Orbax must write it, or explain why it cannot be saved."""
    is_host_local = leaf.sharding.is_fully_addressable and jax.process_count() > 1
    if leaf.dtype.name not in PLAIN_DTYPES or 0 in leaf.shape or is_host_local:
        return None
    shard, item_size = tuple(leaf.sharding.shard_shape(leaf.shape)), leaf.dtype.itemsize
    if 0 < rules.orbax_limit <= math.prod(shard) * item_size:
        return None
    piece = _replicas_slice(leaf, shard) if rules.replica_parallel else shard
    asked = min(filter(None, [leaf.most_chunk_bytes, rules.most_file_bytes]), default=math.inf)
    most = min(asked, _MOST_CHUNK_BYTES)
    if devices.is_on_device(leaf.sharding):
        most = min(most, rules.bytes_in_flight // 2 or most)
        if piece != shard or math.prod(piece) * item_size > most:
            most = min(most, devices.MOST_PART_BYTES)  # A slice takes device memory for a moment.
    fits = math.prod(piece) * item_size <= most
    chunk = piece if fits else contiguous_chunk_shape(piece, item_size, int(most))
    if math.prod(chunk) * item_size > asked:
        return None
    return StoredKind(leaf.shape, leaf.dtype.name, piece, chunk, rules.checksums)


def own_chunks(kind: StoredKind, value: jax.Array) -> list[OwnChunk]:
    is_on_device = devices.is_on_device(value.sharding)
    copied = math.prod(kind.chunk_shape) * value.dtype.itemsize if is_on_device else 0
    cuts = []
    for number, shard in enumerate(value.addressable_shards):
        shard_box = from_slices(shard.index, kind.shape)
        if (piece := _piece(kind, shard_box, shard.replica_id)) is not None:
            chunks = kind.array("").chunks(piece)
            cuts += [OwnChunk(key, number, shard_box, box, copied) for key, box in chunks]
    return cuts


def writers(kind: StoredKind, sharding: jax.sharding.Sharding) -> tuple[int, ...]:
    """The process that writes each piece. JAX numbers a shard's replicas in this order."""
    replicas: collections.Counter[Box] = collections.Counter()
    found = {}
    device: Any
    for device, index in sharding.devices_indices_map(kind.shape).items():
        shard_box = from_slices(index, kind.shape)
        if (piece := _piece(kind, shard_box, replicas[shard_box])) is not None:
            found[kind.piece_number(piece)] = device.process_index
        replicas[shard_box] += 1
    return tuple(found[number] for number in range(len(found)))


def _piece(kind: StoredKind, shard: Box, replica: int) -> Box | None:
    cells = list(cells_touching(shard, kind.piece_shape, kind.shape))
    return cell_box(cells[replica], kind.piece_shape) if replica < len(cells) else None


def _replicas_slice(leaf: ArraySpec, shard: tuple[int, ...]) -> tuple[int, ...]:
    copies = leaf.sharding.num_devices * math.prod(shard) // math.prod(leaf.shape)
    for axis, length in enumerate(shard):
        if length % copies == 0:
            return (*shard[:axis], length // copies, *shard[axis + 1 :])
    return shard
