"""Evicts the files that this node is about to read, and probes its page cache for them.

Opening a file pays for its lookup, its locks and its layout, which a restarted job has yet to pay
for. So the probes come after the restore wherever they can prove as much there.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hpcckpt.ranks.placement import PriorAccess
from hpcckpt.ranks.world import World
from hpcckpt.records.samples import Eviction, sum_if_known
from hpcckpt.storage import page_cache
from hpcckpt.storage.byte_ranges import FileRanges, Ranges, bytes_within, union
from hpcckpt.storage.filesystems.base import FileSystem

_ATTEMPTS = 3


class Probe(NamedTuple):
    """How much of what a node reads was found in its page cache."""

    share: FileRanges  # The files that this rank has probed. The node's ranks share them out.
    probed_bytes: int
    resident_bytes: int | None
    eviction: Eviction
    resident_before_eviction: int | None = None


class _WorkingProbes(NamedTuple):
    """Which of the two probes have told a cached file from an evicted one on this node."""

    pages: bool
    fetches: bool


def can_probe_afterwards(
    filesystem: FileSystem,
    prior: PriorAccess,
    is_direct: bool,
    is_counted: bool,
    sees_pages: bool,
) -> bool:
    """Whether the read can be proved cold without opening its files before the clock starts."""
    if prior.wrote or prior.read_before or not filesystem.remote:
        return False
    if is_direct and filesystem.direct_bypasses_cache:
        return True
    # What is cached afterwards, less what came over the network, was cached before. A node that
    # took part in the write may have read the files' indexes, which must be evicted.
    return not prior.took_part and (is_counted or not sees_pages)


class NodeCache:
    """One node's page cache. All of the node's ranks must make each call."""

    def __init__(
        self, world: World, filesystem: FileSystem, eviction: Eviction, control: Path
    ) -> None:
        """`control` is a small file on the same mount, on which the probes are tried."""
        self._world, self._eviction, self._filesystem = world, eviction, filesystem
        self._has_dropped = False
        tried = _try_probes(control) if world.is_node_leader else None
        world.barrier()
        self._working: _WorkingProbes = world.node_comm.bcast(tried)

    def before_restore(
        self,
        list_files: Callable[[], FileRanges],
        prior: PriorAccess,
        is_direct: bool,
        is_counted: bool,
    ) -> Probe | None:
        """Evicts and probes. Returns None where the probe can wait until after the restore."""
        facts = (self._filesystem, prior, is_direct, is_counted, self._working.pages)
        if can_probe_afterwards(*facts):
            self._has_dropped = self._drop_all() is Eviction.DROP_CACHES  # It opens no file.
            return None
        share, own_cache = self._share_out(list_files()), self._filesystem.own_cache
        before = self._probe(share, Eviction.NONE).resident_bytes if own_cache else None
        eviction = self._drop_all()
        probe = self._probe(share, eviction)._replace(resident_before_eviction=before)
        if eviction is Eviction.DROP_CACHES:  # The probe has looked the files up again.
            self._drop_all()
        return probe

    def after_restore(self, own_files: FileRanges) -> Probe:
        """Probes, if `before_restore` has returned None."""
        probe = self._probe(self._share_out(own_files), Eviction.NONE)
        return probe._replace(eviction=Eviction.DROP_CACHES) if self._has_dropped else probe

    def fetched_so_far(self) -> int | None:
        """What this rank has fetched from a local disk. None on a remote file system."""
        is_counted = self._working.fetches and not self._filesystem.remote
        return page_cache.process_fetched_bytes() if is_counted else None

    def fetched_since(self, before: int | None) -> int | None:
        """What the node's ranks have fetched since each one's `fetched_so_far` gave `before`."""
        after = self.fetched_so_far()
        own = None if before is None or after is None else after - before
        return sum_if_known(self._world.node_comm.allgather(own))

    def is_on_node_disk(self, probe: Probe) -> bool | None:
        """Whether the client keeps any of the files on a disk of its own. None if unknown."""
        own = {self._filesystem.is_on_node_disk(path) for path in probe.share}
        answers = set().union(*self._world.node_comm.allgather(own))
        return True if True in answers else None if None in answers else False

    def _drop_all(self) -> Eviction:
        """Drops the node's caches, if that was asked for. Returns the eviction that applies."""
        if self._eviction is not Eviction.DROP_CACHES:
            return self._eviction
        dropped = self._world.node_comm.bcast(self._world.is_node_leader and page_cache.drop_all())
        return Eviction.DROP_CACHES if dropped else Eviction.FADVISE

    def _share_out(self, own_files: FileRanges) -> FileRanges:
        node = self._world.node_comm
        return dict(list(union(node.allgather(own_files)).items())[node.rank :: node.size])

    def _probe(self, share: FileRanges, eviction: Eviction) -> Probe:
        """Each rank evicts and probes its share of the files. Returns the node's totals."""
        own = [_probe_file(path, ranges, eviction) for path, ranges in share.items()]
        files = [each for part in self._world.node_comm.allgather(own) for each in part]
        resident = sum_if_known(resident for _, resident in files) if self._working.pages else None
        return Probe(share, sum(size for size, _ in files), resident, eviction)


def _try_probes(control: Path) -> _WorkingProbes:
    """Sandboxes answer with constants, so each probe must first tell cached from evicted."""
    pages = fetches = False
    for _ in range(_ATTEMPTS):
        page_cache.evict(control)
        resident_after_eviction = page_cache.resident_bytes(control)
        at_start = page_cache.process_fetched_bytes()
        control.read_bytes()
        if resident_after_eviction == 0 and page_cache.resident_bytes(control):
            pages = True
        after_cold_read = page_cache.process_fetched_bytes()
        control.read_bytes()
        if after_cold_read != at_start and page_cache.process_fetched_bytes() == after_cold_read:
            fetches = True
    return _WorkingProbes(pages, fetches)


def _probe_file(path: Path, ranges: Ranges, eviction: Eviction) -> tuple[int, int | None]:
    """Returns the bytes in those ranges, and how many of them are resident.

    The whole file is evicted, since the kernel keeps a large page that reaches out of a range.
    """
    for _ in range(_ATTEMPTS):  # A page that is briefly in use survives one attempt.
        advised = eviction is Eviction.FADVISE and page_cache.evict(path)
        resident = page_cache.resident_bytes(path, ranges)
        if not (advised and resident):
            break
    return bytes_within(ranges, range(path.stat().st_size)), resident
