"""Walks and removes checkpoints with all ranks, since one would take long over many files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mpi4py import MPI

from hpcckpt.ranks.world import World
from hpcckpt.records.checkpoint_folder import CheckpointFolder, name_pattern

_PARTS_PER_RANK = 4  # Parts differ in size, and several each even that out.


def remove_in_parallel(
    world: World, folder: CheckpointFolder, list_trees: Callable[[], list[Path]]
) -> None:
    """Only rank 0 calls `list_trees`, which names what is to go."""
    trees, shares = [], None
    if world.rank == 0:
        trees = list_trees()
        parts, _ = _split(trees, _PARTS_PER_RANK * world.size)
        shares = [parts[rank :: world.size] for rank in range(world.size)]
    world.barrier()
    folder.remove_many(world.comm.scatter(shares))
    world.barrier()
    world.run_on_root(lambda: folder.remove_many(trees))  # Only the upper folders are left.


class Contents(NamedTuple):
    entries: int  # Of a checkpoint's files and folders, itself among them.
    name_patterns: set[str]  # Of its files.


def list_in_parallel(world: World, checkpoint: Path) -> Contents:
    """Only rank 0 gets the whole."""
    opened, shares = 0, None
    if world.rank == 0:
        parts, opened = _split([checkpoint], _PARTS_PER_RANK * world.size)
        shares = [parts[rank :: world.size] for rank in range(world.size)]
    world.barrier()
    own: list[Path] = world.comm.scatter(shares)
    count, files = len(own), [str(part) for part in own if not part.is_dir()]
    for part in own:
        for parent, folders, names in os.walk(part):
            count += len(folders) + len(names)
            files += [f"{parent}/{name}" for name in names]
    patterns = {name_pattern(file, checkpoint) for file in files}
    world.barrier()
    return Contents(
        opened + (world.comm.reduce(count) or 0), world.comm.reduce(patterns, MPI.BOR) or set()
    )


def _split(trees: list[Path], wanted: int) -> tuple[list[Path], int]:
    """Opens folders, level by level, until there are enough parts or only files.

    It also says how many it opened.
    """
    parts, opened = trees, 0
    while len(parts) < wanted:
        folders = {part for part in parts if part.is_dir() and not part.is_symlink()}
        if not folders:
            break
        files = [part for part in parts if part not in folders]
        parts = files + [entry for folder in folders for entry in folder.iterdir()]
        opened += len(folders)
    return parts, opened
