"""File locks: whether a folder has them, and holding one."""

import errno
import fcntl
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def lock_error(folder: Path) -> str | None:
    """Why the lock that TensorStore takes for every save fails in this folder, if it does."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".hpcckpt-lock-") as file:
        try:
            try:
                whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, whole_file)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return str(error.strerror)
    return None


@contextmanager
def exclusively(path: Path) -> Iterator[bool]:
    """Locks the path, and gives False if another process holds it. Without locks it gives True."""
    with path.open("a") as file:
        free = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            free = not isinstance(error, BlockingIOError)
        yield free
