"""What a node looks at around a timed step: its caches, traffic, targets and progress."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.engines.engine import AnyEngine, Moved
from hpcckpt.ranks.cache import NodeCache, Probe, counts_own_read
from hpcckpt.ranks.clock import Timing
from hpcckpt.ranks.placement import PriorAccess
from hpcckpt.ranks.progress import Trace, gather
from hpcckpt.ranks.read_size import read_size_of_node
from hpcckpt.ranks.sampler import Sampler
from hpcckpt.ranks.step_stats import StepStats
from hpcckpt.ranks.targets import survey
from hpcckpt.ranks.traffic import TrafficMeter
from hpcckpt.ranks.world import World
from hpcckpt.records.metadata import Kind
from hpcckpt.records.samples import Eviction
from hpcckpt.storage.byte_ranges import FileRanges
from hpcckpt.storage.filesystems.base import Traffic
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import mount_of
from hpcckpt.storage.filesystems.striping import uncounted_bytes

_MOST_UNCOUNTED = 0.01  # Of a file, for the counters to stand in for a probe before the restore.
ListFiles = Callable[[], FileRanges]


class BeforeRestore(NamedTuple):
    list_files: ListFiles
    prior: PriorAccess
    probe: Probe | None
    fetched_so_far: int | None


class Observer:
    """All ranks make the same calls together, outside the clock."""

    def __init__(
        self,
        world: World,
        folders: Sequence[Path],
        control: Path,
        eviction: Eviction,
        striping: str,
    ) -> None:
        """`control` is a small file among the checkpoints, and `striping` their folder's layout.

        Calls on `folders` count as waits, if they are on its file system. A freeze may as well
        hold up the writing of a record.
        """
        mount = mount_of(control)
        self._world, self._filesystem = world, kind_of(mount)
        self._layout = self._filesystem.layout_in(striping)
        self._cache = NodeCache(world, self._filesystem, eviction, control)
        self._meter = TrafficMeter(world, mount)
        self._meter.lap()
        self._sampler = Sampler(
            [each for each in folders if mount_of(each) == mount], world.is_node_leader
        )
        self.tool_timeout = 2 * self._filesystem.tool_timeout  # What a call may wait for tools.

    def close(self) -> None:
        self._sampler.stop()

    def before_save(self, engine: AnyEngine) -> None:
        self._meter.lap()
        self._follow(engine)

    def after_save(self, engine: AnyEngine, path: Path, timing: Timing, moved: Moved) -> StepStats:
        own = self._with_progress("save", engine, timing, moved)
        # In the write job, the bytes that a rank would read are those that it has written.
        return self._with_targets(own, self._meter.lap(), lambda: engine.ranges_to_read(path))

    def before_restore(self, engine: AnyEngine, path: Path, prior: PriorAccess) -> BeforeRestore:
        if not engine.spec.shares_a_file:
            prior = prior._replace(read_nearby=False)
        list_files = functools.cache(lambda: engine.ranges_to_read(path))
        is_counted = counts_own_read(self._meter.lap()) and self._shows_in_counters(engine)
        is_direct = engine.reads_directly
        probe = self._cache.before_restore(list_files, prior, is_direct, is_counted)
        if probe:  # What it has fetched is no part of the restore.
            self._meter.lap()
        self._world.barrier()
        self._follow(engine)
        return BeforeRestore(list_files, prior, probe, self._cache.fetched_so_far())

    def after_restore(
        self, engine: AnyEngine, before: BeforeRestore, timing: Timing, moved: Moved
    ) -> StepStats:
        own = self._with_progress("restore", engine, timing, moved)
        fetched = self._cache.fetched_since(before.fetched_so_far)
        probe = before.probe or self._cache.probe(before.list_files())
        # Only now, so that all that the probe has found in the cache has been counted.
        traffic, needed = self._meter.lap(), read_size_of_node(self._world, engine)
        evidence = self._cache.evidence(
            probe, before.probe is not None, before.prior, needed, fetched, traffic
        )
        return self._with_targets(own._replace(cache=evidence), traffic, before.list_files)

    def _follow(self, engine: AnyEngine) -> None:
        """The sampler goes on between steps, since storage may stall a deletion as well."""
        self._sampler.count_of_engine = engine.bytes_so_far
        self._sampler.start()
        self._first_counters = self._sampler.sample().counters

    def _with_progress(
        self, kind: Kind, engine: AnyEngine, timing: Timing, moved: Moved
    ) -> StepStats:
        trace = Trace(
            self._sampler.take(), self._first_counters, self._sampler.take_whether_it_saw_waits()
        )
        is_direct = moved.direct_bytes > 0 or (engine.spec.uses_o_direct and not moved.bytes)
        found = gather(self._world, trace, timing.start, timing.seconds, kind, is_direct)
        return StepStats.of_rank(timing, moved)._replace(progress=found)

    def _shows_in_counters(self, engine: AnyEngine) -> bool:
        """Whether the bytes of files of the size that it writes do."""
        if engine.spec.shares_a_file:  # Readahead past a node's ranges would hide cached bytes.
            return False
        written = engine.written
        size = written.padded_bytes // engine.spec.files_per_checkpoint(written)
        is_known = bool(self._layout) or not self._filesystem.stripes
        return is_known and uncounted_bytes(self._layout, size) <= _MOST_UNCOUNTED * size

    def _with_targets(self, own: StepStats, traffic: Traffic | None, files: ListFiles) -> StepStats:
        if not self._filesystem.stripes:
            return own
        used = files() if own.moved.bytes else {}
        stored = [self._filesystem.stored_file(path, ranges) for path, ranges in used.items()]
        return own._replace(targets=survey(self._world, stored, own.as_sample(), traffic))
