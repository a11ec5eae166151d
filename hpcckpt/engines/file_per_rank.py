"""For engines that write a folder with a file for each rank, and commit it by a rename."""

import abc
import functools
from pathlib import Path
from typing import ClassVar, NamedTuple

from hpcckpt.engines.engine import Engine, Moved, PendingSave, Spec
from hpcckpt.storage import durable
from hpcckpt.storage.boxes import overlap, within
from hpcckpt.storage.byte_ranges import FileRanges, whole_files
from hpcckpt.storage.memory import Array
from hpcckpt.storage.stages import Stage
from hpcckpt.workload.layout import Piece
from hpcckpt.workload.state import Place, State, allocate, places


class Entry(NamedTuple):
    """A piece of a leaf in some rank's file."""

    leaf: int
    piece: Piece


class FilePerRank(Engine[Spec, State]):
    suffix: ClassVar[str]

    @abc.abstractmethod
    def write_file(self, path: Path, contents: dict[Entry, Array]) -> Moved:
        """Writes this rank's file, and fsyncs it."""

    def write_draft(self, draft: Path, contents: dict[Entry, Array]) -> Moved:
        """Makes the folder, and fills it. Every rank calls it, even one with no contents."""
        self.ranks.run_on_root(draft.mkdir)
        if not contents:
            return Moved(0)
        return self.write_file(self.file(draft, self.ranks.rank), contents)

    def entries(self, rank: int) -> list[Entry]:
        """What a rank's file holds, in order."""
        return [
            Entry(index, piece)
            for index, leaf in enumerate(self.written.leaves)
            for device in self.written.devices(rank)
            if (piece := self.written.piece(leaf, device, self.spec.replicas_share_writing))
        ]

    @functools.cached_property
    def entries_to_read(self) -> dict[int, list[tuple[Entry, Place]]]:
        """For each writing rank: its entries, with the shard of this rank that each overlaps."""
        shared = self.spec.replicas_share_writing
        found: dict[int, list[tuple[Entry, Place]]] = {}
        for place in places(self.reading, self.ranks.rank):
            leaf = self.written.leaves[place.leaf]
            for device in self.written.writers(leaf, place.box, shared):
                piece = self.written.piece(leaf, device, shared)
                if piece and overlap(piece.box, place.box) is not None:
                    rank = device // self.written.devices_per_rank
                    found.setdefault(rank, []).append((Entry(place.leaf, piece), place))
        return found

    def file(self, path: Path, rank: int) -> Path:
        return path / f"rank-{rank}{self.suffix}"

    def prepare_save(self, state: State) -> State:
        _ = self._own_entries  # Worked out before the clock starts.
        return state

    def begin_save(self, path: Path, held: State) -> PendingSave:
        contents = {
            entry: held[place][within(entry.piece.box, place.box)]
            for entry, place in self._own_entries.items()
        }
        self.begin_stage(Stage.CREATE)
        draft = path.with_name(f"{path.name}.incomplete")
        moved = self.write_draft(draft, contents)
        self.begin_stage(Stage.WAIT)
        self.ranks.barrier()
        self.begin_stage(Stage.COMMIT)
        if self.ranks.rank == 0:
            durable.fsync(draft)
            draft.rename(path)
            durable.fsync(path.parent)
        return PendingSave.finished(moved)

    def prepare_restore(self) -> State:
        return allocate(self.reading, self.ranks.rank)  # Its pages are first touched in the clock.

    def ranges_to_read(self, path: Path, scalars: bool = True) -> FileRanges:
        return whole_files(
            self.file(path, rank)
            for rank, entries in self.entries_to_read.items()
            if scalars or any(place.box for _, place in entries)
        )

    def ranges_written(self, path: Path) -> FileRanges:
        return whole_files([self.file(path, self.ranks.rank)] if self._own_entries else [])

    @functools.cached_property
    def _own_entries(self) -> dict[Entry, Place]:
        """This rank's entries, each with the shard that it is cut from."""
        leaves = self.written.leaves
        return {
            entry: Place(entry.leaf, self.written.box(leaves[entry.leaf], entry.piece.device))
            for entry in self.entries(self.ranks.rank)
        }
