"""Evicts the files that this node is about to read, and observes its caches around the read.

Opening a file pays for its lookup, its locks and its layout, which a restarted job has yet to pay
for. So the probes come after the restore wherever they can prove as much there.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hpcckpt.ranks.placement import PriorAccess
from hpcckpt.ranks.read_size import ReadSize
from hpcckpt.ranks.world import World
from hpcckpt.records.samples import CacheEvidence, Eviction, Network, sum_if_known
from hpcckpt.storage import page_cache
from hpcckpt.storage.byte_ranges import FileRanges, Ranges, bytes_within, union
from hpcckpt.storage.filesystems.base import FileSystem, Traffic
from hpcckpt.storage.filesystems.striping import uncounted_bytes

_ATTEMPTS = 3
_QUIET = 2**20  # Other programs that read more than this between two laps would blur the count.


class Probe(NamedTuple):
    """The bytes that a node reads."""

    share: FileRanges  # The files that this rank probes, so the work does not grow with the job.
    probed_bytes: int
    resident_bytes: int | None
    eviction: Eviction
    resident_before_eviction: int | None = None


class _WorkingProbes(NamedTuple):
    pages: bool
    fetches: bool


def counts_own_read(traffic: Traffic | None) -> bool:
    """Whether the node's counters promise to tell what the next restore fetches."""
    return traffic is not None and traffic.is_exact and traffic.read_bytes <= _QUIET


def can_probe_afterwards(
    filesystem: FileSystem,
    prior: PriorAccess,
    is_direct: bool,
    is_counted: bool,
    sees_pages: bool,
) -> bool:
    if prior.wrote or prior.read_before or not filesystem.remote:
        return False
    if is_direct and filesystem.direct_bypasses_cache:
        return True
    # What is cached afterwards, less what came over the network, was cached before. A node that
    # took part in the write may have read the files' indexes, which must be evicted.
    return not prior.took_part and (is_counted or not sees_pages)


class NodeCache:
    """One node's cache. Its ranks make the same calls together."""

    def __init__(
        self, world: World, filesystem: FileSystem, eviction: Eviction, control: Path
    ) -> None:
        """`control` is a small file on the same mount, on which the probes are tried."""
        self._world, self._eviction, self.filesystem = world, eviction, filesystem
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
        """Evicts and probes. None where that can wait until after the restore."""
        facts = (self.filesystem, prior, is_direct, is_counted, self._working.pages)
        if can_probe_afterwards(*facts):
            self._has_dropped = self._drop_all() is Eviction.DROP_CACHES  # It opens no file.
            return None
        share, own_cache = self._share_out(list_files()), self.filesystem.own_cache
        before = self._probe(share, Eviction.NONE).resident_bytes if own_cache else None
        eviction = self._drop_all()
        probe = self._probe(share, eviction)._replace(resident_before_eviction=before)
        if eviction is Eviction.DROP_CACHES:  # The probe has looked the files up again.
            self._drop_all()
        return probe

    def probe(self, own_files: FileRanges) -> Probe:
        """After a restore for which `before_restore` gave None."""
        probe = self._probe(self._share_out(own_files), Eviction.NONE)
        return probe._replace(eviction=Eviction.DROP_CACHES) if self._has_dropped else probe

    def fetched_so_far(self) -> int | None:
        """By this rank. Nothing is fetched through the block layer from a remote file system."""
        is_counted = self._working.fetches and not self.filesystem.remote
        return page_cache.process_fetched_bytes() if is_counted else None

    def fetched_since(self, before: int | None) -> int | None:
        """What the node's ranks have fetched since each one's `fetched_so_far` gave `before`."""
        after = self.fetched_so_far()
        own = None if before is None or after is None else after - before
        return sum_if_known(self._world.node_comm.allgather(own))

    def evidence(
        self,
        probe: Probe,
        probed_first: bool,
        prior: PriorAccess,
        needed: ReadSize,
        fetched: int | None,
        traffic: Traffic | None,
    ) -> CacheEvidence:
        """After the restore, since opening a file may itself copy it to the node's disk."""
        own = [self.filesystem.is_on_node_disk(path) for path in probe.share]
        held = set().union(*self._world.node_comm.allgather(set(own)))
        network = self._network(probe.share, traffic)
        return CacheEvidence(
            probed_bytes=probe.probed_bytes,
            resident_bytes=probe.resident_bytes if probed_first else None,
            needed_bytes=needed.bytes,
            fetched_bytes=network.bytes if network and network.is_exact else fetched,
            eviction=probe.eviction,
            wrote=prior.wrote,
            read_before=prior.read_before,
            resident_before_eviction=probe.resident_before_eviction,
            least_bytes=needed.least_bytes,
            probed_first=probed_first,
            resident_after=None if probed_first else probe.resident_bytes,
            took_part=prior.took_part,
            dropped_lookups=probe.eviction is Eviction.DROP_CACHES,
            on_node_disk=True if True in held else None if None in held else False,
            network=network,
            read_nearby=prior.read_nearby,
        )

    def _network(self, share: FileRanges, traffic: Traffic | None) -> Network | None:
        if traffic is None:
            return None
        own = sum_if_known(self._uncounted(path, share[path], traffic) for path in share)
        uncounted = sum_if_known(self._world.node_comm.allgather(own))
        if uncounted is None:
            return None
        return Network(traffic.fetched_bytes, traffic.is_exact, traffic.read_bytes, uncounted)

    def _uncounted(self, path: Path, ranges: Ranges, traffic: Traffic) -> int | None:
        if not self.filesystem.stripes:
            return 0
        stored = self.filesystem.stored_file(path, ranges)
        if not stored:  # A copy on the node's disk makes the layout one of its own kind.
            return 0 if self.filesystem.is_on_node_disk(path) else None
        if traffic.is_exact and stored.bytes_by_target.keys() - traffic.targets:
            return None
        return uncounted_bytes(stored.layout, path.stat().st_size, ranges)

    def _drop_all(self) -> Eviction:
        """If that was asked for. Returns the kind of eviction that this node can do."""
        if self._eviction is not Eviction.DROP_CACHES:
            return self._eviction
        dropped = self._world.node_comm.bcast(self._world.is_node_leader and page_cache.drop_all())
        return Eviction.DROP_CACHES if dropped else Eviction.FADVISE

    def _share_out(self, own_files: FileRanges) -> FileRanges:
        node = self._world.node_comm
        return dict(list(union(node.allgather(own_files)).items())[node.rank :: node.size])

    def _probe(self, share: FileRanges, eviction: Eviction) -> Probe:
        """Of the whole node, each of whose ranks gives its share of the files."""
        own = [_probe_file(path, ranges, eviction) for path, ranges in share.items()]
        files = [each for part in self._world.node_comm.allgather(own) for each in part]
        resident = sum_if_known(resident for _, resident in files) if self._working.pages else None
        return Probe(share, sum(size for size, _ in files), resident, eviction)


def _try_probes(control: Path) -> _WorkingProbes:
    """Sandboxes answer with constants, so a probe counts once it has told cached from not."""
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
    """The bytes in those ranges, and how many of them are resident.

    The whole file is evicted, since the kernel keeps a large page that reaches out of a range.
    """
    for _ in range(_ATTEMPTS):  # A page that is briefly in use survives one attempt.
        advised = eviction is Eviction.FADVISE and page_cache.evict(path)
        resident = page_cache.resident_bytes(path, ranges)
        if not (advised and resident):
            break
    return bytes_within(ranges, range(path.stat().st_size)), resident
