"""Writes and reads files of bare arrays, each of which begins on a page.

O_DIRECT takes only whole pages at aligned addresses. Those move with no copy. The rest, such as the
two ends of an array, goes through a bounce buffer in the same system call.
"""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.storage import durable
from hpcckpt.storage.boxes import Box
from hpcckpt.storage.memory import PAGE, Array, as_bytes, packed, round_up
from hpcckpt.storage.segments import Segment, StoredBox, plan_reads
from hpcckpt.storage.stages import Stage
from hpcckpt.storage.transfer import Transfer, naming_file

_MOST_SEGMENTS_IN_A_CALL = 340  # Each takes three of the 1,024 buffers that Linux allows.


class _Buffers(NamedTuple):
    """A segment's bytes from `start` to `stop` move in place, and the others through `bounce`.

    That holds the `lead` bytes of the first page that come before the segment, the segment's two
    ends, and the rest of its last page.
    """

    lead: int
    start: int
    stop: int
    in_place: Array
    bounce: Array

    def in_file_order(self) -> list[memoryview]:
        head = self.lead + self.start if self.in_place.size else 0
        buffers = self.bounce[:head], self.in_place, self.bounce[head:]
        return [buffer.data for buffer in buffers if buffer.size]


class ArrayTransfer(Transfer):
    def write(self, path: Path, arrays: Sequence[Array]) -> None:
        """Creates the file, with the arrays at the offsets that `packed` gives, and fsyncs it."""
        segments, size = self._writes(path, 0, arrays)
        self._extend(path, 0, size)
        self._run_in_calls(self._write, segments)
        self.sync({path: size})

    def write_part(self, path: Path, start: int, arrays: Sequence[Array]) -> None:
        """Writes whole pages into a file that has its final size already, and fsyncs it."""
        segments, size = self._writes(path, start, arrays)
        with path.open("r+b", buffering=0) as file:
            self._reserve(file.fileno(), start, round_up(size))
        self._begin_stage(Stage.TRANSFER)
        self._run_in_calls(self._write, segments)
        self._begin_stage(Stage.FSYNC)
        with naming_file(path):
            self.synced_bytes += min(size, durable.fsync(path))

    def read(self, wanted: Iterable[tuple[StoredBox, Box, Array]]) -> None:
        """Copies what each stored box shares with the box that an array holds."""
        segments = [part for each in wanted for part in plan_reads(*each, self.options.block)]
        segments.sort(key=lambda part: (str(part.path), part.offset))
        self._run_in_calls(self._read, segments)

    def _writes(self, path: Path, start: int, arrays: Sequence[Array]) -> tuple[list[Segment], int]:
        """The blocks of arrays that are packed from `start` on, and the bytes that they span."""
        offsets, size = packed([array.nbytes for array in arrays])
        segments = []
        for offset, data in zip(offsets, map(as_bytes, arrays), strict=True):
            for at in range(0, data.size, self.options.block):
                block = data[at : at + self.options.block]
                segments.append(Segment(path, None, start + offset + at, block.size, block))
        return segments, size

    def _run_in_calls(self, call: Callable[[list[Segment]], None], parts: list[Segment]) -> None:
        """Segments that follow each other in a file share a system call, up to a block."""
        calls: list[list[Segment]] = []
        for part in parts:
            if calls and self._continues(calls[-1], part):
                calls[-1].append(part)
            else:
                calls.append([part])
        self.run(functools.partial(call, each) for each in calls)

    def _continues(self, call: list[Segment], part: Segment) -> bool:
        first, last = call[0], call[-1]
        padding = 2 * PAGE * (len(call) + 1)
        return (
            part.offset - part.offset % PAGE == round_up(last.offset + last.length)
            and part.path == last.path
            and part.offset + part.length - first.offset <= self.options.block + padding
            and len(call) < _MOST_SEGMENTS_IN_A_CALL
        )

    def _write(self, parts: list[Segment]) -> None:
        views = []
        for part, buffers in zip(parts, self._buffers(parts), strict=True):
            tail = part.memory[buffers.stop :]  # It has no head, since it begins on a page.
            buffers.bounce[: tail.size], buffers.bounce[tail.size :] = tail, 0
            views += buffers.in_file_order()
        self._move(os.pwritev, parts[0].path, views, parts[0].offset, sum(map(len, views)))
        self._count(sum(part.length for part in parts))

    def _read(self, parts: list[Segment]) -> None:
        first, of_parts = parts[0], self._buffers(parts)
        views = [view for buffers in of_parts for view in buffers.in_file_order()]
        start, end = first.offset - of_parts[0].lead, parts[-1].offset + parts[-1].length
        self._move(os.preadv, first.path, views, start, end - start, first.file_size)
        for part, (lead, start, stop, _, bounce) in zip(parts, of_parts, strict=True):
            part.fill(bounce[lead:], start, stop)
        self._count(sum(part.length for part in parts))

    def _buffers(self, parts: list[Segment]) -> list[_Buffers]:
        is_direct = self._direct  # Another thread may turn it off meanwhile.
        spans = [_in_place(part, is_direct) for part in parts]
        lengths = [
            round_up(part.offset % PAGE + part.length - (stop - start))
            for part, (start, stop) in zip(parts, spans, strict=True)
        ]
        bounce, at, found = self.bounce_buffer.take(sum(lengths)), 0, []
        for part, (start, stop), length in zip(parts, spans, lengths, strict=True):
            in_place = part.contiguous[start:stop]
            found.append(_Buffers(part.offset % PAGE, start, stop, in_place, bounce[at:][:length]))
            at += length
        return found


def _in_place(part: Segment, must_be_aligned: bool) -> tuple[int, int]:
    """The start and stop of the bytes that are whole pages of the file, and need no copy."""
    start, data = -part.offset % PAGE, part.contiguous
    pages = (data.size - start) // PAGE
    if pages <= 0 or (must_be_aligned and (data.ctypes.data + start) % PAGE):
        return 0, 0
    return start, start + pages * PAGE
