"""How many more bytes and files a folder can take."""

import os
import textwrap
from pathlib import Path
from typing import NamedTuple


class Room(NamedTuple):
    """What one limit still allows. None where it sets no limit, or does not say."""

    limit: str  # Follows an amount, as in "5 GiB free".
    bytes: int | None
    files: int | None
    share: float = 1  # The share of the checkpoints' bytes that counts against it.
    doubt: str = ""  # Why there may be less room than this says.

    @classmethod
    def unknown(cls, what: str, why: str) -> "Room":
        return cls(what, None, None, doubt=f"{what} is unknown ({textwrap.shorten(why, 200)})")


def free_room(folder: Path) -> Room:
    """Some file systems report no size, and many no number of files. That is not "full"."""
    usage = os.statvfs(folder)
    return Room(
        "free",
        bytes=usage.f_bavail * usage.f_frsize if usage.f_blocks else None,
        # CephFS has no limit on files, and says -1.
        files=usage.f_favail if usage.f_files and usage.f_favail >= 0 else None,
    )
