"""What raw and hdf5 share: a folder with a file for each rank, committed by a rename."""

import abc
import functools
import time
from collections.abc import Iterator
from pathlib import Path

from hpcckpt.ranks.engines import Engine, Moved
from hpcckpt.storage import durable
from hpcckpt.storage.boxes import overlap, within
from hpcckpt.storage.memory import Array
from hpcckpt.workload import state as states
from hpcckpt.workload.layout import Piece
from hpcckpt.workload.state import Place, State

Entry = tuple[int, Piece]  # A leaf's index, and a piece of it in some rank's file.


class FilePerRank(Engine):
    suffix: str
    target: State

    @abc.abstractmethod
    def write_file(self, path: Path, pieces: dict[Entry, Array]) -> Moved:
        """Writes and fsyncs it."""

    def entries(self, rank: int) -> list[Entry]:
        """What a rank's file holds, in order."""
        return [
            (index, piece)
            for index, leaf in enumerate(self.written.leaves)
            for device in self.written.devices(rank)
            if (piece := self.written.piece(leaf, device, self.replica_parallel))
        ]

    @functools.cached_property
    def wanted(self) -> dict[int, list[tuple[Entry, Place]]]:
        """For each writing rank, its entries that this rank's shards overlap."""
        wanted: dict[int, list[tuple[Entry, Place]]] = {}
        for index, box in states.places(self.reading, self.world.rank):
            leaf = self.written.leaves[index]
            for device in self.written.writers(leaf, box, self.replica_parallel):
                piece = self.written.piece(leaf, device, self.replica_parallel)
                if piece and overlap(piece.box, box) is not None:
                    rank = device // self.written.devices_per_rank
                    wanted.setdefault(rank, []).append(((index, piece), (index, box)))
        return wanted

    def file(self, path: Path, rank: int) -> Path:
        return path / f"rank-{rank}{self.suffix}"

    def stage(self, state: State) -> dict[Entry, Array]:
        pieces = {}
        for index, piece in self.entries(self.world.rank):
            box = self.written.box(self.written.leaves[index], piece.device)
            pieces[index, piece] = state[index, box][within(piece.box, box)]
        return pieces

    def save(self, path: Path, staged: dict[Entry, Array]) -> Moved:
        draft = path.with_name(f"{path.name}.incomplete")
        self.world.from_first(draft.mkdir)
        moved = self.write_file(self.file(draft, self.world.rank), staged) if staged else Moved(0)
        own_done_at = time.perf_counter()
        self.world.wait_for_all()
        if self.world.rank == 0:
            durable.fsync(draft)
            draft.rename(path)
            durable.fsync(path.parent)
        return moved._replace(own_done_at=own_done_at)

    def files(self, path: Path) -> list[Path]:
        return [self.file(path, rank) for rank in self.wanted]

    def restored(self) -> Iterator[tuple[Place, Array]]:
        target, self.target = self.target, {}
        yield from target.items()
