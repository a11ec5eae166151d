"""The ceiling: the bare bytes, by large parallel POSIX I/O."""

import functools
import math
from pathlib import Path

from hpcckpt.ranks.engines import Moved
from hpcckpt.ranks.engines.file_per_rank import Entry, FilePerRank
from hpcckpt.storage.boxes import extent
from hpcckpt.storage.memory import PAGE, Array, as_bytes
from hpcckpt.storage.transfer import Stored, Transfer, packed
from hpcckpt.workload import state
from hpcckpt.workload.models import ITEM_SIZES


class Raw(FilePerRank):
    suffix = ".bin"

    def write_file(self, path: Path, pieces: dict[Entry, Array]) -> Moved:
        transfer = Transfer(self.settings.o_direct)
        transfer.write({path: list(pieces.values())})
        return Moved(transfer.bytes, transfer.direct_bytes)

    def prepare_restore(self) -> None:
        self.target = state.allocate(self.reading, self.world.rank)
        for shard in self.target.values():
            as_bytes(shard)[::PAGE] = 0  # Page faults are the client's cost, not the storage's.
        _ = self._contents

    def restore(self, path: Path) -> Moved:
        transfer = Transfer(self.settings.o_direct)
        reads = []
        for rank, (size, offsets) in self._contents.items():
            file = self.file(path, rank)
            for entry, place in self.wanted[rank]:
                stored = Stored(file, size, offsets[entry], entry[1].box)
                reads.append((stored, place[1], self.target[place]))
        transfer.read(reads)
        return Moved(transfer.bytes, transfer.direct_bytes)

    @functools.cached_property
    def _contents(self) -> dict[int, tuple[int, dict[Entry, int]]]:
        """The size of each source rank's file, and where each entry starts in it."""
        contents = {}
        for rank in self.wanted:
            entries = self.entries(rank)
            item_sizes = (ITEM_SIZES[self.written.leaves[index].dtype] for index, _ in entries)
            counts = (math.prod(extent(piece.box)) for _, piece in entries)
            offsets, size = packed([a * b for a, b in zip(counts, item_sizes, strict=True)])
            contents[rank] = size, dict(zip(entries, offsets, strict=True))
        return contents


ENGINE = Raw
