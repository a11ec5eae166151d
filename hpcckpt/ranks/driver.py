"""One timed save or restore. The driver owns the clock, barriers, eviction and verification."""

import ctypes
import gc
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from mpi4py import MPI
from msgspec.structs import replace

from hpcckpt import text
from hpcckpt.engines.engine import AnyEngine, Moved, PendingSave, TrainingWork, engine_class
from hpcckpt.errors import Failure
from hpcckpt.plan.estimates import CALIBRATION_STEPS, LONGEST_BASELINE_SECONDS, baseline_seconds
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.variants import Variant
from hpcckpt.ranks.clock import Clock, Timing
from hpcckpt.ranks.cores import Cores
from hpcckpt.ranks.observer import Observer
from hpcckpt.ranks.parallel_files import list_in_parallel
from hpcckpt.ranks.placement import PriorAccess
from hpcckpt.ranks.recorder import Recorder
from hpcckpt.ranks.step_stats import StepStats, step_of
from hpcckpt.ranks.training import TrainingLoop, cpu_of_the_save, no_steps_yet, summarise
from hpcckpt.ranks.watchdog import Watchdog
from hpcckpt.ranks.world import World
from hpcckpt.records.checkpoint_folder import CheckpointFolder, folder_to_read
from hpcckpt.records.metadata import Checkpoint, Kind, TrainingSteps, now
from hpcckpt.storage.stages import Stage
from hpcckpt.workload import state, values
from hpcckpt.workload.layout import Layout

_ENGINE_GRACE = 30  # Added to an engine's timeout, so that the watchdog's better message wins.
_STEP_SLACK = 3  # Training steps may take this many times as long as they should.
_CHECKPOINTS_TRACED = 10


class _Saved(NamedTuple):
    timing: Timing
    moved: Moved


@dataclass
class Driver:
    plan: Plan
    layout: Layout  # How this launch's ranks hold the state.
    world: World
    watchdog: Watchdog
    series: str
    observer: Observer
    recorder: Recorder | None  # Only rank 0 has one.
    clock: Clock = field(default_factory=Clock)

    def __post_init__(self) -> None:
        self._folder, self._cores = folder_to_read(self.plan), Cores(self.world)
        self._loops: dict[TrainingWork, TrainingLoop] = {}
        self.engines = [
            self.new_engine(variant, self.plan.write, self.layout) for variant in self.plan.variants
        ]

    def new_engine(self, variant: Variant, written: Layout, reading: Layout) -> AnyEngine:
        source, foreign = self.plan.source, {}
        if source and source.trees:
            trees = [Path(source.path, tree) for tree in source.trees]
            foreign = {"trees": trees, "is_bare": source.is_bare}
        return engine_class(variant.spec, bool(foreign))(
            spec=variant.spec,
            ranks=self.world,
            written=written,
            reading=reading,
            begin_stage=self.clock.begin_stage,
            timeout_seconds=math.ceil(self.plan.settings.timeout) + _ENGINE_GRACE,
            insist_on_direct=self.plan.settings.o_direct,
            **foreign,
        )

    def path(self, checkpoint: Checkpoint) -> Path:
        return self._folder.checkpoint(self.series, checkpoint)

    def save(self, checkpoint: Checkpoint) -> None:
        engine = self.engines[checkpoint.variant]
        self._doing("making", checkpoint, leeway=self.observer.tool_timeout)
        held = engine.prepare_save(
            state.make(engine.written, self.world.rank, self._seed(checkpoint))
        )
        self.observer.before_save(engine)

        training = None
        if loop := self._loop_for(engine):
            start_time, (timing, moved), training = self._save_while_training(
                checkpoint, held, loop
            )
        else:
            self._doing("saving", checkpoint)
            start_time = self._start_clock(Stage.COPY)
            timing, moved = self._finish(self._begin(checkpoint, held))
        self.world.barrier()  # So that no rank's next task takes CPU or disk from a slower rank.
        self._doing("listing the files of", checkpoint, leeway=self.observer.tool_timeout)
        stats = self.observer.after_save(engine, self.path(checkpoint), timing, moved)
        files, name_patterns = list_in_parallel(self.world, self.path(checkpoint))
        if self.world.rank == 0:
            CheckpointFolder(self.plan).list_files(self.path(checkpoint), name_patterns)
        self._record("save", checkpoint, start_time, stats, training=training, files=files)

    def _begin(self, checkpoint: Checkpoint, held: object) -> PendingSave:
        pending = self.engines[checkpoint.variant].begin_save(self.path(checkpoint), held)
        if pending.in_background:
            self.clock.unblock()
        return pending

    def _finish(self, pending: PendingSave) -> _Saved:
        moved = pending.wait()
        return _Saved(self._stop_clock(), moved)

    def _loop_for(self, engine: AnyEngine) -> TrainingLoop | None:
        work, settings = engine.training_work, self.plan.settings
        if not (work and settings.train_step):
            return None
        if work not in self._loops:
            limit = settings.timeout + _STEP_SLACK * CALIBRATION_STEPS * settings.train_step
            self.watchdog.begin_task("calibrating the training step", limit)
            self._loops[work] = TrainingLoop(self.world, work, settings.train_step)
        return self._loops[work]

    def _save_while_training(
        self, checkpoint: Checkpoint, held: object, loop: TrainingLoop
    ) -> tuple[datetime, _Saved, TrainingSteps]:
        leeway = _STEP_SLACK * baseline_seconds(self.plan)
        self._doing("training before", checkpoint, leeway=leeway)
        before = loop.undisturbed()

        self._doing("saving", checkpoint, leeway=_STEP_SLACK * self.plan.settings.train_step)
        start_time, start = self._start_clock(Stage.COPY), no_steps_yet()
        pending = self._begin(checkpoint, held)
        waiter = ThreadPoolExecutor(1, thread_name_prefix="hpcckpt-wait")
        finishing = waiter.submit(self._finish, pending)
        waiter.shutdown(wait=False)
        if not pending.in_background:
            finishing.result()
        # `result` raises a failed save's error at once; the other ranks might never be done.
        through = loop.until(lambda: finishing.done() and bool(finishing.result()), since=start)

        leeway += _STEP_SLACK * LONGEST_BASELINE_SECONDS
        self._doing("training after", checkpoint, leeway=leeway)
        after = loop.undisturbed(loop.baseline_steps_after(through))
        timing, moved = finishing.result()
        if pending.in_background:
            timing = timing._replace(cpu_seconds=cpu_of_the_save(before, through, after))
        training = summarise(before, through, after, checkpoint.number <= _CHECKPOINTS_TRACED)
        return start_time, _Saved(timing, moved), training

    def restore(self, checkpoint: Checkpoint, prior: PriorAccess) -> None:
        engine, path = self.engines[checkpoint.variant], self.path(checkpoint)
        self._doing("preparing to restore", checkpoint)
        target = engine.prepare_restore()
        self._doing("evicting", checkpoint, reads=True, leeway=self.observer.tool_timeout)
        before = self.observer.before_restore(engine, path, prior)

        self._doing("restoring", checkpoint, reads=True)
        start_time = self._start_clock(Stage.TRANSFER)
        restored = engine.restore(path, target)
        timing = self._stop_clock()
        self.world.barrier()
        self._doing("probing", checkpoint, reads=True, leeway=self.observer.tool_timeout)
        stats = self.observer.after_restore(engine, before, timing, restored.moved)

        self._doing("verifying", checkpoint)
        if self.plan.reads_foreign_checkpoint:
            absent = self.world.comm.reduce(engine.absent_chunks(), MPI.BOR) or ()
            self._record("restore", checkpoint, start_time, stats, absent_chunks=len(absent))
            return
        rank, seed = self.world.rank, self._seed(checkpoint)
        wrong = state.wrong_leaves(restored.shards, engine.written, engine.reading, rank, seed)
        self.world.barrier()
        first_wrong_rank = self.world.comm.allreduce(rank if wrong else self.world.size, MPI.MIN)
        verified = first_wrong_rank == self.world.size
        self._record("restore", checkpoint, start_time, stats, verified=verified)
        if rank == first_wrong_rank:
            raise Failure(
                f"{path} was restored with wrong bytes in {text.some(wrong)}, on rank {rank} "
                f"({self.world.node.host}). The files are kept; check the storage."
            )
        self.world.barrier()

    def _doing(
        self, verb: str, checkpoint: Checkpoint, reads: bool = False, leeway: float = 0
    ) -> None:
        name = self.plan.variants[checkpoint.variant].name
        self.watchdog.begin_task(
            f"{verb} checkpoint {checkpoint.number} ({name})",
            self.plan.settings.timeout + leeway,
            reading=checkpoint if reads else None,
        )

    def _seed(self, checkpoint: Checkpoint) -> int:
        source, run_id, variant = self.plan.source, self.plan.run_id, checkpoint.variant
        if source:
            run_id, variant = source.run_id, source.variants[variant]
        return values.seed_of(run_id, self.series, variant, checkpoint.number)

    def _start_clock(self, first_stage: Stage) -> datetime:
        self.world.barrier()
        self._core_times_at_start = self._cores.times()
        self.world.spinning_barrier()
        start_time = now()
        self.clock.start(first_stage)
        return start_time

    def _stop_clock(self) -> Timing:
        timing = self.clock.stop()
        busy_share = self._cores.times().busy_share_since(self._core_times_at_start)
        return timing._replace(cores=self._cores.count, busy_share=busy_share)

    def _record(
        self,
        kind: Kind,
        checkpoint: Checkpoint,
        start_time: datetime,
        own: StepStats,
        **more_fields: object,
    ) -> None:
        self._doing("recording", checkpoint)
        nodes = self.world.gather_by_node(own, StepStats.combine)
        if self.recorder:
            nbytes = self.plan.bytes_per_checkpoint
            step = replace(step_of(kind, checkpoint, start_time, nbytes, nodes), **more_fields)
            self.recorder.add(step, [node.as_sample() for node in nodes])
        self.world.barrier()


def release_memory() -> None:
    """Frees the last step's state. A rank that held several would exceed its planned memory."""
    gc.collect()  # Engines leave arrays in reference cycles.
    # glibc keeps freed memory in each thread's arena: after stock Orbax, as much as a whole state.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
