"""Small files that are either whole or absent, even after a crash."""

import errno
import os
import secrets
from pathlib import Path


def fsync(path: Path) -> int:
    """Returns the number of bytes that are now durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        return os.fstat(descriptor).st_size
    except OSError as error:
        # Some file systems have no fsync for folders; their folder changes are synchronous.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
        return 0
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_bytes(content)
        fsync(draft)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
