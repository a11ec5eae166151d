"""Empties and inspects this node's page cache. A probe that cannot tell returns None."""

import contextlib
import ctypes
import mmap
import os
import re
import subprocess
from pathlib import Path

import numpy as np

from hpcckpt.storage.byte_ranges import WHOLE_FILE, Ranges, clipped

_WINDOW = 2**30
_DROP_CACHES = "/proc/sys/vm/drop_caches"
_libc = ctypes.CDLL(None, use_errno=True)


def evict(path: Path) -> bool:
    """Asks the kernel to drop the file's pages. Returns whether it took the advice."""
    with path.open("rb", buffering=0) as file:
        with contextlib.suppress(OSError):  # A read-only file system may have no fsync.
            os.fsync(file.fileno())  # The kernel keeps dirty pages, whatever it is advised.
        try:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError:
            return False
    return True


def drop_all() -> bool:
    """Drops all of the node's caches, as root or by a sudo that asks for no password."""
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


def kernel_counters(path: str = "/proc/self/io") -> dict[str, int]:
    """The kernel's counters in a file of names and numbers. Not every kernel has them."""
    try:
        pairs = re.findall(r"^(\w+):? (\d+)", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return {}
    return {name: int(number) for name, number in pairs}


def process_fetched_bytes() -> int | None:
    """What this process, with all its threads, has made the kernel fetch from storage."""
    return kernel_counters().get("read_bytes")


def boot_id() -> str:
    """The kernel's id of this boot. A new one means that the node's caches were emptied."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
