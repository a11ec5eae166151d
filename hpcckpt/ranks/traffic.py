"""A node's traffic with a remote file system, by the counters of its client."""

from typing import NamedTuple

from hpcckpt.ranks.world import World
from hpcckpt.storage import page_cache
from hpcckpt.storage.filesystems.base import TargetCounters, Traffic
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import Mount


class _Reading(NamedTuple):
    counters: Traffic | None
    read_by_ranks: int


class TrafficMeter:
    """A node's ranks make the same calls together, and only its first reads the counters."""

    def __init__(self, world: World, mount: Mount) -> None:
        self._world, self._mount, self._filesystem = world, mount, kind_of(mount)
        self._last = _Reading(None, 0)

    def lap(self) -> Traffic | None:
        """Since the last lap, if that is known. Its `read_bytes` are those of other programs."""
        if not self._filesystem.counts_traffic:
            return None
        node = self._world.node_comm
        counters = self._filesystem.traffic(self._mount) if self._world.is_node_leader else None
        now = _Reading(node.bcast(counters), sum(node.allgather(page_cache.process_read_bytes())))
        before, self._last = self._last, now
        if not (before.counters and now.counters):
            return None
        return between(before.counters, now.counters, now.read_by_ranks - before.read_by_ranks)


def between(before: Traffic, after: Traffic, read_by_ranks: int) -> Traffic | None:
    """None if the counters were cleared meanwhile, or are not the same ones."""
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
