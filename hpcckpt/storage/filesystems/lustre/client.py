"""What a Lustre client tells a user of its traffic and its caches."""

import errno
import fcntl
import mmap
import re
import struct
from pathlib import Path

from hpcckpt.storage.filesystems.base import DirectAbove, TargetCounters, Traffic
from hpcckpt.storage.filesystems.lustre.tools import run_tool
from hpcckpt.storage.filesystems.mounts import Mount

SYSFS, PROCFS = Path("/sys/fs/lustre"), Path("/proc/fs/lustre")
_PCC_STATE_SIZE = 16 + 4096  # Of struct lu_pcc_state, which begins with the kind of copy.
_LL_IOC_PCC_STATE = 2 << 30 | _PCC_STATE_SIZE << 16 | ord("f") << 8 | 252
_FIRST_WITH_PCC = (2, 13)
_SECTION = re.compile(r"^(\S+)\.stats=", re.MULTILINE)
_OST = re.compile(r"osc\..*-OST([0-9a-f]+)-osc-(?!MDT)")
_UNITS = {"read_bytes": "bytes", "write_bytes": "bytes", "ost_read": "usec", "ost_write": "usec"}


def traffic(mount: Mount) -> Traffic | None:
    """The counters of all this node's mounts of the file system.

    Before Lustre 2.17 only root can read the exact counters, and others get an upper bound.
    """
    name = _filesystem_name(mount)
    # It may print all that was asked for, and still exit with an error.
    reply = run_tool("lctl", "get_param", f"osc.{name}-OST*.stats", f"llite.{name}-*.stats")
    return parse_stats(reply.out) or _upper_bound(name)


def parse_stats(printed: str) -> Traffic | None:
    """None unless some read has been counted, which shows that the counters have these names."""
    _, *parts = _SECTION.split(printed)
    fetched, read, targets = 0, 0, dict[int, TargetCounters]()
    for device, lines in zip(parts[::2], parts[1::2], strict=True):
        sums = _sums(lines)
        if sums is None:
            return None
        if ost := _OST.match(device):
            fetched += sums["read_bytes"]
            nbytes, seconds = targets.get(int(ost[1], 16), (0, 0))
            nbytes += sums["read_bytes"] + sums["write_bytes"]
            seconds += (sums["ost_read"] + sums["ost_write"]) / 1e6
            targets[int(ost[1], 16)] = TargetCounters(nbytes, seconds)
        elif device.startswith("llite."):
            read += sums["read_bytes"]
    return Traffic(fetched, read_bytes=read, targets=targets) if fetched and read else None


def _sums(lines: str) -> dict[str, int] | None:
    """A line is NAME COUNT samples [UNIT] MIN MAX SUM. One that has never counted is left out."""
    sums = dict.fromkeys(_UNITS, 0)
    for name, rest in re.findall(rf"^({'|'.join(_UNITS)})\b(.*)", lines, re.MULTILINE):
        found = re.match(rf"\s+\d+ samples \[{_UNITS[name]}s?\] \d+ \d+ (\d+)\b", rest)
        if not found:
            return None
        sums[name] = int(found[1])
    return sums


def _upper_bound(name: str) -> Traffic | None:
    """`rpc_stats` counts the requests by their pages, rounded up to a power of two."""
    pages = 0
    for osc in PROCFS.glob(f"osc/{name}-OST*-osc-[!M]*"):
        table = re.search(
            r"^pages per rpc +rpcs.*\n((?:\d+:.*\n)+)", _read(osc / "rpc_stats"), re.M
        )
        if not table:
            return None
        rows = re.findall(r"^(\d+):\s+(\d+)", table[1], re.MULTILINE)
        pages += sum(int(size) * int(requests) for size, requests in rows)
    return Traffic(pages * mmap.PAGESIZE, is_exact=False) if pages else None


def is_in_persistent_cache(path: Path) -> bool | None:
    """Makes the ioctl of `lfs pcc state` itself, since a container may lack that tool."""
    state = bytearray(_PCC_STATE_SIZE)
    try:
        with path.open("rb", buffering=0) as file:
            fcntl.ioctl(file, _LL_IOC_PCC_STATE, state)
    except OSError as error:
        version = re.match(r"(\d+)\.(\d+)", _read(SYSFS / "version"))
        is_too_old = version is not None and tuple(map(int, version.groups())) < _FIRST_WITH_PCC
        return False if is_too_old and error.errno in (errno.ENOTTY, errno.EINVAL) else None
    return bool(struct.unpack_from("=I", state)[0])


def hybrid_io_thresholds(mount: Mount) -> DirectAbove | None:
    for client in sorted(SYSFS.glob(f"llite/{_filesystem_name(mount)}-*")):
        sizes = [_read(client / f"hybrid_io_{way}_threshold_bytes") for way in ("write", "read")]
        if _read(client / "hybrid_io").strip() == "1" and all(s.strip().isdigit() for s in sizes):
            return DirectAbove(*map(int, sizes))
    return None


def _filesystem_name(mount: Mount) -> str:
    """The source is SERVERS:/NAME, or SERVERS:/NAME/FOLDER."""
    return mount.source.partition(":/")[2].partition("/")[0]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
