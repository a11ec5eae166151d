"""Meters a node's traffic with a remote file system, by the counters of its client."""

from pathlib import Path

from hpcckpt.ranks.world import World
from hpcckpt.records.samples import Network, sum_if_known
from hpcckpt.storage import page_cache
from hpcckpt.storage.byte_ranges import FileRanges, Ranges
from hpcckpt.storage.filesystems.base import TargetCounters, Traffic
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import Mount
from hpcckpt.storage.filesystems.striping import uncounted_bytes


class TrafficMeter:
    """All of a node's ranks must make each call. Only the first reads the client's counters."""

    def __init__(self, world: World, mount: Mount) -> None:
        self._world, self._mount, self._filesystem = world, mount, kind_of(mount)
        self._counters: Traffic | None = None
        self._read_by_ranks = 0

    def lap(self) -> Traffic | None:
        """The traffic since the last lap, if known. Its `read_bytes` are other programs' alone."""
        if not self._filesystem.counts_traffic:
            return None
        node, is_leader = self._world.node_comm, self._world.is_node_leader
        before, read_before = self._counters, self._read_by_ranks
        self._counters = node.bcast(self._filesystem.traffic(self._mount) if is_leader else None)
        self._read_by_ranks = node.allreduce(page_cache.kernel_counters().get("rchar", 0))
        if not (before and self._counters):
            return None
        return between(before, self._counters, self._read_by_ranks - read_before)

    def network(self, files: FileRanges, traffic: Traffic | None) -> Network | None:
        """What a restore fetched, as it is recorded. Each rank gives its part of the files."""
        if traffic is None:
            return None
        own = sum_if_known(self._uncounted(path, files[path], traffic) for path in files)
        uncounted = sum_if_known(self._world.node_comm.allgather(own))
        if uncounted is None:
            return None
        return Network(traffic.fetched_bytes, traffic.is_exact, traffic.read_bytes, uncounted)

    def _uncounted(self, path: Path, ranges: Ranges, traffic: Traffic) -> int | None:
        """The bytes in these ranges that the counters may have missed. None if that is unknown."""
        if not self._filesystem.stripes:
            return 0
        stored = self._filesystem.stored_file(path, ranges)
        if not stored:  # A file with a copy on the node's disk has a special layout.
            return 0 if self._filesystem.is_on_node_disk(path) else None
        if traffic.is_exact and stored.bytes_by_target.keys() - traffic.targets:
            return None
        return uncounted_bytes(stored.layout, path.stat().st_size, ranges)


def between(before: Traffic, after: Traffic, read_by_ranks: int) -> Traffic | None:
    """The difference of two readings. None if the counters were cleared or replaced meanwhile."""
    if before.is_exact != after.is_exact or before.targets.keys() != after.targets.keys():
        return None
    targets = {
        index: TargetCounters(new.bytes - old.bytes, new.request_seconds - old.request_seconds)
        for index, new in after.targets.items()
        for old in [before.targets[index]]
    }
    fetched, read = after.fetched_bytes - before.fetched_bytes, after.read_bytes - before.read_bytes
    if min(fetched, read, *map(min, targets.values())) < 0:
        return None
    return Traffic(fetched, after.is_exact, max(0, read - read_by_ranks), targets)
