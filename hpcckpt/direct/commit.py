"""Makes Orbax's commit of our checkpoints durable.

Orbax fsyncs neither its small files nor the rename that commits them, and has no hook between that
rename and telling every process, or its retention policy, that the save is done. So its two ways
to commit are wrapped. A checkpoint that holds no tree of ours passes through them unchanged.
"""

import asyncio
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from orbax.checkpoint._src.path import async_path
from orbax.checkpoint._src.path.atomicity_types import COMMIT_SUCCESS_FILE, TMP_DIR_SUFFIX

from hpcckpt.direct import file_checksums
from hpcckpt.storage import durable, ocdbt
from hpcckpt.storage.transfer import in_parallel

_MANAGERS_METADATA = "metadata/_ROOT_METADATA"  # A manager cannot start if a crash has emptied it.


@functools.cache
def make_durable() -> None:
    stock_rename, stock_write_text = async_path.rename, async_path.write_text

    async def rename(src: os.PathLike[str], dst: os.PathLike[str]) -> object:
        if not _commits_ours(Path(src)):
            return await stock_rename(src, dst)
        await asyncio.to_thread(_sync, _contents(Path(src)))
        renamed = await stock_rename(src, dst)
        await asyncio.to_thread(_sync, _parents(Path(dst)))
        return renamed

    async def write_text(path: os.PathLike[str], text: str) -> object:
        file = Path(path)
        is_commit = file.name == COMMIT_SUCCESS_FILE and TMP_DIR_SUFFIX not in file.parent.name
        if not (is_commit and _commits_ours(file.parent)):
            return await stock_write_text(path, text)
        await asyncio.to_thread(_sync, _contents(file.parent))
        written = await stock_write_text(path, text)
        await asyncio.to_thread(_sync, _parents(file.parent, file, file.parent))
        return written

    async_path.rename, async_path.write_text = rename, write_text


def _commits_ours(folder: Path) -> bool:
    """Whether it holds a tree of ours. An item of a temporary step is left to that step."""
    has_our_tree = (folder / file_checksums.FILE).exists() or any(
        folder.glob(f"*/{file_checksums.FILE}")
    )
    return has_our_tree and not folder.parent.name.endswith(TMP_DIR_SUFFIX)


def _contents(checkpoint: Path) -> Iterator[Path]:
    """The paths to fsync before the commit. Each process has fsynced its own store already."""
    for folder, below, files in os.walk(checkpoint):
        below[:] = [name for name in below if not name.startswith(ocdbt.PROCESS_PREFIX)]
        yield from (Path(folder, name) for name in (*files, "."))
    if (of_manager := checkpoint.parent / _MANAGERS_METADATA).exists():
        yield from (of_manager, of_manager.parent)


def _parents(checkpoint: Path, *more: Path) -> Iterator[Path]:
    """`more`, and the folders above the checkpoint that this save may have made or changed."""
    yield from more
    device = checkpoint.stat().st_dev
    for folder in checkpoint.resolve().parents:
        if folder.stat().st_dev != device or not os.access(folder, os.R_OK | os.W_OK):
            break
        yield folder


def _sync(paths: Iterator[Path]) -> None:
    in_parallel(durable.fsync, paths)
