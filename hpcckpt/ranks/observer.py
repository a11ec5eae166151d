"""Observes a node around a timed step: its caches, its traffic, its targets and its progress."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.engines.engine import AnyEngine, Moved
from hpcckpt.ranks.cache import NodeCache, Probe
from hpcckpt.ranks.clock import Timing
from hpcckpt.ranks.placement import PriorAccess
from hpcckpt.ranks.progress import Trace, gather_progress
from hpcckpt.ranks.read_size import read_size_of_node
from hpcckpt.ranks.sampler import Sampler
from hpcckpt.ranks.step_stats import StepStats
from hpcckpt.ranks.targets import gather_targets
from hpcckpt.ranks.traffic import TrafficMeter
from hpcckpt.ranks.world import World
from hpcckpt.records.metadata import Kind
from hpcckpt.records.samples import CacheEvidence, Eviction
from hpcckpt.storage.byte_ranges import FileRanges
from hpcckpt.storage.filesystems.base import Traffic
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import mount_of
from hpcckpt.storage.filesystems.striping import uncounted_bytes

# The client's counters can replace a probe before the restore only within these two limits.
_MOST_UNCOUNTED = 0.01  # The share of a file that they miss.
_MOST_READ_BY_OTHERS = 2**20  # The bytes that other programs have read since the last step.
ListFiles = Callable[[], FileRanges]


class BeforeRestore(NamedTuple):
    path: Path
    prior: PriorAccess
    probe: Probe | None
    fetched_so_far: int | None


class Observer:
    """Takes the readings before and after each step. All ranks must make each call."""

    def __init__(
        self,
        world: World,
        folders: Sequence[Path],
        control: Path,
        eviction: Eviction,
        striping: str,
    ) -> None:
        """`control` is a small file among the checkpoints, and `striping` their folder's layout.

        A blocked call on any of `folders` counts as a wait, if it is on that file system too:
        frozen storage may hold up a record as well as a checkpoint.
        """
        mount = mount_of(control)
        self._world, self._filesystem = world, kind_of(mount)
        self._layout = self._filesystem.layout_in(striping)
        self._cache = NodeCache(world, self._filesystem, eviction, control)
        self._meter = TrafficMeter(world, mount)
        self._meter.lap()
        watched = [folder for folder in folders if mount_of(folder) == mount]
        self._sampler = Sampler(watched, world.is_node_leader)
        self.tool_timeout = 2 * self._filesystem.tool_timeout  # A call may run a tool twice.

    def close(self) -> None:
        self._sampler.stop()

    def before_save(self, engine: AnyEngine) -> None:
        self._meter.lap()
        self._start_sampling(engine)

    def after_save(self, engine: AnyEngine, path: Path, timing: Timing, moved: Moved) -> StepStats:
        own = self._with_progress("save", engine, timing, moved)
        return self._with_targets(own, self._meter.lap(), lambda: engine.ranges_written(path))

    def before_restore(self, engine: AnyEngine, path: Path, prior: PriorAccess) -> BeforeRestore:
        if not engine.spec.shares_a_file:
            prior = prior._replace(read_nearby=False)
        list_files = functools.partial(engine.ranges_to_read, path)
        is_counted = self._will_be_counted(engine, self._meter.lap())
        is_direct = engine.reads_directly
        probe = self._cache.before_restore(list_files, prior, is_direct, is_counted)
        if probe:  # What the probe has fetched is no part of the restore.
            self._meter.lap()
        self._world.barrier()
        self._start_sampling(engine)
        return BeforeRestore(path, prior, probe, self._cache.fetched_so_far())

    def after_restore(
        self, engine: AnyEngine, before: BeforeRestore, timing: Timing, moved: Moved
    ) -> StepStats:
        own = self._with_progress("restore", engine, timing, moved)
        fetched = self._cache.fetched_since(before.fetched_so_far)
        probe = before.probe or self._cache.after_restore(engine.ranges_to_read(before.path))
        # The lap follows the probe, so that it counts all that the probe has found in the cache.
        traffic, size = self._meter.lap(), read_size_of_node(self._world, engine)
        # This opens the files, which may itself copy them to the node's disk. So it comes last.
        on_node_disk = self._cache.is_on_node_disk(probe)
        network = self._meter.network(probe.share, traffic)
        evidence = CacheEvidence(
            **before.prior._asdict(),
            probed_bytes=probe.probed_bytes,
            resident_bytes=probe.resident_bytes if before.probe else None,
            needed_bytes=size.bytes,
            fetched_bytes=network.bytes if network and network.is_exact else fetched,
            eviction=probe.eviction,
            resident_before_eviction=probe.resident_before_eviction,
            least_bytes=size.least_bytes,
            probed_first=before.probe is not None,
            resident_after=None if before.probe else probe.resident_bytes,
            dropped_lookups=probe.eviction is Eviction.DROP_CACHES,
            on_node_disk=on_node_disk,
            network=network,
        )
        list_files = functools.partial(engine.ranges_to_read, before.path, scalars=False)
        return self._with_targets(own._replace(cache=evidence), traffic, list_files)

    def _start_sampling(self, engine: AnyEngine) -> None:
        """The sampler goes on between steps, since storage may stall a deletion as well."""
        self._sampler.count_of_engine = engine.bytes_so_far
        self._sampler.start()
        self._first_counters = self._sampler.sample().counters

    def _with_progress(
        self, kind: Kind, engine: AnyEngine, timing: Timing, moved: Moved
    ) -> StepStats:
        trace = Trace(self._sampler.take(), self._first_counters, self._sampler.could_see_waits())
        is_direct = moved.direct_bytes > 0 or (engine.spec.uses_o_direct and not moved.bytes)
        found = gather_progress(self._world, trace, timing.start, timing.seconds, kind, is_direct)
        return StepStats.of_rank(timing, moved)._replace(progress=found)

    def _will_be_counted(self, engine: AnyEngine, idle: Traffic | None) -> bool:
        """Whether the counters will tell what a restore fetches. `idle` is the lap before it."""
        if not (idle and idle.is_exact and idle.read_bytes <= _MOST_READ_BY_OTHERS):
            return False
        if engine.spec.shares_a_file:  # Readahead past a node's ranges would hide cached bytes.
            return False
        size = engine.written.padded_bytes // engine.spec.files_per_checkpoint(engine.written)
        is_known = bool(self._layout) or not self._filesystem.stripes
        return is_known and uncounted_bytes(self._layout, size) <= _MOST_UNCOUNTED * size

    def _with_targets(self, own: StepStats, traffic: Traffic | None, files: ListFiles) -> StepStats:
        if not self._filesystem.stripes:
            return own
        used = files() if own.moved.bytes else {}
        stored = [self._filesystem.stored_file(path, ranges) for path, ranges in used.items()]
        return own._replace(targets=gather_targets(self._world, stored, own.as_sample(), traffic))
