"""The saves and restores of `raw`."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

from hpcckpt.engines.engine import Moved, Restored
from hpcckpt.engines.file_per_rank import Entry, FilePerRank
from hpcckpt.engines.raw.spec import RawSpec
from hpcckpt.storage.boxes import extent
from hpcckpt.storage.memory import PAGE, Array, as_bytes, packed
from hpcckpt.storage.reads import StoredBox
from hpcckpt.storage.transfer import IoOptions, Transfer
from hpcckpt.workload.state import State, allocate
from hpcckpt.workload.tensors import ITEM_SIZES


class _FileIndex(NamedTuple):
    size: int
    offsets: dict[Entry, int]


class Raw(FilePerRank[RawSpec]):
    suffix = ".bin"

    def write_file(self, path: Path, contents: dict[Entry, Array]) -> Moved:
        transfer = Transfer(self._io, self.begin_stage)
        transfer.write({path: list(contents.values())})
        return Moved(transfer.bytes, transfer.direct_bytes, transfer.synced_bytes)

    def prepare_restore(self) -> State:
        _ = self._indexes  # Worked out before the clock starts.
        target = allocate(self.reading, self.ranks.rank)
        for shard in target.values():
            touch_pages(shard)
        return target

    def restore(self, path: Path, target: State) -> Restored:
        reads = []
        for rank, index in self._indexes.items():
            file = self.file(path, rank)
            for entry, place in self.entries_to_read[rank]:
                stored = StoredBox(file, index.size, index.offsets[entry], entry.piece.box)
                reads.append((stored, place.box, target[place]))
        transfer = Transfer(self._io)
        transfer.read(reads)
        return Restored(Moved(transfer.bytes, transfer.direct_bytes), target.items())

    def bytes_so_far(self) -> int:
        return Transfer.bytes_of_all

    @property
    def _io(self) -> IoOptions:
        spec = self.spec
        return IoOptions(spec.io_threads, spec.io_block, spec.buffered, self.insist_on_direct)

    @functools.cached_property
    def _indexes(self) -> dict[int, _FileIndex]:
        """The files hold no index, since the layout says where everything is."""
        indexes = {}
        for rank in self.entries_to_read:
            entries = self.entries(rank)
            offsets, size = packed([self._entry_bytes(entry) for entry in entries])
            indexes[rank] = _FileIndex(size, dict(zip(entries, offsets, strict=True)))
        return indexes

    def _entry_bytes(self, entry: Entry) -> int:
        item_size = ITEM_SIZES[self.written.leaves[entry.leaf].dtype]
        return math.prod(extent(entry.piece.box)) * item_size


def touch_pages(shard: Array) -> None:
    """Page faults are the client's cost, not the storage's, so they come before the clock."""
    as_bytes(shard)[::PAGE] = 0


ENGINE = Raw
