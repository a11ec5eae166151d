"""Brings stored arrays onto this process's devices."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.interpreters import pxla
from jax.sharding import AbstractMesh

from hpcckpt.direct import devices
from hpcckpt.direct.chunking import PLAIN_DTYPES
from hpcckpt.direct.options import DirectOptions
from hpcckpt.direct.reading import Reader, Shard
from hpcckpt.direct.stores import SavedTree
from hpcckpt.storage.batches import batched_by_bytes
from hpcckpt.storage.boxes import Box, extent, from_slices
from hpcckpt.storage.memory import Array, allocate
from hpcckpt.storage.transfer import Transfer, in_parallel
from hpcckpt.storage.zarr import ZarrArray

_RING_BUFFERS = 3  # One is uploaded while two are read into.
_WITH_PADDING = 1.03  # Each part begins on a page of its own.


class Target(NamedTuple):
    """A stored array, and what it is to become."""

    array: ZarrArray
    shape: tuple[int, ...]
    sharding: jax.sharding.Sharding


def target_if_readable(
    array: ZarrArray,
    shape: Sequence[int] | None,
    dtype: Any,
    sharding: object,
    is_strict: bool,
    orbax_limit: int | None,
) -> Target | None:
    """None if it takes a codec or a cast, or if stock Orbax would refuse it."""
    shape = array.shape if shape is None else tuple(shape)
    fits = shape == array.shape or (not is_strict and len(shape) == len(array.shape))
    if array.trailer is None or not fits or not isinstance(sharding, jax.sharding.Sharding):
        return None
    shard_bytes = _shard_bytes(array.dtype, dtype, shape, sharding, jax.enable_x64.value)
    return Target(array, shape, sharding) if 0 < shard_bytes < (orbax_limit or math.inf) else None


@functools.lru_cache(256)
def _shard_bytes(
    stored: str, wanted: Any, shape: tuple[int, ...], sharding: jax.sharding.Sharding, x64: bool
) -> int:
    """0 if it cannot be read as it lies. Without `x64`, JAX narrows the types of 64 bits."""
    is_native_zarr2 = stored[0] in "<|"  # Its types are spelt as in "<f4".
    name = np.dtype(stored).name if is_native_zarr2 else stored
    if name not in PLAIN_DTYPES or isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        return 0
    dtype = np.dtype(name)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype or not (wanted is None or wanted == dtype):
        return 0
    return math.prod(sharding.shard_shape(shape)) * dtype.itemsize


def restore(
    tree: SavedTree, targets: Sequence[Target], options: DirectOptions, orbax_limit: int | None
) -> list[jax.Array]:
    if not targets:
        return []
    holders, transfer = functools.cache(_holders), Transfer(options.io)
    wanted = {
        Shard(array, box): holding
        for array, shape, sharding in targets
        for box, holding in holders(sharding, shape).items()
    }
    reader = Reader(tree, wanted)
    if any(devices.has_own_memory(holding[0]) for holding in wanted.values()):
        arrays = _Ring(reader, transfer, options.limit(orbax_limit)).restore(targets, wanted)
    else:  # On the CPU, the memory that is read into becomes the arrays.
        on_host = dict(zip(wanted, reader.read([*wanted], transfer), strict=True))
        arrays = _assemble_all(targets, on_host)
    options.on_transfer(transfer)
    return arrays


@devices.moving_bytes()
def _assemble_all(targets: Sequence[Target], on_host: dict[Shard, Array]) -> list[jax.Array]:
    """JAX's public call makes the first of each kind. It takes four times as long, to check."""
    kinds: dict[object, tuple[Any, list[Any], list[Box]]] = {}
    arrays: list[jax.Array] = []
    for array, shape, sharding in targets:
        if kind := kinds.get((shape, array.dtype, sharding)):
            abstract, on_devices, boxes = kind
            data = [on_host[Shard(array, box)] for box in boxes]
            arrays.append(pxla.batched_device_put(abstract, sharding, data, on_devices))
        else:
            shards = {box: on_host[Shard(array, box)] for box in _holders(sharding, shape)}
            arrays.append(first := assemble(shape, sharding, shards))
            kinds[shape, array.dtype, sharding] = (
                jax.typeof(first),
                [shard.device for shard in first.addressable_shards],
                [from_slices(shard.index, shape) for shard in first.addressable_shards],
            )
    return arrays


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
            for box in self._reader.parts(shard, self._buffer_bytes)
        )
        in_parallel(self._move, batched_by_bytes(parts, self._buffer_bytes), _RING_BUFFERS)
        shards: dict[str, list[jax.Array]] = {name: [] for name in kinds}
        for shard, holding in wanted.items():
            shards[shard.array.name] += [self._uploaded[shard, device] for device in holding]
        return [
            jax.make_array_from_single_device_arrays(
                shape, sharding, shards[array.name], dtype=np.dtype(array.dtype)
            )
            for array, shape, sharding in targets
        ]

    @devices.moving_bytes()
    def _move(self, parts: list[_Part]) -> None:
        on_host = self._reader.read([part.own for part in parts], self._transfer, self._own_buffer)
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
