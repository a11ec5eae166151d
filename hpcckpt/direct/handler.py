"""An Orbax type handler that moves jax.Array shards straight to and from zarr3 chunks."""

import asyncio
import base64
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint.type_handlers import ParamInfo

from hpcckpt.direct.names import check_are_folder_names
from hpcckpt.direct.reading import Shard, read_shards
from hpcckpt.direct.stores import FolderStore, PackedStore, Store, store_in
from hpcckpt.storage import durable
from hpcckpt.storage.boxes import Box, from_slices, within
from hpcckpt.storage.memory import PAGE, Array
from hpcckpt.storage.stages import BeginStage, Stage
from hpcckpt.storage.transfer import IoOptions, Transfer
from hpcckpt.storage.zarr import Trailer, ZarrArray, contiguous_chunk_shape

# A reader must take a checksummed chunk whole, and the index has an entry for each.
_CHECKSUMMED_CHUNK_BYTES = 4 * 2**20
_USUAL_IO = IoOptions()
# Taken at import, before anyone registers this handler in its place.
_STOCK = ocp.type_handlers.get_type_handler(jax.Array)
# The rest (random keys, 4-bit types) are not stored as the bytes that they have in memory.
_PLAIN_DTYPES = {"bool", "bfloat16", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"} | {
    f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}


class _OwnChunk(NamedTuple):
    """A chunk that this process writes: a part of one of its shards."""

    key: str
    shard: jax.Array
    shard_box: Box
    box: Box


class DirectArrayHandler(ocp.type_handlers.TypeHandler):  # type: ignore[misc]
    """Needs a PyTree handler with zarr3. What it cannot take goes to stock Orbax.

    docs/orbax-direct.md describes the options.
    """

    # Orbax warns of a handler that lacks this. It is where stock Orbax keeps a file per process.
    _array_metadata_store = None

    def __init__(
        self,
        *,
        checksums: bool = True,
        replica_parallel: bool = False,
        io_threads: int = _USUAL_IO.threads,
        io_block: int = _USUAL_IO.block,
        buffered: bool = False,
        insist_on_direct: bool = False,
        on_stage: BeginStage = lambda _: None,
        on_transfer: Callable[[Transfer], None] = lambda _: None,
    ) -> None:
        if io_threads < 1 or io_block < PAGE or io_block % PAGE:
            raise ValueError(f"io_threads must be positive, and io_block a multiple of {PAGE}.")
        if buffered and insist_on_direct:
            raise ValueError("buffered contradicts insist_on_direct. Keep one.")
        self._checksums = checksums
        self._replica_parallel = replica_parallel
        self._io = IoOptions(io_threads, io_block, buffered, insist_on_direct)
        self._on_stage = on_stage
        self._on_transfer = on_transfer

    def typestr(self) -> str:
        return str(_STOCK.typestr())

    def memory_size(self, values: Sequence[jax.Array]) -> object:
        return _STOCK.memory_size(values)

    async def metadata(self, infos: Sequence[ParamInfo]) -> object:
        return await _STOCK.metadata(infos)

    async def serialize(
        self,
        values: Sequence[jax.Array],
        infos: Sequence[ParamInfo],
        args: Sequence[ocp.SaveArgs] | None = None,
    ) -> list[ocp.future.Future]:
        items = list(zip(values, infos, args or [ocp.SaveArgs()] * len(values), strict=True))
        tree, is_packed = infos[0], infos[0].is_ocdbt_checkpoint  # What the leaves have in common.
        if not (_is_local(tree) and tree.use_zarr3):
            return list(await _STOCK.serialize(values, infos, args))
        ours = {info.name: value for value, info, arg in items if _can_write(value, arg)}
        others = [(value, info, arg) for value, info, arg in items if info.name not in ours]
        if not is_packed:
            check_are_folder_names(ours)
        stock_commits = await _STOCK.serialize(*zip(*others, strict=True)) if others else []
        if not ours:
            return list(stock_commits)

        arrays = [self._describe_array(name, value, is_packed) for name, value in ours.items()]
        own = [chunk for array in arrays for chunk in self._own_chunks(array, ours[array.name])]
        # The copies to the host end before this returns, so the caller may then reuse its arrays.
        for chunk in own:
            chunk.shard.copy_to_host_async()
        chunks = {c.key: np.asarray(c.shard)[within(c.box, c.shard_box)] for c in own}
        shardings = {name: value.sharding for name, value in ours.items()}

        async def commit() -> None:
            await tree.await_path_creation()
            self._on_stage(Stage.CREATE)
            folder, process = Path(tree.parent_dir), jax.process_index()
            store = (PackedStore if is_packed else FolderStore)(folder, process)
            transfer = Transfer(self._io, self._on_stage)
            store.write(arrays[process :: jax.process_count()], chunks, transfer, self._checksums)
            chunks.clear()
            self._on_transfer(transfer)
            for future in stock_commits:  # They write the file of shardings too.
                future.result()
            if process == 0:
                _record_shardings(folder, shardings)

        return [ocp.future.CommitFutureAwaitingContractedSignals(commit(), name="hpcckpt_direct")]

    async def deserialize(
        self, infos: Sequence[ParamInfo], args: Sequence[ocp.RestoreArgs] | None = None
    ) -> object:
        if args is None or not _is_local(infos[0]):
            return await _STOCK.deserialize(infos, args)
        store = store_in(Path(infos[0].parent_dir), jax.process_index())
        stored = await asyncio.to_thread(store.arrays, [info.name for info in infos])
        arrays = [_if_readable(array, arg) for array, arg in zip(stored, args, strict=True)]
        ours = [(array, arg) for array, arg in zip(arrays, args, strict=True) if array]
        others = [(i, arg) for array, i, arg in zip(arrays, infos, args, strict=True) if not array]
        read = iter(await asyncio.to_thread(self._read, store, ours) if ours else [])
        by_stock = iter(await _STOCK.deserialize(*zip(*others, strict=True)) if others else [])
        return [next(read if array else by_stock) for array in arrays]

    def _piece_shape(self, value: jax.Array) -> list[int]:
        """What one device writes: its shard, or its replica's slice of that."""
        shape = list(value.sharding.shard_shape(value.shape))
        if self._replica_parallel:
            copies = value.sharding.num_devices * math.prod(shape) // value.size
            for axis, length in enumerate(shape):
                if length % copies == 0:
                    shape[axis] //= copies
                    break
        return shape

    def _describe_array(self, name: str, value: jax.Array, is_packed: bool) -> ZarrArray:
        chunk_shape = tuple(self._piece_shape(value))
        if self._checksums and is_packed:
            item_size = value.dtype.itemsize
            chunk_shape = contiguous_chunk_shape(chunk_shape, item_size, _CHECKSUMMED_CHUNK_BYTES)
        trailer = Trailer.CHECKSUM if self._checksums else Trailer.NONE
        return ZarrArray(name, value.shape, chunk_shape, value.dtype.name, trailer)

    def _own_chunks(self, array: ZarrArray, value: jax.Array) -> list[_OwnChunk]:
        pieces = array._replace(chunk_shape=tuple(self._piece_shape(value)))
        chunks = []
        for shard in value.addressable_shards:
            shard_box = from_slices(shard.index, value.shape)
            for replica, (_, piece) in enumerate(pieces.chunks(shard_box)):
                if replica == shard.replica_id:
                    chunks += [
                        _OwnChunk(k, shard.data, shard_box, b) for k, b in array.chunks(piece)
                    ]
        return chunks

    def _read(
        self, store: Store, wanted: list[tuple[ZarrArray, ocp.ArrayRestoreArgs]]
    ) -> list[jax.Array]:
        shapes = [tuple(arg.global_shape or array.shape) for array, arg in wanted]
        shards = []
        for (array, arg), shape in zip(wanted, shapes, strict=True):
            indexes = arg.sharding.addressable_devices_indices_map(shape).values()
            boxes = dict.fromkeys(from_slices(index, shape) for index in indexes)
            shards += [Shard(array, box) for box in boxes]
        transfer = Transfer(self._io)
        on_host: dict[str, dict[Box, Array]] = {}
        for shard, data in zip(shards, read_shards(store, shards, transfer), strict=True):
            on_host.setdefault(shard.array.name, {})[shard.box] = data
        self._on_transfer(transfer)
        return [
            assemble(shape, arg.sharding, on_host.get(array.name, {}))
            for (array, arg), shape in zip(wanted, shapes, strict=True)
        ]


def assemble(
    shape: tuple[int, ...], sharding: jax.sharding.Sharding, shards: dict[Box, Array]
) -> jax.Array:
    """A jax.Array from this process's shards. On the CPU it shares their memory."""
    return jax.make_array_from_callback(
        shape, sharding, lambda index: shards[from_slices(index or (), shape)]
    )


def _is_local(info: ParamInfo) -> bool:
    return "://" not in str(info.parent_dir)


def _can_write(value: jax.Array, arg: ocp.SaveArgs) -> bool:
    # An array on one process's device alone is an error, which stock Orbax explains.
    host_local = value.is_fully_addressable and jax.process_count() > 1
    return (
        value.dtype.name in _PLAIN_DTYPES
        and value.size > 0
        and (arg.dtype is None or arg.dtype == value.dtype)
        and not host_local
    )


def _if_readable(array: ZarrArray | None, arg: ocp.RestoreArgs) -> ZarrArray | None:
    """The stored array, if it can be read as it lies: no codec, cast or change of shape."""
    if array is None or array.trailer is None:
        return None
    if not isinstance(getattr(arg, "sharding", None), jax.sharding.Sharding):
        return None
    is_native_zarr2 = array.dtype[0] in "<|"  # Its types are spelt as in "<f4".
    dtype = np.dtype(array.dtype).name if is_native_zarr2 else array.dtype
    if dtype not in _PLAIN_DTYPES or not (arg.dtype is None or np.dtype(arg.dtype).name == dtype):
        return None
    shape = tuple(arg.global_shape or array.shape)
    fits = shape == array.shape or (not arg.strict and len(shape) == len(array.shape))
    return array if fits else None


def _record_shardings(folder: Path, shardings: dict[str, jax.sharding.Sharding]) -> None:
    """Lets stock Orbax restore the checkpoint when it is given no target."""
    path = folder / "_sharding"
    recorded = json.loads(path.read_bytes()) if path.exists() else {}
    described = {sharding: _describe(sharding) for sharding in set(shardings.values())}
    for name, sharding in shardings.items():
        if described[sharding]:
            recorded[base64.urlsafe_b64encode(name.encode()).decode()] = described[sharding]
    durable.write_atomically(path, json.dumps(recorded).encode())


def _describe(sharding: jax.sharding.Sharding) -> str | None:
    for kind, metadata in (
        (jax.sharding.NamedSharding, ocp.metadata.NamedShardingMetadata),
        (jax.sharding.SingleDeviceSharding, ocp.metadata.SingleDeviceShardingMetadata),
    ):
        if isinstance(sharding, kind):
            return str(metadata.from_jax_sharding(sharding).to_serialized_string())
    return None
