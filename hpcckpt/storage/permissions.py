"""The umask of this process."""

import contextlib
import os
from collections.abc import Iterator


def umask() -> int:
    current = os.umask(0o077)  # It can be read only by setting it.
    os.umask(current)
    return current


@contextlib.contextmanager
def no_more_open_than(limit: int) -> Iterator[None]:
    """Adds the bits of `limit` to the umask, for the time of the block."""
    before = os.umask(umask() | limit)
    try:
        yield
    finally:
        os.umask(before)
