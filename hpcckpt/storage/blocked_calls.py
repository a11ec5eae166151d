"""Which of this process's threads are waiting in a system call on some folders' files.

That tells a rank that storage holds up from one that computes, whichever library made the call.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

_MEMORY = "/proc/self/mem"
_LONGEST_PATH = 4096
_HIGHEST_DESCRIPTOR = 2**24  # Any larger argument is an address.
Call = tuple[str, bytes, bytes]  # The thread, the call's number and arguments, and the file.


def can_see_calls() -> bool:
    return bool(_read("/proc/thread-self/syscall"))


class BlockedCalls:
    def __init__(self, folders: Sequence[Path]) -> None:
        # A path is passed as it was typed, and a descriptor names it with its symlinks resolved.
        self._prefixes = tuple(os.fsencode(p) for each in folders for p in (each, each.resolve()))

    def now(self) -> set[Call]:
        calls = set()
        for thread in os.listdir("/proc/self/task"):
            line = _read(f"/proc/self/task/{thread}/syscall")  # Or "running".
            if len(words := line.split()) > 3:
                file = self._file_named_by(int(words[1], 16), int(words[2], 16))
                calls |= {(thread, line, file)} if file else set()
        return calls

    def _file_named_by(self, first: int, second: int) -> bytes:
        """Calls on files begin with a descriptor, a path, or a folder's descriptor and a path."""
        if first < _HIGHEST_DESCRIPTOR:
            with contextlib.suppress(OSError):
                if (file := os.readlink(b"/proc/self/fd/%d" % first)).startswith(self._prefixes):
                    return file
        for address in (first, second):
            # Only a few bytes at first, since all that is read here counts as the process's I/O.
            if _HIGHEST_DESCRIPTOR <= address < 2**63 and _read(_MEMORY, address, 1) == b"/":
                file = _read(_MEMORY, address).partition(b"\0")[0]
                if file.startswith(self._prefixes):
                    return file
        return b""


def _read(path: str, offset: int = 0, most: int = _LONGEST_PATH) -> bytes:
    """Gives no bytes for a thread that has ended, or for an argument that is no address."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.pread(descriptor, most, offset)
    except OSError:
        return b""
    finally:
        os.close(descriptor)
