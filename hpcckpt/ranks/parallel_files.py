"""Lists and removes checkpoints with all ranks, since one would take long over many files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mpi4py import MPI

from hpcckpt.ranks.world import World
from hpcckpt.records.checkpoint_folder import CheckpointFolder, name_pattern

_PARTS_PER_RANK = 4  # Parts differ in size, so several for each rank even the work out.


def remove_in_parallel(
    world: World, folder: CheckpointFolder, list_trees: Callable[[], list[Path]]
) -> None:
    """Removes the folders that `list_trees` returns. Only rank 0 calls that function."""
    trees = list_trees() if world.rank == 0 else []
    own, _ = _scatter(world, trees)
    folder.remove_many(own)
    world.barrier()
    world.run_on_root(lambda: folder.remove_many(trees))  # Only the upper folders are left.


class Contents(NamedTuple):
    entries: int  # The number of a checkpoint's files and folders, its own folder included.
    name_patterns: set[str]  # The names of its files, with # for each number.


def list_in_parallel(world: World, checkpoint: Path) -> Contents:
    """Counts and lists a checkpoint's files. Only rank 0 gets the result."""
    own, expanded = _scatter(world, [checkpoint] if world.rank == 0 else [])
    count, files = expanded + len(own), [str(part) for part in own if not part.is_dir()]
    for part in own:
        for parent, folders, names in os.walk(part):
            count += len(folders) + len(names)
            files += [f"{parent}/{name}" for name in names]
    patterns = {name_pattern(file, checkpoint) for file in files}
    world.barrier()
    return Contents(world.comm.reduce(count) or 0, world.comm.reduce(patterns, MPI.BOR) or set())


def _scatter(world: World, trees: list[Path]) -> tuple[list[Path], int]:
    """Deals out rank 0's trees. Returns this rank's parts, and how many folders it has expanded.

    Folders are replaced by their entries, level by level, until there are enough parts.
    """
    parts, expanded = trees, 0
    while len(parts) < _PARTS_PER_RANK * world.size:
        folders = {part for part in parts if part.is_dir() and not part.is_symlink()}
        if not folders:
            break
        files = [part for part in parts if part not in folders]
        parts = files + [entry for folder in folders for entry in folder.iterdir()]
        expanded += len(folders)
    shares = None if world.rank else [parts[rank :: world.size] for rank in range(world.size)]
    world.barrier()
    return world.comm.scatter(shares), expanded
