"""One timed save or restore. The driver owns the clock, barriers, eviction and verification."""

import gc
import math
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from mpi4py import MPI

from hpcckpt import text
from hpcckpt.engines.engine import AnyEngine, engine_class
from hpcckpt.errors import Failure
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.variants import Variant
from hpcckpt.ranks.cache import NodeCache
from hpcckpt.ranks.clock import Clock
from hpcckpt.ranks.figures import Figures, step_of
from hpcckpt.ranks.guard import Guard
from hpcckpt.ranks.placement import Familiarity
from hpcckpt.ranks.recorder import Recorder
from hpcckpt.ranks.world import World
from hpcckpt.records.folder import CheckpointFolder
from hpcckpt.records.metadata import Checkpoint, Kind, now
from hpcckpt.records.samples import CacheEvidence
from hpcckpt.storage.boxes import extent, overlap, whole
from hpcckpt.storage.stages import Stage
from hpcckpt.workload import state, values
from hpcckpt.workload.layout import Layout
from hpcckpt.workload.models import ITEM_SIZES

_ENGINE_PATIENCE = 30  # So that the guard, whose message says more, gives up first.


@dataclass
class Driver:
    plan: Plan
    layout: Layout  # Of this launch.
    world: World
    guard: Guard
    folder: CheckpointFolder
    series: str
    cache: NodeCache
    recorder: Recorder | None  # Only rank 0 has one.
    clock: Clock = field(default_factory=Clock)

    def __post_init__(self) -> None:
        self.engines = [
            self.new_engine(variant, self.plan.write, self.layout) for variant in self.plan.variants
        ]

    def new_engine(self, variant: Variant, written: Layout, reading: Layout) -> AnyEngine:
        return engine_class(variant.spec)(
            spec=variant.spec,
            ranks=self.world,
            written=written,
            reading=reading,
            begin_stage=self.clock.begin_stage,
            timeout_seconds=math.ceil(self.plan.settings.timeout) + _ENGINE_PATIENCE,
            insist_on_direct=self.plan.settings.o_direct,
        )

    def path(self, checkpoint: Checkpoint) -> Path:
        return self.folder.checkpoint(self.series, checkpoint)

    def save(self, checkpoint: Checkpoint) -> None:
        engine = self.engines[checkpoint.variant]
        self._doing("making", checkpoint)
        held = engine.prepare_save(
            state.make(engine.written, self.world.rank, self._seed(checkpoint))
        )

        self._doing("saving", checkpoint)
        start_time = self._start_clock(Stage.COPY)
        pending = engine.begin_save(self.path(checkpoint), held)
        if pending.in_background:
            self.clock.unblock()
        moved = pending.wait()
        timing = self.clock.stop()
        self.world.wait_for_all()  # No rank's next task takes CPU or disk from a slower one.
        self._record("save", checkpoint, start_time, Figures.of_rank(timing, moved, None))

    def restore(self, checkpoint: Checkpoint, familiarity: Familiarity) -> None:
        engine, path = self.engines[checkpoint.variant], self.path(checkpoint)
        self._doing("preparing to restore", checkpoint)
        target = engine.prepare_restore()
        self._doing("evicting", checkpoint, reads=True)
        probe = self.cache.evict_and_probe(engine.files_to_read(path))

        self._doing("restoring", checkpoint, reads=True)
        self.world.wait_for_all()
        fetched_before = self.cache.fetched_so_far()
        start_time = self._start_clock(Stage.TRANSFER)
        restored = engine.restore(path, target)
        timing = self.clock.stop()
        self.world.wait_for_all()
        cache = CacheEvidence(
            probed_bytes=probe.file_bytes,
            resident_bytes=probe.resident_bytes,
            needed_bytes=self._needed_by_node(engine),
            fetched_bytes=self.cache.fetched_since(fetched_before),
            eviction=probe.eviction,
            wrote=familiarity.wrote,
            read_before=familiarity.read_before,
        )

        self._doing("verifying", checkpoint)
        rank, seed = self.world.rank, self._seed(checkpoint)
        wrong = state.wrong_leaves(restored.shards, engine.written, engine.reading, rank, seed)
        self.world.wait_for_all()
        first_wrong_rank = self.world.comm.allreduce(rank if wrong else self.world.size, MPI.MIN)
        figures = Figures.of_rank(timing, restored.moved, cache)
        verified = first_wrong_rank == self.world.size
        self._record("restore", checkpoint, start_time, figures, verified)
        if rank == first_wrong_rank:
            raise Failure(
                f"{path} was restored with wrong bytes in {text.some(wrong)}, on rank {rank} "
                f"({self.world.node.host}). The files are kept; check the storage."
            )
        self.world.wait_for_all()

    def _doing(self, verb: str, checkpoint: Checkpoint, reads: bool = False) -> None:
        name = self.plan.variants[checkpoint.variant].name
        self.guard.doing(
            f"{verb} checkpoint {checkpoint.number} ({name})",
            self.plan.settings.timeout,
            reading=checkpoint if reads else None,
        )

    def _seed(self, checkpoint: Checkpoint) -> int:
        return values.seed_of(self.plan.run_id, self.series, checkpoint.variant, checkpoint.number)

    def _start_clock(self, first_stage: Stage) -> datetime:
        self.world.start_together()
        start_time = now()
        self.clock.start(first_stage)
        return start_time

    def _needed_by_node(self, engine: AnyEngine) -> int:
        own = state.places(engine.reading, self.world.rank) if engine.reads_files else []
        needed = 0
        for place in set().union(*self.world.on_node.allgather(set(own))):
            leaf = engine.written.leaves[place.leaf]
            if (stored := overlap(place.box, whole(leaf.shape))) is not None:
                needed += math.prod(extent(stored)) * ITEM_SIZES[leaf.dtype]
        return needed

    def _record(
        self,
        kind: Kind,
        checkpoint: Checkpoint,
        start_time: datetime,
        own: Figures,
        verified: bool | None = None,
    ) -> None:
        nodes = self.world.by_node(own, Figures.combine)
        if self.recorder:
            nbytes = self.plan.bytes_per_checkpoint
            step = step_of(kind, checkpoint, start_time, nbytes, nodes, verified)
            self.recorder.add(step, [node.as_sample() for node in nodes])
        self.world.wait_for_all()


def release_memory() -> None:
    """Engines leave arrays in reference cycles; uncollected, a rank would hold several states."""
    gc.collect()
