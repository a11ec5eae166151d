"""Reads stored chunks into memory, and verifies those that have checksums."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.storage import checksums
from hpcckpt.storage.boxes import Box
from hpcckpt.storage.checksums import CHECKSUM_BYTES
from hpcckpt.storage.memory import PAGE, Array, round_up
from hpcckpt.storage.segments import Segment, StoredBox, plan_reads
from hpcckpt.storage.transfer import Transfer

Task = Callable[[], None]
_WIDEST_GAP = 4 * PAGE  # It spans the checksums and the padding between two chunks.
_BLOCKS_IN_A_READ = 8  # At least, since each read also takes what is left of its first and last.


class Chunk(NamedTuple):
    path: Path
    offset: int
    nbytes: int
    key: str
    box: Box
    checked_block: int  # How many of its bytes can be verified at a time; 0 if it has no checksum.

    @property
    def end(self) -> int:
        return self.offset + self.nbytes + (CHECKSUM_BYTES if self.checked_block else 0)


class CoalescedRead(NamedTuple):
    """Neighbouring chunks of a file. They are read as they lie, so each call fills one buffer.

    That matters on a file system that sends separate requests for each buffer of a call.
    """

    chunks: list[Chunk]
    offset: int

    @property
    def nbytes(self) -> int:
        return round_up(self.chunks[-1].end) - self.offset

    def tasks(self, memory: Array, transfer: Transfer) -> Iterator[Task]:
        """They must start in order: the read in which a chunk ends waits for its earlier ones."""
        block, end, view = transfer.options.block, self.chunks[-1].end, memory.data
        first_block = self.offset // block
        done = [threading.Event() for _ in range(first_block, round_up(end, block) // block)]
        ending: list[list[Chunk]] = [[] for _ in done]
        for chunk in self.chunks:
            ending[(chunk.end - 1) // block - first_block].append(chunk)

        def read(number: int) -> None:
            start = max((first_block + number) * block, self.offset)
            stop = min((first_block + number + 1) * block, end)
            chunks = ending[number]
            with transfer.reading(self.chunks[0].path, sum(c.nbytes for c in chunks)) as fill:
                try:
                    pages = view[start - self.offset : round_up(stop) - self.offset]
                    fill(pages, start, stop - start)
                finally:
                    done[number].set()
                for chunk in chunks:
                    if chunk.checked_block:
                        for earlier in done[chunk.offset // block - first_block : number]:
                            earlier.wait()
                        at = chunk.offset - self.offset
                        after = at + chunk.nbytes
                        stored = view[after : after + CHECKSUM_BYTES]
                        checksums.verify(chunk.key, view[at:after], stored)

        return (functools.partial(read, number) for number in range(len(done)))


def coalesce(chunks: Iterable[Chunk], most_bytes: int) -> list[CoalescedRead]:
    found: list[CoalescedRead] = []
    last: Chunk | None = None
    for chunk in sorted(chunks, key=lambda chunk: (str(chunk.path), chunk.offset)):
        if (
            last
            and chunk.path is last.path
            and 0 <= chunk.offset - last.end <= _WIDEST_GAP
            and chunk.end - found[-1].offset <= most_bytes
        ):
            found[-1].chunks.append(chunk)
        else:
            found.append(CoalescedRead([chunk], chunk.offset - chunk.offset % PAGE))
        last = chunk
    return found


def copying_tasks(chunk: Chunk, box: Box, array: Array, transfer: Transfer) -> Sequence[Task]:
    """Tasks that copy what the chunk shares with `box`, which `array` holds."""
    most = max(transfer.options.block, _BLOCKS_IN_A_READ * chunk.checked_block)
    reads = plan_reads(StoredBox(chunk.path, None, chunk.offset, chunk.box), box, array, most)
    return [functools.partial(_copy, chunk, read, transfer) for read in reads]


def _copy(chunk: Chunk, read: Segment, transfer: Transfer) -> None:
    """Reads the checksummed blocks that the segment touches, verifies them, and copies it out."""
    block, wanted = chunk.checked_block or 1, read.offset - chunk.offset
    first, stop = wanted // block, round_up(wanted + read.length, block) // block
    start, end = first * block, min(stop * block, chunk.nbytes)
    trailer = checksums.length(chunk.nbytes, block) if chunk.checked_block else 0
    with transfer.reading(chunk.path, end - start) as fill:

        def bytes_at(at: int, nbytes: int) -> Array:
            lead = (chunk.offset + at) % PAGE
            bounce = transfer.bounce_buffer.take(round_up(lead + nbytes))
            fill(bounce.data, chunk.offset + at - lead, lead + nbytes)
            return bounce[lead : lead + nbytes]

        reaches_trailer = end == chunk.nbytes
        sums = bytes_at(chunk.nbytes, trailer).tobytes() if trailer and not reaches_trailer else b""
        data = bytes_at(start, end - start + trailer * reaches_trailer)
        if trailer:
            sums = sums or data[end - start :].tobytes()
            checksums.verify_blocks(chunk.key, data[: end - start].data, sums, first, stop)
        read.fill(data[wanted - start :])
