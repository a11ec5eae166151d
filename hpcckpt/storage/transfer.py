"""Moves arrays between memory and files in large blocks, on several threads, with O_DIRECT."""

import ctypes
import errno
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from hpcckpt.storage import durable
from hpcckpt.storage.boxes import Box, extent, overlap, within
from hpcckpt.storage.memory import PAGE, Array, allocate, as_bytes, round_up
from hpcckpt.storage.stages import BeginStage, Stage

BLOCK = 16 * 2**20
THREADS = 8
_SMALL = 2**16
_O_DIRECT = getattr(os, "O_DIRECT", 0)
_libc = ctypes.CDLL(None)
T = TypeVar("T")
R = TypeVar("R")


class StoredBox(NamedTuple):
    """A C-ordered box of an array, at an offset of a file that must have the given size."""

    path: Path
    file_size: int
    offset: int
    box: Box


class _Read(NamedTuple):
    source: StoredBox
    offset: int
    length: int
    strides: tuple[int, ...]
    target: Array


class Transfer:
    """One save or restore. It is buffered where the file system refuses O_DIRECT, unless told
    to insist, and counts the bytes that went each way."""

    def __init__(
        self, insist_on_direct: bool = False, begin_stage: BeginStage = lambda _: None
    ) -> None:
        self.begin_stage = begin_stage
        self.bytes = 0
        self.direct_bytes = 0
        self.synced_bytes = 0
        self._insist = insist_on_direct
        self._direct = bool(_O_DIRECT)
        self._lock = threading.Lock()
        self._thread = threading.local()
        if insist_on_direct and not self._direct:
            raise OSError(errno.ENOTSUP, "this system has no O_DIRECT")

    def write(self, files: Mapping[Path, Sequence[Array]]) -> None:
        """Creates and fsyncs each file. Its arrays follow each other, each starting on a page."""
        blocks, sizes = [], {}
        for path, arrays in files.items():
            offsets, sizes[path] = packed([array.nbytes for array in arrays])
            for offset, data in zip(offsets, map(as_bytes, arrays), strict=True):
                starts = range(0, data.size, BLOCK)
                blocks += [(path, offset + start, data[start : start + BLOCK]) for start in starts]
        self.begin_stage(Stage.CREATE)
        in_parallel(lambda path: _create(path, sizes[path]), files)
        self.begin_stage(Stage.TRANSFER)
        in_parallel(lambda block: self._write_block(*block), blocks)
        self.begin_stage(Stage.FSYNC)
        self.synced_bytes += sum(in_parallel(lambda path: _finish(path, sizes[path]), files))

    def read(self, wanted: Iterable[tuple[StoredBox, Box, Array]]) -> None:
        """Copies what each stored box shares with the box that an array holds."""
        reads = [
            read
            for source, box, array in wanted
            if (common := overlap(source.box, box)) is not None
            for read in _plan_reads(source, common, box, array)
        ]
        in_parallel(self._read_block, sorted(reads, key=lambda read: -read.length))

    def _write_block(self, path: Path, offset: int, data: Array) -> None:
        def write(descriptor: int, direct: bool) -> int:
            # O_DIRECT takes whole, aligned pages; whatever is not goes through a buffer.
            ready = _aligned_length(data, offset) if direct else data.size
            _write_all(descriptor, data[:ready], offset)
            if rest := data.size - ready:
                buffer = self._buffer(round_up(rest))
                buffer[:rest], buffer[rest:] = data[ready:], 0
                _write_all(descriptor, buffer, offset + ready)
            return data.size

        self._with_file(path, os.O_WRONLY, write)

    def _read_block(self, read: _Read) -> None:
        source, offset, length, strides, target = read

        def fill(descriptor: int, direct: bool) -> int:
            if (size := os.fstat(descriptor).st_size) != source.file_size:
                raise OSError(errno.EIO, f"holds {size} bytes, not {source.file_size}")
            if target.flags.c_contiguous and target.nbytes == length:
                data = as_bytes(target)
                ready = _aligned_length(data, offset) if direct else length
                _read_all(descriptor, data[:ready], offset, ready)
                data[ready:] = self._read_buffered(descriptor, offset + ready, length - ready)
            else:
                data = self._read_buffered(descriptor, offset, length)
                target[...] = np.ndarray(target.shape, target.dtype, data.data, strides=strides)
            return length

        self._with_file(source.path, os.O_RDONLY, fill)

    def _read_buffered(self, descriptor: int, offset: int, length: int) -> Array:
        if not length:
            return np.empty(0, np.uint8)
        lead = offset % PAGE
        buffer = self._buffer(round_up(lead + length))
        _read_all(descriptor, buffer, offset - lead, lead + length)
        return buffer[lead : lead + length]

    def _buffer(self, nbytes: int) -> Array:
        if nbytes <= _SMALL:  # An array's last page is not worth zeroing a huge one.
            return allocate(nbytes)
        if not hasattr(self._thread, "buffer"):
            self._thread.buffer = allocate(BLOCK + 2 * PAGE)
        buffer: Array = self._thread.buffer
        return buffer[:nbytes]

    def _with_file(self, path: Path, flags: int, move: Callable[[int, bool], int]) -> None:
        # Opened for each block: a checkpoint can have more files than a process may hold open.
        direct = self._direct
        try:
            descriptor = os.open(path, flags | (_O_DIRECT if direct else 0))
            try:
                moved = move(descriptor, direct)
            finally:
                os.close(descriptor)
        except OSError as error:
            if not direct or error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise OSError(error.errno, error.strerror, str(path)) from None
            if self._insist:
                raise OSError(error.errno, "the file system refuses O_DIRECT", str(path)) from None
            self._direct = False
            self._with_file(path, flags, move)
        else:
            with self._lock:
                self.bytes += moved
                self.direct_bytes += moved if direct else 0


def packed(lengths: Sequence[int]) -> tuple[list[int], int]:
    """The offsets of arrays in a file, and the file's size."""
    offsets, end = [], 0
    for length in lengths:
        offsets.append(round_up(end))
        end = offsets[-1] + length
    return offsets, end


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Raises the first error, and starts nothing after it."""
    pool = ThreadPoolExecutor(THREADS, thread_name_prefix="hpcckpt-io")
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _plan_reads(source: StoredBox, part: Box, box: Box, array: Array) -> Iterator[_Read]:
    """Cuts the part until the stretch of file under each piece fits one block."""
    shape = extent(source.box)
    strides = tuple(math.prod(shape[axis + 1 :]) * array.itemsize for axis in range(len(shape)))
    target = array[within(part, box)]
    corner = (low - base for (low, _), (base, _) in zip(part, source.box, strict=True))
    start = sum(n * stride for n, stride in zip(corner, strides, strict=True))
    steps = sum((n - 1) * stride for n, stride in zip(target.shape, strides, strict=True))
    length, offset = steps + array.itemsize, source.offset + start
    if target.flags.c_contiguous and target.nbytes == length:
        data = as_bytes(target)
        for first in range(0, length, BLOCK):
            block = data[first : first + BLOCK]
            yield _Read(source, offset + first, block.size, (1,), block)
    elif length <= BLOCK:
        yield _Read(source, offset, length, strides, target)
    else:
        axis = next(axis for axis, n in enumerate(target.shape) if n > 1)
        low, high = part[axis]
        for half in ((low, (low + high) // 2), ((low + high) // 2, high)):
            yield from _plan_reads(source, (*part[:axis], half, *part[axis + 1 :]), box, array)


def _aligned_length(data: Array, offset: int) -> int:
    return 0 if data.ctypes.data % PAGE or offset % PAGE else data.size - data.size % PAGE


def _write_all(descriptor: int, data: Array, offset: int) -> None:
    done = 0
    while done < data.size:
        done += os.pwrite(descriptor, data[done:].data, offset + done)


def _read_all(descriptor: int, buffer: Array, offset: int, needed: int) -> None:
    done = 0
    while done < needed:
        count = os.preadv(descriptor, [buffer[done:].data], offset + done)
        if count == 0:
            raise OSError(errno.EIO, f"ends at byte {offset + done}, before its data does")
        done += count


def _create(path: Path, size: int) -> None:
    with path.open("xb", buffering=0) as file:
        # Writes that extend a file take turns; into allocated space they run side by side.
        # Not posix_fallocate, which writes every block where the file system has no support.
        if size > BLOCK and sys.platform == "linux":
            _libc.fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(round_up(size)))


def _finish(path: Path, size: int) -> int:
    if size % PAGE:
        os.truncate(path, size)
    return durable.fsync(path)
