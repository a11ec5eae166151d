"""An Orbax type handler that moves jax.Array shards straight to and from zarr3 chunks."""

import asyncio
import base64
import functools
import json
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint.type_handlers import ParamInfo

from hpcckpt.direct.names import check_are_folder_names
from hpcckpt.direct.restoring import Target, restore
from hpcckpt.direct.saving import Save, SaveOptions
from hpcckpt.direct.stores import FolderStore, PackedStore, Store, store_in
from hpcckpt.storage import durable
from hpcckpt.storage.memory import PAGE
from hpcckpt.storage.stages import BeginStage, Stage
from hpcckpt.storage.transfer import IoOptions, Transfer
from hpcckpt.storage.zarr import ZarrArray

_LEAST_BYTES_IN_FLIGHT = 2**20
_USUAL_IO = IoOptions()
# Taken at import, before anyone registers this handler in its place.
_STOCK = ocp.type_handlers.get_type_handler(jax.Array)
# The rest (random keys, 4-bit types) are not stored as the bytes that they have in memory.
_PLAIN_DTYPES = {"bool", "bfloat16", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"} | {
    f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}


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
        bytes_in_flight: int = 0,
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
        if bytes_in_flight and bytes_in_flight < _LEAST_BYTES_IN_FLIGHT:
            raise ValueError(
                f"bytes_in_flight={bytes_in_flight} is below 1 MiB. It counts bytes: write "
                "8 * 2**30 for 8 GiB, or 0 for no limit."
            )
        self._options = SaveOptions(checksums, replica_parallel, int(bytes_in_flight))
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

        save, transfer = Save(ours, is_packed, self._options), Transfer(self._io, self._on_stage)
        shardings = {name: value.sharding for name, value in ours.items()}

        @functools.cache
        def store() -> Store:  # Orbax may know the folder only once it has made it.
            kind = PackedStore if is_packed else FolderStore
            return kind(Path(tree.parent_dir), jax.process_index())

        async def write_early() -> None:
            await tree.await_path_creation()
            save.write_early(store(), transfer)

        async def commit() -> None:
            await tree.await_path_creation()
            self._on_stage(Stage.CREATE)
            save.finish(store(), transfer)
            self._on_transfer(transfer)
            for future in stock_commits:  # They write the file of shardings too.
                future.result()
            if jax.process_index() == 0:
                _record_shardings(store().folder, shardings)

        if save.must_write_early:
            await asyncio.to_thread(_once_the_folder_exists(write_early()).result)
        save.copy_rest()
        return [_once_the_folder_exists(commit())]

    async def deserialize(
        self, infos: Sequence[ParamInfo], args: Sequence[ocp.RestoreArgs] | None = None
    ) -> object:
        if args is None or not _is_local(infos[0]):
            return await _STOCK.deserialize(infos, args)
        store = store_in(Path(infos[0].parent_dir), jax.process_index())
        stored = await asyncio.to_thread(store.arrays, [info.name for info in infos])
        targets = [_if_readable(array, arg) for array, arg in zip(stored, args, strict=True)]
        ours = [target for target in targets if target]
        others = [(i, arg) for own, i, arg in zip(targets, infos, args, strict=True) if not own]
        read = iter(await asyncio.to_thread(self._read, store, ours) if ours else [])
        by_stock = iter(await _STOCK.deserialize(*zip(*others, strict=True)) if others else [])
        return [next(read if target else by_stock) for target in targets]

    def _read(self, store: Store, targets: list[Target]) -> list[jax.Array]:
        transfer = Transfer(self._io)
        arrays = restore(store, targets, transfer, self._options.bytes_in_flight)
        self._on_transfer(transfer)
        return arrays


def _once_the_folder_exists(work: Coroutine[None, None, None]) -> ocp.future.Future:
    """Starts the work in the background."""
    return ocp.future.CommitFutureAwaitingContractedSignals(work, name="hpcckpt_direct")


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


def _if_readable(array: ZarrArray | None, arg: ocp.RestoreArgs) -> Target | None:
    """What to make, if the array can be read as it lies: no codec, cast or change of shape."""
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
    return Target(array, shape, arg.sharding) if fits else None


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
    if isinstance(sharding, jax.sharding.NamedSharding):
        metadata = ocp.metadata.NamedShardingMetadata
    elif len(sharding.device_set) == 1:
        metadata = ocp.metadata.SingleDeviceShardingMetadata
    else:
        return None
    return str(metadata.from_jax_sharding(sharding).to_serialized_string())
