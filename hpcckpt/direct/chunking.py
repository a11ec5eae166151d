"""Which device writes which piece of an array, and in which chunks."""

import collections
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from hpcckpt.direct import devices
from hpcckpt.direct.catalogue import StoredKind
from hpcckpt.storage.boxes import Box, cell_box, cells_touching, from_slices
from hpcckpt.storage.zarr import contiguous_chunk_shape

Shape = tuple[int, ...]
_MOST_CHUNK_BYTES = 2 * 2**30  # As in stock Orbax, which reads a chunk whole.
# The rest (random keys, 4-bit types) are not stored as the bytes that they have in memory.
PLAIN_DTYPES = {"bool", "bfloat16", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"} | {
    f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}


class SaveSettings(NamedTuple):
    """Our options and Orbax's for one save. A limit of 0 means no limit."""

    checksums: bool
    replica_parallel: bool
    bytes_in_flight: int
    orbax_limit: int  # Stock Orbax refuses a shard of this size, and is left to do so.
    most_file_bytes: int


class ArraySpec(NamedTuple):
    """Everything about a jax.Array that decides how it is saved."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    sharding: jax.sharding.Sharding
    most_chunk_bytes: int | None


class OwnChunk(NamedTuple):
    """A chunk that this process writes. It leaves its device in one copy."""

    key: str  # Without the array's name before it.
    shard_number: int  # Among this process's shards of the array.
    shard_box: Box
    box: Box
    copied_bytes: int  # 0 if it is in host memory already.


def stored_kind(leaf: ArraySpec, rules: SaveSettings) -> StoredKind | None:
    """How the array will be stored. None if stock Orbax must write it, or refuse it."""
    is_host_local = leaf.sharding.is_fully_addressable and jax.process_count() > 1
    if leaf.dtype.name not in PLAIN_DTYPES or 0 in leaf.shape or is_host_local:
        return None
    shard, item_size = tuple(leaf.sharding.shard_shape(leaf.shape)), leaf.dtype.itemsize
    if 0 < rules.orbax_limit <= math.prod(shard) * item_size:
        return None
    piece = _piece_shape(leaf.shape, leaf.sharding, rules.replica_parallel)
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
    found = []
    for number, shard in enumerate(value.addressable_shards):
        shard_box = from_slices(shard.index, kind.shape)
        if (piece := _piece(kind.shape, kind.piece_shape, shard_box, shard.replica_id)) is not None:
            chunks = kind.array("").chunks(piece)
            found += [OwnChunk(key, number, shard_box, box, copied) for key, box in chunks]
    return found


def writers(kind: StoredKind, sharding: jax.sharding.Sharding) -> tuple[int, ...]:
    """The process that writes each piece, in the order of the pieces' numbers."""
    pieces = _pieces(kind.shape, kind.piece_shape, sharding)
    return tuple(pieces[box] for box in sorted(pieces, key=kind.piece_number))


@functools.lru_cache(256)
def own_pieces(shape: Shape, sharding: jax.sharding.Sharding, replica_parallel: bool) -> list[Box]:
    """The pieces of an array that this process writes. Stock Orbax chooses the same ones."""
    pieces = _pieces(shape, _piece_shape(shape, sharding, replica_parallel), sharding)
    return [box for box, process in pieces.items() if process == jax.process_index()]


def _pieces(shape: Shape, piece_shape: Shape, sharding: jax.sharding.Sharding) -> dict[Box, int]:
    """Each piece, with the process that writes it. JAX numbers a shard's replicas in this order."""
    replicas: collections.Counter[Box] = collections.Counter()
    found = {}
    device: Any
    for device, index in sharding.devices_indices_map(shape).items():
        shard = from_slices(index, shape)
        if (piece := _piece(shape, piece_shape, shard, replicas[shard])) is not None:
            found[piece] = device.process_index
        replicas[shard] += 1
    return found


def _piece(shape: Shape, piece_shape: Shape, shard: Box, replica: int) -> Box | None:
    cells = list(cells_touching(shard, piece_shape, shape))
    return cell_box(cells[replica], piece_shape) if replica < len(cells) else None


def _piece_shape(shape: Shape, sharding: jax.sharding.Sharding, replica_parallel: bool) -> Shape:
    """Replicas that share the writing cut a shard along the first axis that divides evenly."""
    shard = tuple(sharding.shard_shape(shape))
    copies = sharding.num_devices * math.prod(shard) // math.prod(shape) if replica_parallel else 1
    for axis, length in enumerate(shard):
        if length % copies == 0:
            return (*shard[:axis], length // copies, *shard[axis + 1 :])
    return shard
