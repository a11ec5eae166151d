"""Brings stored arrays onto this process's devices."""

import functools
import math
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
from hpcckpt.direct.uploads import Uploader
from hpcckpt.storage.boxes import Box, from_slices
from hpcckpt.storage.memory import Array
from hpcckpt.storage.transfer import Transfer
from hpcckpt.storage.zarr import ZarrArray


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
    """None if the array needs a codec or a cast, or if stock Orbax would refuse the target."""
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
    """0 if the array cannot be read as it lies. `x64` keys the cache: without it JAX narrows."""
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
        kinds = {target.array.name: target.sharding.memory_kind for target in targets}
        shards = Uploader(reader, transfer, options.limit(orbax_limit)).upload(wanted, kinds)
        arrays: list[jax.Array] = [
            jax.make_array_from_single_device_arrays(
                shape, sharding, shards[array.name], dtype=np.dtype(array.dtype)
            )
            for array, shape, sharding in targets
        ]
    else:  # On the CPU, the memory that is read into becomes the arrays.
        on_host = dict(zip(wanted, reader.read([*wanted], transfer), strict=True))
        arrays = _assemble_all(targets, on_host)
    options.on_transfer(transfer)
    return arrays


@devices.moving_bytes()
def _assemble_all(targets: Sequence[Target], on_host: dict[Shard, Array]) -> list[jax.Array]:
    """Only the first array of each kind takes JAX's public call, which is four times as slow."""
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
