"""Moves arrays between memory and files in large blocks, on several threads, with O_DIRECT.

O_DIRECT takes whole pages at aligned addresses. What is so moves with no copy; the rest, such as
the two ends of an array, goes through a scratch buffer in the same system call.
"""

import contextlib
import ctypes
import errno
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from hpcckpt.storage import durable
from hpcckpt.storage.boxes import Box
from hpcckpt.storage.memory import PAGE, Array, allocate, as_bytes, packed, round_up
from hpcckpt.storage.packing import Call, Packing
from hpcckpt.storage.reads import Read, StoredBox, plan_reads
from hpcckpt.storage.routes import Route, in_place
from hpcckpt.storage.stages import BeginStage, Stage

_MOST_PARTS_IN_A_CALL = 340  # Each takes three of the 1,024 buffers that Linux allows.
_MOST_HELD_OPEN = 64  # A checkpoint can have more files than a process may hold open.
_O_DIRECT = getattr(os, "O_DIRECT", 0)
_libc = ctypes.CDLL(None)
T = TypeVar("T")
R = TypeVar("R")
_SystemCall = Callable[[int, list[memoryview], int], int]


class IoOptions(NamedTuple):
    threads: int = 8
    block: int = 16 * 2**20  # Bytes in one system call; a multiple of the page size.
    buffered: bool = False  # Never use O_DIRECT.
    insist_on_direct: bool = False  # Fail where it is refused, and do not fall back.


class _Write(NamedTuple):
    path: Path
    offset: int
    length: int
    data: Array


Part = TypeVar("Part", _Write, Read)


class Transfer:
    """One save or restore. It counts the bytes of arrays that went each way."""

    bytes_of_all = 0  # In this process.
    _lock_of_all = threading.Lock()

    def __init__(
        self, options: IoOptions | None = None, begin_stage: BeginStage = lambda _: None
    ) -> None:
        self.bytes = 0
        self.direct_bytes = 0
        self.synced_bytes = 0
        self.options = options or IoOptions()
        self._begin_stage = begin_stage
        self._direct = bool(_O_DIRECT) and not self.options.buffered
        self._copies_before_writing = False
        self._lock = threading.Lock()
        self._thread = threading.local()
        self._held_open: dict[tuple[Path, int], int] = {}
        self._calls_under_way = 0
        if self.options.insist_on_direct and not self._direct:
            raise OSError(errno.ENOTSUP, "O_DIRECT is required, and this transfer is buffered")

    def write(self, files: Mapping[Path, Sequence[Array]]) -> None:
        """Creates and fsyncs each file. Its arrays lie as `packed` says."""
        writes, sizes = [], {}
        for path, arrays in files.items():
            own, sizes[path] = self._writes(path, 0, arrays)
            writes += own
        self._begin_stage(Stage.CREATE)
        self._in_parallel(lambda path: self._extend(path, 0, sizes[path]), files)
        self._begin_stage(Stage.TRANSFER)
        self.run(functools.partial(self._write_run, run) for run in self._runs(writes))
        self.sync(sizes)

    def write_part(self, path: Path, start: int, arrays: Sequence[Array]) -> None:
        """Writes whole pages into a file that has its final size already, and fsyncs it."""
        writes, size = self._writes(path, start, arrays)
        with path.open("r+b", buffering=0) as file:
            self._reserve(file.fileno(), start, round_up(size))
        self._begin_stage(Stage.TRANSFER)
        self.run(functools.partial(self._write_run, run) for run in self._runs(writes))
        self._begin_stage(Stage.FSYNC)
        with _naming(path):
            self.synced_bytes += min(size, durable.fsync(path))

    def append(
        self, path: Path, size: int, chunks: Sequence[Array], checksums: bool
    ) -> tuple[list[int], int]:
        """Adds to a file of this size, which is new if that is 0. Returns offsets and the size."""
        packing = Packing(chunks, size, self.options.block, checksums)

        def write(call: Call) -> None:
            call.add_checksums()
            self._move(os.pwritev, path, call.buffers, call.offset, sum(map(len, call.buffers)))
            self._count(call.data_bytes)

        self._begin_stage(Stage.CREATE)
        self._extend(path, size, packing.size)
        self._begin_stage(Stage.TRANSFER)
        self.run(functools.partial(write, call) for call in packing.calls)
        return packing.offsets, packing.size

    def sync(self, sizes: Mapping[Path, int], others: Sequence[Path] = ()) -> None:
        """Cuts each file to its size, since writes end on a page, and fsyncs it and the others."""
        self._begin_stage(Stage.FSYNC)
        synced = self._in_parallel(
            lambda path: _finish(path, sizes.get(path, 0)), [*sizes, *others]
        )
        self.synced_bytes += sum(synced[: len(sizes)])

    def read(self, wanted: Iterable[tuple[StoredBox, Box, Array]]) -> None:
        """Copies what each stored box shares with the box that an array holds."""
        reads = [read for each in wanted for read in plan_reads(*each, self.options.block)]
        reads.sort(key=lambda read: (str(read.path), read.offset))
        self.run(functools.partial(self._read_run, run) for run in self._runs(reads))

    def run(self, tasks: Iterable[Callable[[], None]]) -> None:
        """Starts them in order. Several threads may call it at once."""
        with self._closing_files():
            self._in_parallel(lambda task: task(), tasks)

    @contextlib.contextmanager
    def reading(self, path: Path, nbytes: int) -> Iterator[Callable[[memoryview, int, int], None]]:
        """For a task that reads `nbytes` of arrays: fill(whole pages, offset, bytes needed)."""
        with _naming(path):
            yield lambda pages, offset, needed: self._move(os.preadv, path, [pages], offset, needed)
        self._count(nbytes)

    def scratch(self, nbytes: int) -> Array:
        """Page-aligned memory that is this thread's until its next call."""
        if getattr(self._thread, "size", -1) < nbytes:
            self._thread.size, self._thread.buffer = nbytes, allocate(nbytes)
        buffer: Array = self._thread.buffer
        return buffer[:nbytes]

    def _writes(self, path: Path, start: int, arrays: Sequence[Array]) -> tuple[list[_Write], int]:
        """Of arrays that are packed from `start` on; and the bytes that they span."""
        offsets, size = packed([array.nbytes for array in arrays])
        writes = []
        for offset, array in zip(offsets, arrays, strict=True):
            writes += self._cut(_Write(path, start + offset, array.nbytes, as_bytes(array)))
        return writes, size

    def _cut(self, whole: _Write) -> list[_Write]:
        """Into blocks that share no page."""
        path, offset, length, data = whole
        block = self.options.block
        if length <= block:
            return [whole] if length else []
        starts = [0, *range(block - offset % PAGE, length, block)]
        return [
            _Write(path, offset + start, stop - start, data[start:stop])
            for start, stop in itertools.pairwise([*starts, length])
        ]

    def _extend(self, path: Path, size: int, new_size: int) -> None:
        with path.open("r+b" if size else "xb", buffering=0) as file:
            # Never past the final size: under a progressive layout, truncating may not undo it.
            self._reserve(file.fileno(), size, new_size - new_size % PAGE - size)

    def _reserve(self, descriptor: int, start: int, nbytes: int) -> None:
        """Writes that allocate take turns; into allocated space they run side by side."""
        # Not posix_fallocate, which writes every block where the file system has no support.
        if nbytes > self.options.block and sys.platform == "linux":
            _libc.fallocate(descriptor, 0, ctypes.c_int64(start), ctypes.c_int64(nbytes))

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
            part.offset - part.offset % PAGE == round_up(last.offset + last.length)
            and part.path == last.path
            and part.offset - first.offset + part.length
            <= self.options.block + 2 * PAGE * (len(run) + 1)
            and len(run) < _MOST_PARTS_IN_A_CALL
        )

    def _write_run(self, run: list[_Write]) -> None:
        routes = self._routes(run, [part.data for part in run])
        for part, route in zip(run, routes, strict=True):
            route.fill(part.data)
        start, end = run[0].offset - routes[0].lead, round_up(run[-1].offset + run[-1].length)
        self._move(os.pwritev, run[0].path, _buffers(routes), start, end - start)
        self._count(sum(part.length for part in run))

    def _read_run(self, run: list[Read]) -> None:
        routes, source = self._routes(run, [part.landing for part in run]), run[0].source
        start, end = run[0].offset - routes[0].lead, run[-1].offset + run[-1].length
        self._move(os.preadv, source.path, _buffers(routes), start, end - start, source.file_size)
        for part, route in zip(run, routes, strict=True):
            part.finish(route.start, route.stop, route.scratch[route.lead :])
        self._count(sum(part.length for part in run))

    def _routes(self, run: list[Part], memory: list[Array]) -> list[Route]:
        direct = self._direct
        spans = [in_place(part.offset, own, direct) for part, own in zip(run, memory, strict=True)]
        lengths = [
            round_up(part.offset % PAGE + part.length - (stop - start))
            for part, (start, stop) in zip(run, spans, strict=True)
        ]
        offsets, total = packed(lengths)
        scratch = self.scratch(total)
        return [
            Route(part.offset % PAGE, start, stop, own[start:stop], scratch[at : at + length])
            for part, own, (start, stop), at, length in zip(
                run, memory, spans, offsets, lengths, strict=True
            )
        ]

    def _move(
        self,
        call: _SystemCall,
        path: Path,
        buffers: list[memoryview],
        offset: int,
        needed: int,
        file_size: int | None = None,
    ) -> None:
        direct = self._thread.was_direct = self._direct
        may_copy = direct and call is os.pwritev
        if is_copy := may_copy and self._copies_before_writing:
            buffers = [self._joined(buffers)]
        flags = (os.O_RDONLY if call is os.preadv else os.O_WRONLY) | (_O_DIRECT if direct else 0)
        try:
            with _naming(path), self._opened(path, flags) as descriptor:
                if file_size is not None and (size := os.fstat(descriptor).st_size) != file_size:
                    raise OSError(errno.EIO, f"holds {size} bytes, not {file_size}")
                _move_all(call, descriptor, buffers.copy(), offset, needed)
        except OSError as error:
            if error.errno == errno.EFAULT and may_copy and not is_copy:
                # O_DIRECT refuses some memory that drivers map, as a GPU's pinned pool may be.
                self._copies_before_writing = True
            elif not direct or error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
            elif self.options.insist_on_direct:
                raise OSError(error.errno, "the file system refuses O_DIRECT", str(path)) from None
            else:
                self._direct = False
            self._move(call, path, buffers, offset, needed, file_size)

    def _joined(self, buffers: list[memoryview]) -> memoryview:
        """A page-aligned copy. It is not in `scratch`, where some of the buffers may lie."""
        nbytes = sum(map(len, buffers))
        if len(getattr(self._thread, "joined", ())) < nbytes:
            self._thread.joined = allocate(nbytes)
        joined: Array = np.concatenate(buffers, out=self._thread.joined[:nbytes])
        return joined.data

    def _count(self, nbytes: int) -> None:
        """Of arrays, in this thread's last move."""
        with self._lock:
            self.bytes += nbytes
            self.direct_bytes += nbytes if self._thread.was_direct else 0
        with Transfer._lock_of_all:
            Transfer.bytes_of_all += nbytes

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
        with self._lock:
            self._calls_under_way += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls_under_way -= 1
                while self._held_open and not self._calls_under_way:
                    os.close(self._held_open.popitem()[1])

    def _in_parallel(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return in_parallel(work, items, self.options.threads)


def in_parallel(work: Callable[[T], R], items: Iterable[T], threads: int = 8) -> list[R]:
    """Raises the first error, and starts nothing after it."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="hpcckpt-io")
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _buffers(routes: list[Route]) -> list[memoryview]:
    return [buffer.data for route in routes for buffer in route.buffers if buffer.size]


def _move_all(
    call: _SystemCall, descriptor: int, views: list[memoryview], offset: int, needed: int
) -> None:
    """Repeats preadv or pwritev until `needed` bytes have moved."""
    done = 0
    while done < needed:
        count = call(descriptor, views, offset + done)
        if count == 0:
            raise OSError(errno.EIO, f"ends at byte {offset + done}, before its data does")
        done += count
        while done < needed and views and count >= len(views[0]):
            count -= len(views.pop(0))
        if done < needed:
            views[0] = views[0][count:]


def _finish(path: Path, size: int) -> int:
    if size % PAGE:
        os.truncate(path, size)
    return durable.fsync(path)
