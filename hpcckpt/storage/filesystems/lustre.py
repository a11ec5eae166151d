"""Striping and quotas, through Lustre's `lfs`."""

import getpass
import re
import shutil
from pathlib import Path

from hpcckpt.commands import call
from hpcckpt.errors import Failure

COMMAND = "lfs"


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


def bytes_left(folder: Path) -> dict[str, int]:
    """What each quota that applies to the folder still allows, by whose quota it is."""
    if not shutil.which(COMMAND):
        return {}
    owners = {"your": ["-u", getpass.getuser()]}
    if project := re.match(r"\s*([1-9]\d*)\s", call(COMMAND, "project", "-d", str(folder)).out):
        owners["the project's"] = ["-p", project[1]]
    left = {}
    for whose, owner in owners.items():
        reply = call(COMMAND, "quota", "-q", *owner, str(folder))
        if row := re.search(r"\s(\d+)\*?\s+(\d+)\s+(\d+)\s", reply.out):
            used_kib, soft_kib, hard_kib = map(int, row.groups())
            if limit_kib := hard_kib or soft_kib:
                left[whose] = max(0, limit_kib - used_kib) * 1024
    return left
