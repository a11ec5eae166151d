"""What Lustre's quotas and pools still allow, through `lfs quota` and `lfs df`."""

import errno
import os
import re
import stat
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hpcckpt.storage.filesystems.lustre.tools import run_tool
from hpcckpt.storage.filesystems.room import Room
from hpcckpt.storage.filesystems.striping import FileLayout, ranges

# Used, soft limit, hard limit and grace: first in KiB, then in files. A star marks a use over its
# limit, though not reliably. Brackets mark a figure that leaves out a target which is down.
_NUMBER = r"\s+\[?(\d+)\*?\]?\*?"
_USE = _NUMBER * 3 + r"\s+(-|none|expired|\d[\dwdhms]*)"
_QUOTA_ROW = re.compile(_USE + _USE + r"\s*$", re.MULTILINE)
_OST_ROW = re.compile(r"^\S+\s+\d+\s+\d+\s+(\d+)\s+\d+%.*\[OST:\d+\]", re.MULTILINE)
_EXPIRED = ("none", "expired")


def rooms(folder: Path, layout: FileLayout, file_sizes: Sequence[int]) -> list[Room]:
    status = folder.stat()
    group = status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
    owners = {"your": ["-u", str(os.geteuid())], "the group's": ["-g", str(group)]}
    found = []
    reply = run_tool("lfs", "project", "-d", str(folder))
    if project := re.match(r"\s*(\d+) ([P-]) ", reply.out):
        if int(project[1]) and project[2] == "P":  # New files inherit it.
            owners["the project's"] = ["-p", project[1]]
    elif reply.code not in (errno.ENOTTY, errno.EOPNOTSUPP):
        found.append(Room.unknown("the project's quota", reply.complaint))
    quotas = {whose: _quota(f"{whose} quota", folder, owner) for whose, owner in owners.items()}
    found += quotas.values()
    for pool, share in _shares_of_pools(layout, file_sizes).items():
        of_pool = [_free_in_pool(folder, pool)]
        for whose, owner in owners.items():
            if quotas[whose].bytes is not None:  # Else the pool's limit is not enforced.
                quota = _quota(f"{whose} quota in pool {pool}", folder, [*owner, "--pool", pool])
                of_pool.append(quota._replace(files=None))  # A pool limits only bytes.
        found += [room._replace(share=share) for room in of_pool]
    return found


def free_kib_of_osts(folder: Path, pool: str) -> list[int] | None:
    """The free KiB of each OST in the pool. None if that is unknown."""
    reply = run_tool("lfs", "df", "--pool", pool, str(folder))
    available = [int(kib) for kib in _OST_ROW.findall(reply.out)]
    is_empty = re.search(r"^filesystem_summary:\s+0\s", reply.out, re.MULTILINE)
    return available if reply.ok and (available or is_empty) else None


def _shares_of_pools(layout: FileLayout, file_sizes: Sequence[int]) -> dict[str, float]:
    """The least share of the bytes that each pool will hold, whichever size the files have."""
    held: dict[int, Counter[str]] = {size: Counter() for size in file_sizes}
    for size, by_pool in held.items():
        for component, part in ranges(layout, size):
            by_pool[component.pool] += len(part)
    pools = dict.fromkeys(each.pool for each in layout if each.pool and not each.on_metadata_server)
    shares = {pool: min(own[pool] / size for size, own in held.items()) for pool in pools}
    return {pool: share for pool, share in shares.items() if share}


def _free_in_pool(folder: Path, pool: str) -> Room:
    if not (available := free_kib_of_osts(folder, pool)):
        return Room.unknown(f"the free space of pool {pool}", "lfs df lists none of its OSTs")
    return Room(f"free in pool {pool}", 1024 * sum(available), None)


def _quota(name: str, folder: Path, owner: list[str]) -> Room:
    reply = run_tool("lfs", "quota", "-q", *owner, str(folder))
    if reply.code == errno.ESRCH:  # Quotas of that kind are not enabled.
        return Room(f"left of {name}", None, None)
    row = _QUOTA_ROW.search(reply.out)
    if not row:
        return Room.unknown(name, reply.complaint)
    of_bytes, of_files = row.groups()[:4], row.groups()[4:]
    kib, files = _left(*of_bytes), _left(*of_files)
    room = Room(f"left of {name}", None if kib is None else kib * 1024, files)
    for *_, grace in (of_bytes, of_files):
        if grace[0].isdigit():
            doubt = f"{name} is over its soft limit, so writes will fail in {grace}"
            return room._replace(doubt=doubt)
    if "[" in row[0] and (kib, files) != (None, None):
        return room._replace(doubt=f"{name} may have less left, since a target did not answer")
    return room


def _left(used: str, soft: str, hard: str, grace: str) -> int | None:
    """A soft limit binds once its grace has run out. With no hard one, it is the only one known."""
    limit = int(soft) if grace in _EXPIRED and int(soft) else int(hard) or int(soft)
    return max(0, limit - int(used)) if limit else None
