"""Evicts the files that this node is about to read, and observes its cache around the read."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hpcckpt.ranks.world import World
from hpcckpt.records.samples import Eviction, sum_if_known
from hpcckpt.storage import page_cache
from hpcckpt.storage.filesystems.kinds import FetchCounter, kind_of
from hpcckpt.storage.filesystems.mounts import Mount

_ATTEMPTS = 3


class Probe(NamedTuple):
    """The files that a node is about to read."""

    file_bytes: int
    resident_bytes: int | None
    eviction: Eviction
    resident_before_eviction: int | None = None


class _WorkingProbes(NamedTuple):
    pages: bool
    fetches: bool


class NodeCache:
    """One node's cache. Its ranks make the same calls together."""

    def __init__(self, world: World, mount: Mount, eviction: Eviction, control: Path) -> None:
        """`control` is a small file on the same mount, on which the probes are tried."""
        self._world, self._mount, self._eviction = world, mount, eviction
        self._counts_whole_node = kind_of(mount).fetch_counter is FetchCounter.NFS_MOUNT
        self._has_own_cache = kind_of(mount).own_cache
        tried = self._try_probes(control) if world.leads_node else None
        world.wait_for_all()
        self._working: _WorkingProbes = world.on_node.bcast(tried)

    def evict_and_probe(self, own_files: Iterable[Path]) -> Probe:
        """The node's ranks share out its files, so the work does not grow with the job."""
        node, eviction = self._world.on_node, self._eviction
        files = sorted(set().union(*node.allgather(set(own_files))))
        share = files[node.rank :: node.size]
        before = self._probe(share, Eviction.NONE).resident_bytes if self._has_own_cache else None
        if eviction is Eviction.DROP_CACHES:
            dropped = node.bcast(self._world.leads_node and page_cache.drop_all())
            eviction = eviction if dropped else Eviction.FADVISE
        return self._probe(share, eviction)._replace(resident_before_eviction=before)

    def _probe(self, share: list[Path], eviction: Eviction) -> Probe:
        """Of the whole node, each of whose ranks gives its share of the files."""
        own = [_probe_file(path, eviction) for path in share]
        probes: list[Probe] = [each for part in self._world.on_node.allgather(own) for each in part]
        resident = sum_if_known(probe.resident_bytes for probe in probes)
        file_bytes = sum(probe.file_bytes for probe in probes)
        return Probe(file_bytes, resident if self._working.pages else None, eviction)

    def fetched_so_far(self) -> int | None:
        """This rank's part of the node's counter."""
        if not self._working.fetches:
            return None
        if self._counts_whole_node and not self._world.leads_node:
            return 0
        return self._read_counter()

    def fetched_since(self, before: int | None) -> int | None:
        """What the whole node has fetched since each rank's `fetched_so_far` gave `before`."""
        after = self.fetched_so_far()
        own = None if before is None or after is None else after - before
        return sum_if_known(self._world.on_node.allgather(own))

    def _read_counter(self) -> int | None:
        if self._counts_whole_node:
            return page_cache.nfs_fetched_bytes(self._mount)
        return page_cache.process_fetched_bytes()

    def _try_probes(self, control: Path) -> _WorkingProbes:
        """Sandboxes answer with constants, so a probe counts once it has told cached from not."""
        pages = fetches = False
        for _ in range(_ATTEMPTS):
            page_cache.evict(control)
            resident_after_eviction = page_cache.resident_bytes(control)
            at_start = self._read_counter()
            control.read_bytes()
            if resident_after_eviction == 0 and page_cache.resident_bytes(control):
                pages = True
            after_cold_read = self._read_counter()
            control.read_bytes()
            if after_cold_read != at_start and self._read_counter() == after_cold_read:
                fetches = True
        return _WorkingProbes(pages, fetches)


def _probe_file(path: Path, eviction: Eviction) -> Probe:
    for _ in range(_ATTEMPTS):  # A page that is briefly in use survives one attempt.
        advised = eviction is Eviction.FADVISE and page_cache.evict(path)
        resident = page_cache.resident_bytes(path)
        if not (advised and resident):
            break
    return Probe(path.stat().st_size, resident, eviction)
