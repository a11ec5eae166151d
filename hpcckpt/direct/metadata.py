"""Verifies a tree's small files before Orbax reads them, and checksums them at the commit."""

import asyncio
import errno
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint._src.metadata.metadata_manager import MetadataManager

from hpcckpt.direct import catalogue, file_checksums
from hpcckpt.direct.stores import check_writers
from hpcckpt.direct.type_handlers import is_local
from hpcckpt.storage import ocdbt
from hpcckpt.storage.stages import BeginStage, Stage

TREE_METADATA = "_METADATA"


class CheckedMetadataManager(MetadataManager):  # type: ignore[misc]
    def __init__(self, stock: MetadataManager, on_stage: BeginStage) -> None:
        self.__dict__ = dict(vars(stock))
        self._on_stage = on_stage

    async def read_metadata_file(self, directory: Path, **options: Any) -> Any:
        if is_local(directory):
            await asyncio.to_thread(file_checksums.verify, Path(directory))
        try:
            return await super().read_metadata_file(directory, **options)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            file = str(directory / TREE_METADATA)
            raise OSError(errno.EIO, f"is damaged ({error!r})", file) from error

    async def finalize_async(self, directory: Path) -> None:
        """Runs on the first process, once all have written."""
        self._on_stage(Stage.COMMIT)
        if is_local(directory) and (directory / catalogue.FILE).exists():
            await asyncio.to_thread(check_writers, Path(directory), jax.process_index())
            await asyncio.to_thread(ocdbt.merge, Path(directory))
        else:
            await super().finalize_async(directory)
        if is_local(directory):
            await asyncio.to_thread(file_checksums.write, Path(directory))
