"""Checksums of a tree's files that have none of their own: its structure, strings and the like."""

import errno
import os
from pathlib import Path

import msgspec
from fastcrc import crc32
from orbax.checkpoint._src.path.atomicity_types import COMMIT_SUCCESS_FILE

from hpcckpt.direct.json_files import read_or_empty
from hpcckpt.storage import ocdbt
from hpcckpt.storage.zarr import HEADER_NAMES

FILE = "_hpcckpt_checksums.json"
# OCDBT checksums its own index, and Orbax writes the last two after the tree is complete.
_NOT_SEALED = {"d", ocdbt.MANIFEST, FILE, "_CHECKPOINT_METADATA", COMMIT_SUCCESS_FILE}


def write(folder: Path) -> None:
    files = []
    # Then no array is a folder, and there is a folder for each process, too many to look into.
    is_packed = (folder / ocdbt.MANIFEST).is_file()
    for name in sorted(os.listdir(folder)):
        is_an_array = not is_packed and any((folder / name / h).exists() for h in HEADER_NAMES)
        if is_an_array or not (name in _NOT_SEALED or name.startswith(ocdbt.PROCESS_PREFIX)):
            files += [
                path for path in (folder / name, *(folder / name).rglob("*")) if path.is_file()
            ]
    arrays = {file.parent for file in files if file.name in HEADER_NAMES}
    sums = {
        str(file.relative_to(folder)): crc32.iscsi(file.read_bytes())
        for file in files
        if file.name in HEADER_NAMES or arrays.isdisjoint(file.parents)  # A chunk has its own.
    }
    (folder / FILE).write_bytes(msgspec.json.encode(sums))


def verify(folder: Path) -> None:
    for name, expected in read_or_empty(folder / FILE, dict[str, int]).items():
        file = folder / name
        if not file.is_file() or crc32.iscsi(file.read_bytes()) != expected:
            problem = (
                f"this file is missing or fails its checksum in {FILE}. Restore another step, or "
                "delete that list if you changed the checkpoint on purpose"
            )
            raise OSError(errno.EIO, problem, str(file))
