"""One timed save or restore. The driver owns clocks, barriers, eviction and verification."""

import gc
import math
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from mpi4py import MPI

from hpcckpt import text
from hpcckpt.errors import Failure
from hpcckpt.plan.plan import Plan
from hpcckpt.ranks.cache import NodeCache
from hpcckpt.ranks.engines import Engine, Moved
from hpcckpt.ranks.guard import Guard
from hpcckpt.ranks.placement import History
from hpcckpt.ranks.recorder import Recorder
from hpcckpt.ranks.world import World
from hpcckpt.records.folder import CheckpointFolder
from hpcckpt.records.metadata import BLIND, Checkpoint, Kind, Samples, Step, now
from hpcckpt.storage.boxes import extent, overlap, whole
from hpcckpt.workload import state, values
from hpcckpt.workload.models import ITEM_SIZES


class Timing(NamedTuple):
    start_time: datetime
    seconds: float
    blocking_seconds: float
    own_seconds: float
    cpu_seconds: float
    moved: Moved


@dataclass
class Driver:
    plan: Plan
    world: World
    guard: Guard
    folder: CheckpointFolder
    series: str
    engines: list[Engine]
    cache: NodeCache
    recorder: Recorder | None  # On rank 0.

    def path(self, variant: int, number: int) -> Path:
        return self.folder.checkpoint(self.series, variant, number)

    def save(self, variant: int, number: int) -> None:
        engine = self.engines[variant]
        self._doing("making", variant, number)
        staged = engine.stage(
            state.make(engine.written, self.world.rank, self._seed(variant, number))
        )
        self._doing("saving", variant, number)
        timing = self._timed(lambda: engine.save(self.path(variant, number), staged))
        self._record("save", variant, number, timing, {})

    def restore(self, variant: int, number: int, history: History) -> None:
        engine, path = self.engines[variant], self.path(variant, number)
        self._doing("evicting", variant, number)
        engine.prepare_restore()
        before = self.cache.prepare(engine.files(path))

        self._doing("restoring", variant, number)
        self.world.wait_for_all()
        first = self.cache.fetched_so_far()
        timing = self._timed(lambda: engine.restore(path))
        last = self.cache.fetched_so_far()
        parts = self.world.on_node.allgather(
            None if first is None or last is None else last - first
        )

        self._doing("verifying", variant, number)
        rank, seed = self.world.rank, self._seed(variant, number)
        wrong = state.wrong_leaves(engine.restored(), engine.written, engine.reading, rank, seed)
        self.world.wait_for_all()
        witness = self.world.comm.allreduce(rank if wrong else self.world.size, MPI.MIN)
        verified = witness == self.world.size
        seen = {
            **before._asdict(),
            **history._asdict(),
            "needed": self._needed_by_node(engine),
            "fetched": BLIND if None in parts else sum(parts),
        }
        self._record("restore", variant, number, timing, seen, verified)
        if rank == witness:
            raise Failure(
                f"{path} was restored with wrong bytes in {text.some(wrong)}, on rank {rank} "
                f"({self.world.node.host}). The files are kept; check the storage."
            )
        self.world.wait_for_all()

    def _doing(self, verb: str, variant: int, number: int) -> None:
        name = self.plan.variants[variant].name
        reading = Checkpoint(variant, number) if verb in ("evicting", "restoring") else None
        self.guard.doing(
            f"{verb} checkpoint {number} ({name})", self.plan.settings.timeout, reading
        )

    def _seed(self, variant: int, number: int) -> int:
        return values.seed_of(self.plan.run_id, self.series, variant, number)

    def _timed(self, work: Callable[[], Moved]) -> Timing:
        self.world.start_together()
        start_time, cpu, start = now(), time.process_time(), time.perf_counter()
        moved = work()
        end, cpu = time.perf_counter(), time.process_time() - cpu
        self.world.wait_for_all()  # No rank's next task takes CPU or disk from a slower one.
        blocking, own = ((at or end) - start for at in (moved.returned_at, moved.own_done_at))
        return Timing(start_time, end - start, blocking, own, cpu, moved)

    def _needed_by_node(self, engine: Engine) -> int:
        own = state.places(engine.reading, self.world.rank) if engine.reads_files else []
        needed = 0
        for index, box in set().union(*self.world.on_node.allgather(set(own))):
            leaf = engine.written.leaves[index]
            if (stored := overlap(box, whole(leaf.shape))) is not None:
                needed += math.prod(extent(stored)) * ITEM_SIZES[leaf.dtype]
        return needed

    def _record(
        self,
        kind: Kind,
        variant: int,
        number: int,
        timing: Timing,
        of_node: dict[str, int],
        verified: bool | None = None,
    ) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        own = [timing.seconds, timing.blocking_seconds, timing.own_seconds, peak]
        most = self.world.by_node([*own, *of_node.values()], MPI.MAX).T
        counts = [timing.cpu_seconds, timing.moved.bytes, timing.moved.direct_bytes]
        cpu, moved, direct = self.world.by_node(counts, MPI.SUM).T
        if self.recorder:
            columns = zip(["moved", "direct", *of_node], [moved, direct, *most[4:]], strict=True)
            lists: dict[str, Any] = {name: column.astype(int).tolist() for name, column in columns}
            samples = Samples(seconds=most[2].round(6).tolist(), **lists)
            step = Step(
                kind=kind,
                variant=variant,
                checkpoint=number,
                start_time=timing.start_time,
                seconds=float(most[0].max()),
                blocking_seconds=float(most[1].max()),
                cpu_seconds=round(float(cpu.sum()), 4),
                peak_rank_memory=int(most[3].max()),
                logical_bytes=self.plan.bytes_per_checkpoint,
                moved_bytes=sum(samples.moved),
                direct_bytes=sum(samples.direct),
                resident_bytes=_total(samples.resident),
                fetched_bytes=_total(samples.fetched),
                verified=verified,
            )
            self.recorder.add(step, samples)
        self.world.wait_for_all()


def release_memory() -> None:
    """Orbax leaves arrays in reference cycles; uncollected, a rank would hold several states."""
    gc.collect()


def _total(column: list[int]) -> int | None:
    return sum(column) if column and BLIND not in column else None
