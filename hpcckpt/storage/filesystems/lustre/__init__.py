"""Lustre: its layouts, its quotas, and its client's counters and caches."""

import math
from collections.abc import Sequence
from pathlib import Path

from hpcckpt.storage.filesystems.base import FileSystem
from hpcckpt.storage.filesystems.lustre import client, file_layouts, folder_layouts, quotas, tools
from hpcckpt.storage.filesystems.room import Room
from hpcckpt.storage.filesystems.striping import FileLayout


class Lustre(FileSystem):
    stripes = True
    counts_traffic = True
    tool_timeout = tools.TIMEOUT
    mount_for_locks = "a mount with the option flock or localflock"

    traffic = staticmethod(client.traffic)
    is_on_node_disk = staticmethod(client.is_in_persistent_cache)
    direct_above = staticmethod(client.hybrid_io_thresholds)
    check_striping = staticmethod(folder_layouts.check)
    stripe = staticmethod(folder_layouts.stripe)
    layout_in = staticmethod(folder_layouts.parse)
    command_to_stripe = staticmethod(folder_layouts.command_to_repeat)
    stored_file = staticmethod(file_layouts.stored_file)

    def stripe_unit(self, path: Path) -> int:
        sizes = file_layouts.stripe_sizes(path)
        return math.lcm(*sizes) if sizes else super().stripe_unit(path)

    def rooms(self, folder: Path, layout: FileLayout, file_sizes: Sequence[int]) -> list[Room]:
        return super().rooms(folder, layout, file_sizes) + quotas.rooms(folder, layout, file_sizes)


LUSTRE = Lustre(
    "Lustre", ("lustre",), page_cache_only=True, direct_bypasses_cache=True, remote=True
)
