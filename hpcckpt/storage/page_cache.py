"""Empties and inspects this node's page cache. A probe that cannot tell returns None."""

import contextlib
import ctypes
import mmap
import os
import subprocess
from pathlib import Path

import numpy as np
import psutil

from hpcckpt.storage.byte_ranges import WHOLE_FILE, Ranges, clipped

_WINDOW = 2**30
_DROP_CACHES = "/proc/sys/vm/drop_caches"
_libc = ctypes.CDLL(None, use_errno=True)


def evict(path: Path) -> bool:
    if not hasattr(os, "posix_fadvise"):
        return False
    with path.open("rb", buffering=0) as file:
        with contextlib.suppress(OSError):  # A read-only file system may have no fsync.
            os.fsync(file.fileno())  # The kernel keeps dirty pages, whatever it is advised.
        try:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError:
            return False
    return True


def drop_all() -> bool:
    """As root, or by a sudo that asks no password."""
    try:
        if os.geteuid() == 0:
            Path(_DROP_CACHES).write_text("3")
        else:
            command = ["sudo", "-n", "tee", _DROP_CACHES]
            subprocess.run(command, input=b"3", capture_output=True, check=True, timeout=600)
    except (OSError, subprocess.SubprocessError):
        return False
    return True


def resident_bytes(path: Path, ranges: Ranges = WHOLE_FILE) -> int | None:
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        # Linux calls every page resident in a file that the user neither owns nor may write.
        if status.st_uid != os.geteuid() and not os.access(path, os.W_OK):
            return None
        resident = 0
        for each in clipped(ranges, range(status.st_size)):
            for offset in range(each.start - each.start % mmap.PAGESIZE, each.stop, _WINDOW):
                stop = min(offset + _WINDOW, each.stop)
                pages = _resident_pages(file.fileno(), offset, stop - offset)
                if pages is None:
                    return None
                resident += min(pages * mmap.PAGESIZE, stop - max(offset, each.start))
    return resident


def _resident_pages(descriptor: int, offset: int, length: int) -> int | None:
    pages = np.zeros(-(-length // mmap.PAGESIZE), np.uint8)
    try:
        with mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=offset) as mapping:
            start = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
            if _libc.mincore(start, ctypes.c_size_t(length), ctypes.c_void_p(pages.ctypes.data)):
                return None
    except OSError:
        return None
    return int(np.count_nonzero(pages & 1))


def process_fetched_bytes() -> int | None:
    """What this process, with all its threads, has made the kernel fetch from storage."""
    try:
        return psutil.Process().io_counters().read_bytes
    except (psutil.Error, AttributeError, OSError, RuntimeError):  # Not every kernel counts.
        return None


def process_read_bytes() -> int:
    """What this process has read by any system call, from whatever source. Zero if unknown."""
    try:
        return psutil.Process().io_counters().read_chars
    except (psutil.Error, AttributeError, OSError, RuntimeError):
        return 0


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
