"""Removes checkpoints with all ranks: a parallel file system deletes many files at once quickly."""

from collections.abc import Callable
from pathlib import Path

from hpcckpt.ranks.world import World
from hpcckpt.records.folder import CheckpointFolder

_PARTS_PER_RANK = 4  # Parts differ in size, and several each even that out.


def remove_together(
    world: World, folder: CheckpointFolder, list_trees: Callable[[], list[Path]]
) -> None:
    """Only rank 0 calls `list_trees`, which names what is to go."""
    trees, shares = [], None
    if world.rank == 0:
        trees = list_trees()
        parts = _split(trees, _PARTS_PER_RANK * world.size)
        shares = [parts[rank :: world.size] for rank in range(world.size)]
    world.wait_for_all()
    folder.remove_many(world.comm.scatter(shares))
    world.wait_for_all()
    world.from_first(lambda: folder.remove_many(trees))  # Only the upper folders are left.


def _split(trees: list[Path], wanted: int) -> list[Path]:
    """Opens folders, level by level, until there are enough parts or only files."""
    parts = trees
    while len(parts) < wanted:
        folders = {part for part in parts if part.is_dir() and not part.is_symlink()}
        if not folders:
            break
        files = [part for part in parts if part not in folders]
        parts = files + [entry for folder in folders for entry in folder.iterdir()]
    return parts
