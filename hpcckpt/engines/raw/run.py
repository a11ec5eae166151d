"""The saves and restores of `raw`."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hpcckpt.engines.engine import Moved, Restored
from hpcckpt.engines.file_per_rank import Entry, FilePerRank
from hpcckpt.engines.raw.shared_file import SharedFile, most_part_bytes
from hpcckpt.engines.raw.spec import RawSpec
from hpcckpt.storage.array_files import ArrayTransfer
from hpcckpt.storage.boxes import volume
from hpcckpt.storage.byte_ranges import FileRanges, merged
from hpcckpt.storage.memory import PAGE, Array, as_bytes, packed
from hpcckpt.storage.segments import StoredBox
from hpcckpt.storage.transfer import IoOptions
from hpcckpt.workload.state import Place, State
from hpcckpt.workload.tensors import ITEM_SIZES


class _FileIndex(NamedTuple):
    size: int
    offsets: dict[Entry, int]


class Raw(FilePerRank[RawSpec]):
    suffix = ".bin"

    def write_file(self, path: Path, contents: dict[Entry, Array]) -> Moved:
        transfer = self._new_transfer()
        transfer.write(path, list(contents.values()))
        return Moved.of(transfer)

    def prepare_save(self, state: State) -> State:
        self._most_part_bytes = most_part_bytes(self.written, self.spec.replicas_share_writing)
        return super().prepare_save(state)

    def write_draft(self, draft: Path, contents: dict[Entry, Array]) -> Moved:
        if not self.spec.shared_file:
            return super().write_draft(draft, contents)
        parts = self.spec.writing_ranks(self.written)
        file = self.ranks.run_on_root(
            lambda: SharedFile.create(draft, parts, self._most_part_bytes)
        )
        transfer = self._new_transfer()
        if contents:
            transfer.write_part(file.path, file.start_of(self.ranks.rank), list(contents.values()))
        return Moved.of(transfer)

    def prepare_restore(self) -> State:
        _ = self._indexes  # Worked out before the clock starts.
        target = super().prepare_restore()
        for shard in target.values():
            touch_pages(shard)
        return target

    def restore(self, path: Path, target: State) -> Restored:
        transfer = self._new_transfer()
        transfer.read((stored, at.box, target[at]) for stored, _, at in self._sources(path))
        return Restored(Moved.of(transfer), target.items())

    def ranges_to_read(self, path: Path, scalars: bool = True) -> FileRanges:
        if not self.spec.shared_file:
            return super().ranges_to_read(path, scalars)
        found: dict[Path, list[range]] = {}
        for stored, entry, _ in self._sources(path):
            end = stored.offset + self._entry_bytes(entry)
            found.setdefault(stored.path, []).append(range(stored.offset, end))
        return {file: merged(ranges) for file, ranges in found.items()}

    def ranges_written(self, path: Path) -> FileRanges:
        if not self.spec.shared_file:
            return super().ranges_written(path)
        file = SharedFile.find(path)
        start = file.start_of(self.ranks.rank)
        return {file.path: [range(start, start + self._index_of(self.ranks.rank).size)]}

    def _sources(self, path: Path) -> Iterator[tuple[StoredBox, Entry, Place]]:
        """Where the entries lie that this rank reads, each with the shard that it fills."""
        shared = SharedFile.find(path) if self.spec.shared_file else None
        for rank, index in self._indexes.items():
            # To ask a shared file's size at each read would take a request to each of its targets.
            file, size = (shared.path, None) if shared else (self.file(path, rank), index.size)
            start = shared.start_of(rank) if shared else 0
            for entry, place in self.entries_to_read[rank]:
                offset = start + index.offsets[entry]
                yield StoredBox(file, size, offset, entry.piece.box), entry, place

    def _new_transfer(self) -> ArrayTransfer:
        spec = self.spec
        options = IoOptions(spec.io_threads, spec.io_block, spec.buffered, self.insist_on_direct)
        return ArrayTransfer(options, self.begin_stage)

    @functools.cached_property
    def _indexes(self) -> dict[int, _FileIndex]:
        return {rank: self._index_of(rank) for rank in self.entries_to_read}

    def _index_of(self, rank: int) -> _FileIndex:
        """The files hold no index, since the layout says where everything is."""
        entries = self.entries(rank)
        offsets, size = packed([self._entry_bytes(entry) for entry in entries])
        return _FileIndex(size, dict(zip(entries, offsets, strict=True)))

    def _entry_bytes(self, entry: Entry) -> int:
        item_size = ITEM_SIZES[self.written.leaves[entry.leaf].dtype]
        return volume(entry.piece.box) * item_size


def touch_pages(shard: Array) -> None:
    """Page faults are the client's cost, not the storage's, so they come before the clock."""
    as_bytes(shard)[::PAGE] = 0


ENGINE = Raw
