"""Brings stored arrays onto this process's devices."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from hpcckpt.direct import devices
from hpcckpt.direct.reading import Reader, Shard, in_groups
from hpcckpt.direct.stores import Store
from hpcckpt.storage.boxes import Box, cut, extent, from_slices, overlap, whole
from hpcckpt.storage.memory import Array, allocate
from hpcckpt.storage.transfer import Transfer, in_parallel
from hpcckpt.storage.zarr import Trailer, ZarrArray

_RING_BUFFERS = 3  # One is uploaded while two are read into.
_WITH_PADDING = 1.03  # Each part begins on a page of its own.


class Target(NamedTuple):
    """A stored array, and what it is to become."""

    array: ZarrArray
    shape: tuple[int, ...]
    sharding: jax.sharding.Sharding


def restore(
    store: Store, targets: Sequence[Target], transfer: Transfer, bytes_in_flight: int
) -> list[jax.Array]:
    holders = functools.cache(_holders)
    wanted = {
        Shard(array, box): holding
        for array, shape, sharding in targets
        for box, holding in holders(sharding, shape).items()
    }
    reader = Reader(store, wanted)
    if any(devices.has_own_memory(holding[0]) for holding in wanted.values()):
        return _Ring(reader, transfer, bytes_in_flight).restore(targets, wanted)

    # On the CPU, the memory that is read into becomes the arrays.
    on_host: dict[str, dict[Box, Array]] = {target.array.name: {} for target in targets}
    for shard, data in zip(wanted, reader.read_into_fresh_memory([*wanted], transfer), strict=True):
        on_host[shard.array.name][shard.box] = data
    return [assemble(shape, sharding, on_host[array.name]) for array, shape, sharding in targets]


def assemble(
    shape: tuple[int, ...], sharding: jax.sharding.Sharding, shards: dict[Box, Array]
) -> jax.Array:
    """A jax.Array from this process's shards. On the CPU it shares their memory."""
    return jax.make_array_from_callback(
        shape, sharding, lambda index: shards[from_slices(index or (), shape)]
    )


def _holders(
    sharding: jax.sharding.Sharding, shape: tuple[int, ...]
) -> dict[Box, list[jax.Device]]:
    """This process's distinct shards, each with the devices that hold a copy."""
    found: dict[Box, list[jax.Device]] = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        found.setdefault(from_slices(index or (), shape), []).append(device)
    return found


class _Part(NamedTuple):
    """What is read and uploaded in one go: a shard, or some of a large one."""

    own: Shard
    of: Shard
    devices: list[jax.Device]
    memory_kind: str | None

    @property
    def nbytes(self) -> int:
        return self.own.nbytes


class _Ring:
    """A few reused buffers. Each has a thread, which reads into it and then uploads from it."""

    def __init__(self, reader: Reader, transfer: Transfer, bytes_in_flight: int) -> None:
        self._reader, self._transfer = reader, transfer
        share = bytes_in_flight // _RING_BUFFERS if bytes_in_flight else math.inf
        self._buffer_bytes = int(min(share, devices.MOST_PART_BYTES))
        self._thread = threading.local()
        self._lock = threading.Lock()
        self._uploaded: dict[tuple[Shard, jax.Device], jax.Array] = {}
        self._missing_bytes: dict[Shard, int] = {}

    def restore(
        self, targets: Sequence[Target], wanted: dict[Shard, list[jax.Device]]
    ) -> list[jax.Array]:
        kinds = {target.array.name: target.sharding.memory_kind for target in targets}
        self._missing_bytes = {shard: shard.nbytes for shard in wanted}
        parts = (
            _Part(Shard(shard.array, box), shard, holding, kinds[shard.array.name])
            for shard, holding in wanted.items()
            for box in self._cut(shard)
        )
        in_parallel(self._move, in_groups(parts, self._buffer_bytes), _RING_BUFFERS)
        shards: dict[str, list[jax.Array]] = {name: [] for name in kinds}
        for shard, holding in wanted.items():
            shards[shard.array.name] += [self._uploaded[shard, device] for device in holding]
        return [
            jax.make_array_from_single_device_arrays(
                shape, sharding, shards[array.name], dtype=np.dtype(array.dtype)
            )
            for array, shape, sharding in targets
        ]

    def _cut(self, shard: Shard) -> list[Box]:
        """Not through a checksummed chunk, which each of the two parts would read whole."""
        array = shard.array
        grid = array.chunk_shape if array.trailer is Trailer.CHECKSUM else [1] * len(array.shape)
        return cut(shard.box, grid, self._buffer_bytes // np.dtype(array.dtype).itemsize)

    def _move(self, parts: list[_Part]) -> None:
        own = [part.own for part in parts]
        on_host = self._reader.lay_out(own, self._own_buffer)
        for (array, box), data in zip(own, on_host, strict=True):
            if overlap(box, whole(array.shape)) != box:
                data[...] = 0  # The buffer holds an earlier part where this one is padding.
        self._reader.read(own, on_host, self._transfer)
        copies = [
            [_upload(data, device) for device in part.devices]
            for part, data in zip(parts, on_host, strict=True)
        ]
        jax.block_until_ready(copies)  # The buffer is free again.
        with self._lock:
            for part, own_copies in zip(parts, copies, strict=True):
                self._missing_bytes[part.of] -= part.nbytes
                for device, copy in zip(part.devices, own_copies, strict=True):
                    self._uploaded[part.of, device] = self._with_part(part, device, copy)

    def _with_part(self, part: _Part, device: jax.Device, copy: jax.Array) -> jax.Array:
        """The shard on this device, with one more of its parts."""
        shard = copy
        if part.own != part.of:
            so_far = self._uploaded.get((part.of, device))
            if so_far is None:
                so_far = jax.numpy.zeros(extent(part.of.box), copy.dtype, device=device)
            pairs = zip(part.own.box, part.of.box, strict=True)
            shard = _insert(so_far, copy, [start - base for (start, _), (base, _) in pairs])
        is_whole, kind = not self._missing_bytes[part.of], part.memory_kind
        if is_whole and kind and kind != shard.sharding.memory_kind:
            shard = jax.device_put(shard, shard.sharding.with_memory_kind(kind))
        return shard.block_until_ready()

    def _own_buffer(self, nbytes: int) -> Array:
        if getattr(self._thread, "size", -1) < nbytes:
            self._thread.size = max(nbytes, int(self._buffer_bytes * _WITH_PADDING))
            self._thread.buffer = allocate(self._thread.size)
        buffer: Array = self._thread.buffer
        return buffer


def _upload(data: Array, device: jax.Device) -> jax.Array:
    uploaded: jax.Array = jax.device_put(data, device)
    return uploaded.copy() if device.platform == "cpu" else uploaded  # There it shares the buffer.


@functools.partial(jax.jit, donate_argnums=0)
def _insert(shard: jax.Array, part: jax.Array, corner: list[int]) -> jax.Array:
    return jax.lax.dynamic_update_slice(shard, part, corner)
