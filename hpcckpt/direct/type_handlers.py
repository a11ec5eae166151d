"""Wraps Orbax's type handlers, which get each leaf with its target and options resolved."""

import asyncio
import contextlib
import contextvars
import copy
import dataclasses
import errno
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from orbax.checkpoint._src.serialization import jax_array_handlers
from orbax.checkpoint._src.serialization.types import CompressionSpec
from orbax.checkpoint.type_handlers import ParamInfo

from hpcckpt.direct.options import DirectOptions
from hpcckpt.direct.restoring import Target, restore, target_if_readable
from hpcckpt.direct.stores import SavedTree
from hpcckpt.storage import ocdbt

_STOCK = ocp.type_handlers
_DAMAGE = re.compile(
    "(DATA_LOSS|OUT_OF_RANGE|NOT_FOUND|FAILED_PRECONDITION|INVALID_ARGUMENT): "
    ".*Error (reading|decoding) .*local file"
)
_lists_on_primary_only = contextvars.ContextVar("lists_on_primary_only", default=False)


@contextlib.contextmanager
def listing_on_primary_only() -> Iterator[None]:
    """Orbax has each process list its arrays in a file, and compares the lists at the commit.

    Every reader then reads them all. Where we write arrays too, our own check replaces that.
    """
    token = _lists_on_primary_only.set(True)
    try:
        yield
    finally:
        _lists_on_primary_only.reset(token)


def is_local(path: object) -> bool:
    return isinstance(path, os.PathLike) and "://" not in str(path)


def wrapped(stock: Any, options: DirectOptions) -> Any:
    """Other handlers, such as that of strings, stay as they are: `file_checksums` covers them."""
    if isinstance(stock, _STOCK.ArrayHandler):
        return DirectArrayHandler(stock, options)
    return CheckedTypeHandler(stock, options) if isinstance(stock, _STOCK.NumpyHandler) else stock


@dataclasses.dataclass(frozen=True)
class _WithChecksum(CompressionSpec):  # type: ignore[misc]
    """Has TensorStore add a checksum to each chunk, which every reader then verifies."""

    asked: CompressionSpec

    @property
    def algorithm(self) -> str:
        return str(self.asked.algorithm)

    def resolved_level(self, *, use_zarr3: bool) -> object:
        return self.asked.resolved_level(use_zarr3=use_zarr3)

    def zarr2_compressor(self) -> dict[str, object]:
        """zarr 2 has no checksum but that of zlib, which at level 0 does not compress."""
        return {"id": "zlib", "level": 1 if self.asked.zarr2_compressor() else 0}

    def zarr3_codec(self) -> dict[str, object]:
        if codec := self.asked.zarr3_codec():  # Orbax's options give zstd, or nothing.
            return {"name": "zstd", "configuration": codec["configuration"] | {"checksum": True}}
        return {"name": "crc32c"}


class CheckedTypeHandler:
    """Stock Orbax moves the bytes. This adds checksums, and names a damaged file."""

    def __init__(self, stock: Any, options: DirectOptions) -> None:
        self.stock, self._options = stock, options

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)

    async def serialize(
        self, values: Sequence[object], infos: Sequence[ParamInfo], args: object = None
    ) -> object:
        if self._options.checksums:
            infos = [i.replace(compression_spec=_WithChecksum(i.compression_spec)) for i in infos]
        return await self._writer().serialize(values, infos, args)

    async def deserialize(self, infos: Sequence[ParamInfo], args: Any = None) -> Any:
        with naming_damage(infos[0].parent_dir):
            return await self.stock.deserialize(infos, args)

    async def metadata(self, infos: Sequence[ParamInfo]) -> Any:
        with naming_damage(infos[0].parent_dir):
            return await self.stock.metadata(infos)

    def _writer(self) -> Any:
        return self.stock


class DirectArrayHandler(CheckedTypeHandler):
    """For jax.Array. It reads arrays that are stored as bare bytes itself, whoever wrote them."""

    @property
    def reads_plainly(self) -> bool:
        """False for a handler that broadcasts from one replica, or that is a script's own."""
        return type(self.stock) is _STOCK.ArrayHandler and self.is_plain

    @property
    def is_plain(self) -> bool:
        stock = self.stock
        is_orbaxs = type(stock) in (_STOCK.ArrayHandler, _STOCK.SingleReplicaArrayHandler)
        return is_orbaxs and not stock.has_dispatcher() and stock._metadata_key is None

    async def deserialize(self, infos: Sequence[ParamInfo], args: Any = None) -> Any:
        folder = infos[0].parent_dir
        if args is None or not self.reads_plainly or not is_local(folder):
            return await super().deserialize(infos, args)
        has_file = (folder / "_sharding").exists()
        shardings = await jax_array_handlers._deserialize_shardings(infos, args, has_file)
        limit = getattr(infos[0].byte_limiter, "max_bytes", None)
        with naming_damage(folder):
            tree = SavedTree(Path(folder))
            targets = await asyncio.to_thread(_targets, tree, infos, args, shardings, limit)
        ours = [target for target in targets if target]
        others = [(i, arg) for own, i, arg in zip(targets, infos, args, strict=True) if not own]
        read = iter(await asyncio.to_thread(restore, tree, ours, self._options, limit))
        by_stock = iter(await super().deserialize(*zip(*others, strict=True)) if others else [])
        return [next(read if target else by_stock) for target in targets]

    def _writer(self) -> Any:
        is_primary = ocp.multihost.is_primary_host(self.stock._primary_host)
        if is_primary or not _lists_on_primary_only.get():
            return self.stock
        writer = copy.copy(self.stock)
        writer._array_metadata_store = None
        return writer


def _targets(
    tree: SavedTree,
    infos: Sequence[ParamInfo],
    args: Sequence[ocp.RestoreArgs],
    shardings: Sequence[object],
    limit: int | None,
) -> list[Target | None]:
    targets = []
    arrays = tree.arrays([info.name for info in infos])
    for array, info, arg, sharding in zip(arrays, infos, args, shardings, strict=True):
        if array and info.name not in tree.catalogue.kind_of_leaf:
            may_be_a_key = array.dtype in ("uint32", "<u4")
            if may_be_a_key or not info.raise_array_data_missing_error:  # Or may lack chunks.
                array = None
        shape, is_strict = getattr(arg, "global_shape", None), getattr(arg, "strict", True)
        targets.append(
            array and target_if_readable(array, shape, arg.dtype, sharding, is_strict, limit)
        )
    return targets


@contextlib.contextmanager
def naming_damage(folder: os.PathLike[str]) -> Iterator[None]:
    """Turns an error of damaged data into one that names the file, which TensorStore does not."""
    try:
        yield
    except Exception as error:
        cause = error
        while isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        reason = ocdbt.reason_of(cause)
        file = Path(folder)
        lacks_its_index = "in OCDBT database" in reason and not (file / ocdbt.MANIFEST).exists()
        if not (is_local(folder) and (_DAMAGE.match(reason) or lacks_its_index)):
            raise
        if key := re.search(r'"([^"]+)" in OCDBT database', reason):
            place = ocdbt.look_up(file, [key[1]]).get(key[1])
            file /= place.file if isinstance(place, ocdbt.Location) else ocdbt.MANIFEST
        raise OSError(errno.EIO, f"the checkpoint is damaged ({reason})", str(file)) from error
