"""Moves bytes between memory and files in large blocks, on several threads, with O_DIRECT."""

import contextlib
import ctypes
import errno
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from hpcckpt.storage import durable
from hpcckpt.storage.memory import PAGE, Array, ThreadBuffer
from hpcckpt.storage.packing import Call, Packing
from hpcckpt.storage.stages import BeginStage, Stage

_MOST_HELD_OPEN = 64  # A checkpoint can have more files than a process may hold open.
_libc = ctypes.CDLL(None)
T = TypeVar("T")
R = TypeVar("R")
_SystemCall = Callable[[int, list[memoryview], int], int]


class IoOptions(NamedTuple):
    threads: int = 8
    block: int = 16 * 2**20  # Bytes in one system call; a multiple of the page size.
    buffered: bool = False  # Never use O_DIRECT.
    insist_on_direct: bool = False  # Fail where it is refused, and do not fall back.


class Transfer:
    """One save or restore. It counts the bytes of arrays that it moves, and how."""

    bytes_of_all = 0  # Of all the transfers of this process.
    _lock_of_all = threading.Lock()

    def __init__(
        self, options: IoOptions | None = None, begin_stage: BeginStage = lambda _: None
    ) -> None:
        self.bytes = 0
        self.direct_bytes = 0
        self.synced_bytes = 0
        self.options = options or IoOptions()
        self.bounce_buffer, self._copy_buffer = ThreadBuffer(), ThreadBuffer()
        self._begin_stage = begin_stage
        self._direct = not self.options.buffered
        self._copies_before_writing = False
        self._lock = threading.Lock()
        self._thread = threading.local()
        self._held_open: dict[tuple[Path, int], int] = {}
        self._calls_under_way = 0
        if self.options.insist_on_direct and not self._direct:
            raise OSError(errno.ENOTSUP, "O_DIRECT is required, and this transfer is buffered")

    def append(
        self, path: Path, size: int, chunks: Sequence[Array], checksums: bool
    ) -> tuple[list[int], int]:
        """Appends to a file of `size` bytes, or creates it. Returns the offsets and its size."""
        packing = Packing(chunks, size, self.options.block, checksums)

        def write(call: Call) -> None:
            call.add_checksums()
            self._move(os.pwritev, path, call.buffers, call.offset, sum(map(len, call.buffers)))
            self._count(call.data_bytes)

        self._extend(path, size, packing.size)
        self.run(functools.partial(write, call) for call in packing.calls)
        return packing.offsets, packing.size

    def sync(self, sizes: Mapping[Path, int], others: Sequence[Path] = ()) -> None:
        """Cuts each file to its size, since writes end on a page, and fsyncs it and the others."""

        def finish(path: Path) -> int:
            if sizes.get(path, 0) % PAGE:
                os.truncate(path, sizes[path])
            with naming_file(path):
                return durable.fsync(path)

        self._begin_stage(Stage.FSYNC)
        synced = in_parallel(finish, [*sizes, *others], self.options.threads)
        self.synced_bytes += sum(synced[: len(sizes)])

    def run(self, tasks: Iterable[Callable[[], None]]) -> None:
        """Starts the tasks in order. Several threads may call it; the last one closes the files."""
        with self._lock:
            self._calls_under_way += 1
        try:
            in_parallel(lambda task: task(), tasks, self.options.threads)
        finally:
            with self._lock:
                self._calls_under_way -= 1
                while self._held_open and not self._calls_under_way:
                    os.close(self._held_open.popitem()[1])

    @contextlib.contextmanager
    def reading(self, path: Path, nbytes: int) -> Iterator[Callable[[memoryview, int, int], None]]:
        """Gives `fill(pages, offset, bytes needed)`, and counts `nbytes` as read at the end."""
        with naming_file(path):
            yield lambda pages, offset, needed: self._move(os.preadv, path, [pages], offset, needed)
        self._count(nbytes)

    def _extend(self, path: Path, size: int, new_size: int) -> None:
        """Readies a file for writes past its end. One of size 0 must not exist yet."""
        self._begin_stage(Stage.CREATE)
        with path.open("r+b" if size else "xb", buffering=0) as file:
            # Never past the final size: under a progressive layout, truncating may not undo it.
            self._reserve(file.fileno(), size, new_size - new_size % PAGE - size)
        self._begin_stage(Stage.TRANSFER)

    def _reserve(self, descriptor: int, start: int, nbytes: int) -> None:
        """Allocates space, since writes that allocate take turns, and others run in parallel."""
        # Not posix_fallocate, which writes every block where the file system has no support.
        if nbytes > self.options.block:
            _libc.fallocate(descriptor, 0, ctypes.c_int64(start), ctypes.c_int64(nbytes))

    def _move(
        self,
        call: _SystemCall,
        path: Path,
        buffers: list[memoryview],
        offset: int,
        needed: int,
        file_size: int | None = None,
    ) -> None:
        """One preadv or pwritev. Where O_DIRECT is refused, it falls back and tries again."""
        direct = self._thread.was_direct = self._direct
        may_copy = direct and call is os.pwritev
        if is_copy := may_copy and self._copies_before_writing:
            copy = self._copy_buffer.take(sum(map(len, buffers)))
            buffers = [np.concatenate(buffers, out=copy).data]
        flags = (os.O_RDONLY if call is os.preadv else os.O_WRONLY) | (os.O_DIRECT if direct else 0)
        try:
            with naming_file(path), self._opened(path, flags) as descriptor:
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

    def _count(self, nbytes: int) -> None:
        """Counts the bytes of arrays in this thread's last `_move`."""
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


def in_parallel(work: Callable[[T], R], items: Iterable[T], threads: int = 8) -> list[R]:
    """Raises the first error, and starts nothing after it."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="hpcckpt-io")
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Adds the file's name to an error of a call on its descriptor."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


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
