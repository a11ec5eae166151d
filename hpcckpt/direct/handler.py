"""An Orbax type handler that moves jax.Array shards straight to and from zarr3 chunk files."""

import asyncio
import base64
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from hpcckpt.storage import durable
from hpcckpt.storage.boxes import Box, extent, from_slices, within
from hpcckpt.storage.memory import Array, allocate
from hpcckpt.storage.stages import BeginStage, Stage
from hpcckpt.storage.transfer import StoredBox, Transfer, in_parallel
from hpcckpt.storage.zarr import ZarrArray

# Taken at import, before anyone registers this handler in its place.
_STOCK = ocp.type_handlers.get_type_handler(jax.Array)
# The rest (random keys, 4-bit types) are not stored as the bytes that they have in memory.
_PLAIN_DTYPES = {"bool", "bfloat16", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"} | {
    f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}


class DirectArrayHandler(ocp.type_handlers.TypeHandler):  # type: ignore[misc]
    """Needs a PyTree handler with zarr3 and no OCDBT. What it cannot take goes to stock Orbax."""

    def __init__(
        self,
        *,
        replica_parallel: bool = False,
        insist_on_direct: bool = False,
        on_stage: BeginStage = lambda _: None,
        on_transfer: Callable[[Transfer], None] = lambda _: None,
    ) -> None:
        self._replica_parallel = replica_parallel
        self._insist_on_direct = insist_on_direct
        self._on_stage = on_stage
        self._on_transfer = on_transfer

    def typestr(self) -> str:
        return str(_STOCK.typestr())

    def memory_size(self, values: Sequence[Any]) -> Any:
        return _STOCK.memory_size(values)

    async def metadata(self, infos: Sequence[Any]) -> Any:
        return await _STOCK.metadata(infos)

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any] | None = None
    ) -> list[Any]:
        items = list(zip(values, infos, args or [ocp.SaveArgs()] * len(values), strict=True))
        others = [item for item in items if not _can_write(*item)]
        stock_commits = await _STOCK.serialize(*zip(*others, strict=True)) if others else []
        ours = [(value, info) for value, info, arg in items if _can_write(value, info, arg)]
        if not ours:
            return list(stock_commits)

        # The copies to the host end before this returns, so the caller may then reuse its arrays.
        chunked = [
            self._own_chunks(value, Path(info.parent_dir, info.name)) for value, info in ours
        ]
        for _, chunks in chunked:
            for shard, _ in chunks.values():
                shard.copy_to_host_async()
        files = {
            path: [np.asarray(shard)[index]]
            for _, chunks in chunked
            for path, (shard, index) in chunks.items()
        }
        arrays = [array for array, _ in chunked]
        shardings = {info.name: value.sharding for value, info in ours}

        async def commit() -> None:
            await ours[0][1].await_path_creation()
            self._write(arrays, files)
            files.clear()
            for future in stock_commits:  # They write the file of shardings too.
                future.result()
            if jax.process_index() == 0:
                _record_shardings(Path(ours[0][1].parent_dir), shardings)

        return [ocp.future.CommitFutureAwaitingContractedSignals(commit(), name="hpcckpt_direct")]

    async def deserialize(self, infos: Sequence[Any], args: Sequence[Any] | None = None) -> Any:
        if args is None:
            return await _STOCK.deserialize(infos, args)
        stored = in_parallel(lambda leaf: _plain_array(*leaf), zip(infos, args, strict=True))
        ours = [(array, arg) for array, arg in zip(stored, args, strict=True) if array]
        others = [(i, arg) for array, i, arg in zip(stored, infos, args, strict=True) if not array]
        read = iter(await asyncio.to_thread(self._read, ours) if ours else [])
        by_stock = iter(await _STOCK.deserialize(*zip(*others, strict=True)) if others else [])
        return [next(read if array else by_stock) for array in stored]

    def _own_chunks(
        self, value: Any, folder: Path
    ) -> tuple[ZarrArray, dict[Path, tuple[Any, tuple[Any, ...]]]]:
        """A chunk is a shard, or one replica's slice of it, so no two processes share a file."""
        chunk_shape = list(value.sharding.shard_shape(value.shape))
        copies = value.sharding.num_devices * math.prod(chunk_shape) // value.size
        divisible = [axis for axis, length in enumerate(chunk_shape) if length % copies == 0]
        if self._replica_parallel and divisible:
            chunk_shape[divisible[0]] //= copies
        array = ZarrArray(folder, value.shape, tuple(chunk_shape), value.dtype.name)
        chunks = {}
        for shard in value.addressable_shards:
            box = from_slices(shard.index, value.shape)
            for replica, (path, chunk) in enumerate(array.chunks(box)):
                if replica == shard.replica_id:
                    chunks[path] = (shard.data, within(chunk, box))
        return array, chunks

    def _write(self, arrays: list[ZarrArray], files: dict[Path, list[Array]]) -> None:
        self._on_stage(Stage.CREATE)
        headers = arrays[jax.process_index() :: jax.process_count()]
        folders = {path.parent for path in files} | {array.folder for array in headers}
        in_parallel(lambda folder: folder.mkdir(parents=True, exist_ok=True), folders)
        for array in headers:
            (array.folder / "zarr.json").write_bytes(array.header())
        transfer = Transfer(self._insist_on_direct, self._on_stage)
        transfer.write(files)
        in_parallel(durable.fsync, [*(array.folder / "zarr.json" for array in headers), *folders])
        self._on_transfer(transfer)

    def _read(self, wanted: list[tuple[ZarrArray, Any]]) -> list[Any]:
        reads, shards = [], []
        for array, arg in wanted:
            shape, dtype = tuple(arg.global_shape or array.shape), np.dtype(array.dtype)
            chunk_bytes = math.prod(array.chunk_shape) * dtype.itemsize
            buffers: dict[Box, Array] = {}
            for index in arg.sharding.addressable_devices_indices_map(shape).values():
                if (box := from_slices(index, shape)) not in buffers:
                    memory = allocate(math.prod(extent(box)) * dtype.itemsize)
                    buffers[box] = memory.view(dtype).reshape(extent(box))
                    reads += [
                        (StoredBox(path, chunk_bytes, 0, chunk), box, buffers[box])
                        for path, chunk in array.chunks(box)
                    ]
            shards.append((shape, arg.sharding, buffers))
        transfer = Transfer(self._insist_on_direct)
        transfer.read(reads)
        self._on_transfer(transfer)
        return [assemble(*parts) for parts in shards]


def assemble(shape: tuple[int, ...], sharding: Any, shards: dict[Box, Array]) -> Any:
    """A jax.Array from this process's shards. On the CPU it shares their memory."""
    return jax.make_array_from_callback(
        shape, sharding, lambda index: shards[from_slices(index or (), shape)]
    )


def _is_plain_folder(info: Any) -> bool:
    local = "://" not in str(info.parent_dir)
    return bool(local and info.use_zarr3 and not info.is_ocdbt_checkpoint)


def _can_write(value: Any, info: Any, arg: Any) -> bool:
    # An array on one process's device alone is an error, which stock Orbax explains.
    host_local = value.is_fully_addressable and jax.process_count() > 1
    return (
        _is_plain_folder(info)
        and value.dtype.name in _PLAIN_DTYPES
        and value.size > 0
        and arg.dtype in (None, value.dtype)
        and not host_local
    )


def _plain_array(info: Any, arg: Any) -> ZarrArray | None:
    """The stored array, if it can be read as it lies: no codec, cast or change of shape."""
    sharding = getattr(arg, "sharding", None)
    if not _is_plain_folder(info) or not isinstance(sharding, jax.sharding.Sharding):
        return None
    array = ZarrArray.open(Path(info.parent_dir, info.name))
    if not array.plain or array.dtype not in _PLAIN_DTYPES:
        return None
    shape = tuple(arg.global_shape or array.shape)
    fits = shape == array.shape or (not arg.strict and len(shape) == len(array.shape))
    return array if fits and arg.dtype in (None, np.dtype(array.dtype)) else None


def _record_shardings(folder: Path, shardings: dict[str, Any]) -> None:
    """Lets stock Orbax restore the checkpoint when it is given no target."""
    path = folder / "_sharding"
    recorded = json.loads(path.read_bytes()) if path.exists() else {}
    described = {sharding: _describe(sharding) for sharding in set(shardings.values())}
    for name, sharding in shardings.items():
        if described[sharding]:
            recorded[base64.urlsafe_b64encode(name.encode()).decode()] = described[sharding]
    durable.write_atomically(path, json.dumps(recorded).encode())


def _describe(sharding: Any) -> str | None:
    for kind, metadata in (
        (jax.sharding.NamedSharding, ocp.metadata.NamedShardingMetadata),
        (jax.sharding.SingleDeviceSharding, ocp.metadata.SingleDeviceShardingMetadata),
    ):
        if isinstance(sharding, kind):
            return str(metadata.from_jax_sharding(sharding).to_serialized_string())
    return None
