"""NFS, whose client counts the bytes of each mount."""

import re
from pathlib import Path

from hpcckpt.storage.filesystems.base import FileSystem, Traffic
from hpcckpt.storage.filesystems.mounts import Mount

STATISTICS = Path("/proc/self/mountstats")


class Nfs(FileSystem):
    counts_traffic = True

    def traffic(self, mount: Mount) -> Traffic | None:
        try:
            statistics = STATISTICS.read_text(errors="replace")
        except OSError:
            return None
        point = re.escape(mount.point.replace(" ", r"\040"))
        section = rf"mounted on {point} with fstype nfs.*\n(?:(?!device ).*\n)*?"
        found = re.search(section + r"\s*bytes:\s*(\d+) \d+ (\d+) \d+ (\d+)", statistics)
        if not found:
            return None
        buffered, direct, from_server = map(int, found.groups())
        return Traffic(from_server, read_bytes=buffered + direct)


NFS = Nfs(
    "NFS",
    ("nfs", "nfs4"),
    page_cache_only=True,
    counts_fetches=True,
    direct_bypasses_cache=True,
    remote=True,
)
