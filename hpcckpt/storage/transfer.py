"""Moves arrays between memory and files in large blocks, on several threads, with O_DIRECT.

O_DIRECT takes whole pages at aligned addresses. What is so moves with no copy; the rest, such as
the end of an array with its checksum, goes through a scratch buffer in the same system call.
"""

import contextlib
import ctypes
import errno
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from fastcrc import crc32

from hpcckpt.storage import durable
from hpcckpt.storage.boxes import Box
from hpcckpt.storage.memory import PAGE, Array, allocate, as_bytes, round_up
from hpcckpt.storage.reads import CHECKSUM_BYTES, Read, StoredBox, plan_reads
from hpcckpt.storage.stages import BeginStage, Stage

__all__ = ["IoOptions", "StoredBox", "Transfer", "in_parallel", "packed"]

_MOST_PARTS_IN_A_CALL = 500  # Each takes two of the 1,024 buffers that Linux allows.
_MOST_HELD_OPEN = 64  # A checkpoint can have more files than a process may hold open.
_O_DIRECT = getattr(os, "O_DIRECT", 0)
_libc = ctypes.CDLL(None)
T = TypeVar("T")
R = TypeVar("R")


class IoOptions(NamedTuple):
    threads: int = 8
    block: int = 16 * 2**20  # Bytes in one system call; a multiple of the page size.
    buffered: bool = False  # Never use O_DIRECT.
    insist_on_direct: bool = False  # Fail where it is refused, and do not fall back.


class _Write(NamedTuple):
    path: Path
    offset: int
    length: int  # In the file: the data's, and the checksum's if it has one.
    data: Array


Part = TypeVar("Part", _Write, Read)


class Transfer:
    """One save or restore. It counts the bytes of arrays that went each way."""

    def __init__(
        self, options: IoOptions | None = None, begin_stage: BeginStage = lambda _: None
    ) -> None:
        self.bytes = 0
        self.direct_bytes = 0
        self.synced_bytes = 0
        self._options = options or IoOptions()
        self._begin_stage = begin_stage
        self._direct = bool(_O_DIRECT) and not self._options.buffered
        self._lock = threading.Lock()
        self._thread = threading.local()
        self._held_open: dict[tuple[Path, int], int] = {}
        if self._options.insist_on_direct and not self._direct:
            raise OSError(errno.ENOTSUP, "O_DIRECT is required, and this transfer is buffered")

    def write(self, files: Mapping[Path, Sequence[Array]], checksums: bool = False) -> None:
        """Creates and fsyncs each file. Its arrays lie as `packed` says, each with its CRC-32C."""
        writes, sizes, trailer = [], {}, CHECKSUM_BYTES if checksums else 0
        for path, arrays in files.items():
            offsets, sizes[path] = packed([array.nbytes + trailer for array in arrays])
            for offset, data in zip(offsets, map(as_bytes, arrays), strict=True):
                step = max(data.size, 1) if checksums else self._options.block
                for start in range(0, data.size, step):
                    part = data[start : start + step]
                    writes.append(_Write(path, offset + start, part.size + trailer, part))
        self._begin_stage(Stage.CREATE)
        self._in_parallel(lambda path: _create(path, sizes[path], self._options.block), files)
        self._begin_stage(Stage.TRANSFER)
        with self._closing_files():
            self._in_parallel(self._write_run, self._runs(writes))
        self._begin_stage(Stage.FSYNC)
        self.synced_bytes += sum(self._in_parallel(lambda path: _finish(path, sizes[path]), files))

    def read(self, wanted: Iterable[tuple[StoredBox, Box, Array]]) -> None:
        """Copies what each stored box shares with the box that an array holds."""
        reads = [read for each in wanted for read in plan_reads(*each, self._options.block)]
        reads.sort(key=lambda read: (str(read.path), read.offset))
        with self._closing_files():
            self._in_parallel(self._read_run, self._runs(reads))

    def _runs(self, parts: Sequence[Part]) -> list[list[Part]]:
        """Groups parts that follow each other in a file, so that small ones share a call."""
        runs: list[list[Part]] = []
        for part in parts:
            if runs and self._extends(runs[-1], part):
                runs[-1].append(part)
            else:
                runs.append([part])
        return runs

    def _extends(self, run: list[Part], part: Part) -> bool:
        first, last = run[0], run[-1]
        return (
            part.offset == round_up(last.offset + last.length)
            and part.path == last.path
            and part.offset - first.offset + part.length
            <= self._options.block + len(run) * PAGE + PAGE
            and len(run) < _MOST_PARTS_IN_A_CALL
        )

    def _write_run(self, run: list[_Write]) -> None:
        def write(descriptor: int, direct: bool) -> int:
            in_place = [_whole_pages(part.data, direct) for part in run]
            rests = self._scratch([p.length - n for p, n in zip(run, in_place, strict=True)])
            buffers = []
            for part, ready, rest in zip(run, in_place, rests, strict=True):
                copied = part.data.size - ready
                rest[:copied], rest[copied:] = part.data[ready:], 0
                if part.length > part.data.size:
                    checksum = crc32.iscsi(part.data.data).to_bytes(CHECKSUM_BYTES, "little")
                    rest[copied : copied + CHECKSUM_BYTES] = np.frombuffer(checksum, np.uint8)
                buffers += [part.data[:ready], rest]
            _move_all(os.pwritev, descriptor, buffers, run[0].offset, sum(b.size for b in buffers))
            return sum(part.data.size for part in run)

        self._with_file(run[0].path, os.O_WRONLY, write)

    def _read_run(self, run: list[Read]) -> None:
        def read(descriptor: int, direct: bool) -> int:
            expected = run[0].source.file_size
            if expected is not None and (size := os.fstat(descriptor).st_size) != expected:
                raise OSError(errno.EIO, f"holds {size} bytes, not {expected}")
            leads = [part.offset % PAGE for part in run]  # Only the first can have one.
            in_place = [
                part.landing[: 0 if lead else _whole_pages(part.landing, direct)]
                for part, lead in zip(run, leads, strict=True)
            ]
            rests = self._scratch(
                [n + part.length - b.size for n, part, b in zip(leads, run, in_place, strict=True)]
            )
            buffers = [buffer for pair in zip(in_place, rests, strict=True) for buffer in pair]
            start, end = run[0].offset - leads[0], run[-1].offset + run[-1].length
            _move_all(os.preadv, descriptor, buffers, start, end - start)
            for part, lead, landed, rest in zip(run, leads, in_place, rests, strict=True):
                part.finish(landed.size, rest[lead:])
            return sum(part.data_length for part in run)

        self._with_file(run[0].path, os.O_RDONLY, read)

    def _scratch(self, lengths: list[int]) -> list[Array]:
        """A buffer of whole pages for each length. They are this thread's until its next call."""
        offsets, total = packed(lengths)
        if getattr(self._thread, "size", -1) < total:
            self._thread.size = round_up(total)
            self._thread.buffer = allocate(self._thread.size)
        buffer: Array = self._thread.buffer
        return [buffer[at : at + round_up(n)] for at, n in zip(offsets, lengths, strict=True)]

    def _with_file(self, path: Path, flags: int, move: Callable[[int, bool], int]) -> None:
        direct = self._direct
        try:
            with self._opened(path, flags | (_O_DIRECT if direct else 0)) as descriptor:
                moved = move(descriptor, direct)
        except OSError as error:
            if not direct or error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise OSError(error.errno, error.strerror, str(path)) from None
            if self._options.insist_on_direct:
                raise OSError(error.errno, "the file system refuses O_DIRECT", str(path)) from None
            self._direct = False
            self._with_file(path, flags, move)
        else:
            with self._lock:
                self.bytes += moved
                self.direct_bytes += moved if direct else 0

    @contextlib.contextmanager
    def _opened(self, path: Path, flags: int) -> Iterator[int]:
        """The first files stay open, since each open is a request to a metadata server."""
        with self._lock:
            if (path, flags) not in self._held_open and len(self._held_open) < _MOST_HELD_OPEN:
                self._held_open[path, flags] = os.open(path, flags)
            held = self._held_open.get((path, flags))
        descriptor = os.open(path, flags) if held is None else held
        try:
            yield descriptor
        finally:
            if held is None:
                os.close(descriptor)

    @contextlib.contextmanager
    def _closing_files(self) -> Iterator[None]:
        try:
            yield
        finally:
            while self._held_open:
                os.close(self._held_open.popitem()[1])

    def _in_parallel(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return in_parallel(work, items, self._options.threads)


def packed(lengths: Sequence[int]) -> tuple[list[int], int]:
    """The offsets of arrays that follow each other, each starting on a page; and the last's end."""
    offsets, end = [], 0
    for length in lengths:
        offsets.append(round_up(end))
        end = offsets[-1] + length
    return offsets, end


def in_parallel(work: Callable[[T], R], items: Iterable[T], threads: int = 8) -> list[R]:
    """Raises the first error, and starts nothing after it."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="hpcckpt-io")
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _whole_pages(data: Array, must_be_aligned: bool) -> int:
    """How many of its first bytes can move with no copy."""
    if must_be_aligned and data.ctypes.data % PAGE:
        return 0
    return data.size - data.size % PAGE


def _move_all(
    call: Callable[[int, list[memoryview], int], int],
    descriptor: int,
    buffers: list[Array],
    offset: int,
    needed: int,
) -> None:
    """Repeats preadv or pwritev until `needed` bytes have moved."""
    views, done = [buffer.data for buffer in buffers if buffer.size], 0
    while done < needed:
        count = call(descriptor, views, offset + done)
        if count == 0:
            raise OSError(errno.EIO, f"ends at byte {offset + done}, before its data does")
        done += count
        while views and count >= len(views[0]):
            count -= len(views.pop(0))
        if views:
            views[0] = views[0][count:]


def _create(path: Path, size: int, block: int) -> None:
    with path.open("xb", buffering=0) as file:
        # Writes that extend a file take turns; into allocated space they run side by side.
        # Not posix_fallocate, which writes every block where the file system has no support.
        if size > block and sys.platform == "linux":
            _libc.fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(round_up(size)))


def _finish(path: Path, size: int) -> int:
    if size % PAGE:
        os.truncate(path, size)
    return durable.fsync(path)
