"""Striping and quotas, through Lustre's `lfs`."""

import getpass
import re
import shutil
from pathlib import Path

from hpcckpt.commands import call
from hpcckpt.errors import Failure
from hpcckpt.storage.filesystems.room import Room

COMMAND = "lfs"
_FEW_OSTS, _MANY_FILES = 16, 256
# Used, soft limit, hard limit and grace: first in KiB, then in files. A star marks a use over its
# limit. Brackets mark one that leaves out a target which is down, so more room may be claimed.
_USE = r"\s+\[?(\d+)\*?\]?\*?\s+(\d+)\s+(\d+)\s+\S+"
_QUOTA_ROW = re.compile(_USE + _USE + r"\s*$", re.MULTILINE)


def set_striping(folder: Path, count: int, size: int) -> None:
    """Zero leaves that part of the layout as it is."""
    options = []
    if count:
        options += ["-c", str(count)]
    if size:
        options += ["-S", str(size)]
    reply = call(COMMAND, "setstripe", *options, str(folder))
    if not reply.ok:
        raise Failure(f"lfs cannot stripe {folder}: {reply.complaint}. Is it on Lustre?")


def striping_of(folder: Path) -> str:
    reply = call(COMMAND, "getstripe", "-d", str(folder))
    return " ".join(reply.out.split()) if reply.ok else ""


def better_stripe_count(striping: str, files: int) -> int | None:
    """For so many large files, where `striping_of` gave a plain layout that does not suit them.

    Lustre's manual advises the fewest stripes that suffice, since more cost locks. A few files need
    several each to reach enough OSTs, and many files reach them all with one.
    """
    counts = re.findall(r"stripe_count: (-?\d+)", striping)
    count = int(counts[0]) if len(counts) == 1 and "lcm_entry_count" not in striping else 0
    if 0 < count * files < _FEW_OSTS:
        return -(-_FEW_OSTS // files)
    return 1 if count not in (0, 1) and files >= _MANY_FILES else None


def quotas(folder: Path) -> list[Room]:
    """What each quota that applies to the folder still allows."""
    if not shutil.which(COMMAND):
        return []
    owners = {"your": ["-u", getpass.getuser()]}
    if project := re.match(r"\s*([1-9]\d*)\s", call(COMMAND, "project", "-d", str(folder)).out):
        owners["the project's"] = ["-p", project[1]]
    rooms = []
    for whose, owner in owners.items():
        reply = call(COMMAND, "quota", "-q", *owner, str(folder))
        if row := _QUOTA_ROW.search(reply.out):
            kib, files = _left(*row.groups()[:3]), _left(*row.groups()[3:])
            nbytes = None if kib is None else kib * 1024
            rooms.append(Room(f"left of {whose} quota", nbytes, files))
    return rooms


def _left(used: str, soft: str, hard: str) -> int | None:
    limit = int(hard) or int(soft)
    return max(0, limit - int(used)) if limit else None
