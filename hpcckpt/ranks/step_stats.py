"""The statistics of one step: a rank's, then each node's, then the job's record."""

import resource
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from hpcckpt.engines.engine import Moved
from hpcckpt.ranks.clock import Timing
from hpcckpt.ranks.progress import StepProgress
from hpcckpt.ranks.targets import StepTargets
from hpcckpt.records.metadata import Checkpoint, Kind, Step
from hpcckpt.records.samples import CacheEvidence, NodeSample
from hpcckpt.storage.stages import Stage


class StepStats(NamedTuple):
    """One step of a rank, or of a group of ranks: times are the slowest's, and counts are sums."""

    seconds: float
    blocking_seconds: float
    own_seconds: float
    peak_memory: int
    ranks: int
    cpu_seconds: float
    cores: float
    busy_cores: float | None
    commit_seconds: float
    stage_seconds: dict[Stage, float]  # Summed over the ranks.
    moved: Moved
    # The observer's findings. A node's first rank holds the node's, and rank 0 also the job's.
    cache: CacheEvidence | None = None
    targets: StepTargets = StepTargets()
    progress: StepProgress = StepProgress()

    @classmethod
    def of_rank(cls, timing: Timing, moved: Moved) -> "StepStats":
        return cls(
            seconds=timing.seconds,
            blocking_seconds=timing.blocking_seconds,
            own_seconds=timing.own_seconds,
            peak_memory=1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            ranks=1,
            cpu_seconds=timing.cpu_seconds,
            cores=timing.cores,
            busy_cores=None if timing.busy_share is None else timing.busy_share * timing.cores,
            commit_seconds=timing.stages.get(Stage.COMMIT, 0),
            stage_seconds=timing.stages,
            moved=moved,
        )

    @classmethod
    def combine(cls, parts: Sequence["StepStats"]) -> "StepStats":
        stage_seconds: dict[Stage, float] = defaultdict(float)
        for part in parts:
            for stage, seconds in part.stage_seconds.items():
                stage_seconds[stage] += seconds
        busy = [part.busy_cores for part in parts if part.busy_cores is not None]
        return parts[0]._replace(
            seconds=max(part.seconds for part in parts),
            blocking_seconds=max(part.blocking_seconds for part in parts),
            own_seconds=max(part.own_seconds for part in parts),
            peak_memory=max(part.peak_memory for part in parts),
            ranks=sum(part.ranks for part in parts),
            cpu_seconds=sum(part.cpu_seconds for part in parts),
            cores=sum(part.cores for part in parts),
            busy_cores=sum(busy) if len(busy) == len(parts) else None,
            commit_seconds=max(part.commit_seconds for part in parts),
            stage_seconds=dict(stage_seconds),
            moved=Moved.total([part.moved for part in parts]),
        )

    def as_sample(self) -> NodeSample:
        seconds = self.own_seconds if self.moved.stages_known else self.seconds
        return NodeSample(
            seconds,
            self.moved.bytes,
            self.moved.direct_bytes,
            self.cache,
            self.targets.of_node,
            self.progress.waits,
        )

    @property
    def is_fsynced(self) -> bool:
        return self.moved.all_synced or self.moved.synced_bytes >= self.moved.bytes > 0

    def mean_stages(self) -> dict[str, float]:
        """The ranks' mean seconds in each stage. A rank that is done early counts as waiting."""
        means = {stage: total / self.ranks for stage, total in self.stage_seconds.items()}
        means[Stage.WAIT] = means.get(Stage.WAIT, 0) + max(0, self.seconds - sum(means.values()))
        if Stage.COMMIT in means:  # One rank commits, and for that long the others wait for it.
            waited = min(self.commit_seconds - means[Stage.COMMIT], means[Stage.WAIT])
            means[Stage.COMMIT] += waited
            means[Stage.WAIT] -= waited
        return {stage.value: round(means[stage], 6) for stage in Stage if stage in means}


def step_of(
    kind: Kind,
    checkpoint: Checkpoint,
    start_time: datetime,
    logical_bytes: int,
    nodes: Sequence[StepStats],
) -> Step:
    job = StepStats.combine(nodes)
    return Step(
        kind=kind,
        variant=checkpoint.variant,
        checkpoint=checkpoint.number,
        start_time=start_time,
        seconds=job.seconds,
        blocking_seconds=job.blocking_seconds,
        stages=job.mean_stages() if job.moved.stages_known else {},
        cpu_seconds=round(job.cpu_seconds, 4),
        cores=round(job.cores, 2),
        busy_share=None if job.busy_cores is None else round(job.busy_cores / job.cores, 3),
        layout=job.targets.layout,
        targets=job.targets.number_used,
        progress=job.progress.of_job,
        peak_rank_memory=job.peak_memory,
        logical_bytes=logical_bytes,
        moved_bytes=job.moved.bytes,
        direct_bytes=job.moved.direct_bytes,
        fsynced=job.is_fsynced if kind == "save" else None,
    )
