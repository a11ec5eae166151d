"""Run directories that no job made: for gaps, file systems and sizes that cannot be had here."""

from datetime import UTC, datetime, timedelta

from hpcckpt.config.sources import gather
from hpcckpt.jobs.render import render
from hpcckpt.plan.build import build_plan
from hpcckpt.records.metadata import Node, Step
from hpcckpt.records.samples import CacheEvidence, Eviction, NodeSample
from hpcckpt.storage.filesystems.mounts import Mount

START = datetime(2026, 1, 1, tzinfo=UTC)
START_UP = timedelta(seconds=40)


def make_run(path, settings="", gap=1.0, filesystem="lustre", seconds=None, sweep=None, **seen):
    """`seconds(phase, variant, checkpoint)` times the steps. `seen` sets the cache evidence."""
    asked = ["site=slurm", "hpc=false", f"run_dir={path}", *settings.split()]
    run = render(build_plan(gather({}, asked), sweep))
    clock = START
    for phase in ("write", "read"):
        record = _add_launch(run, phase, clock, filesystem, seconds or (lambda *_: 2.0), seen)
        clock = record.invocation_end_time + timedelta(seconds=gap)
    return run.path


def _add_launch(run, phase, clock, filesystem, seconds_of, seen):
    plan, layout, launch = run.plan, run.plan.layout(phase), run.new_launch(phase)
    record = launch.load()
    record.invocation_start_time, record.series = clock, "001-write"
    record.hosts = [Node(f"x{n}", f"boot{n}", layout.ranks_per_node) for n in range(layout.nodes)]
    record.filesystem, record.versions = Mount(filesystem), {"jax": "1"}
    record.args["fsync"], record.node_memory_bytes = True, 2**39
    share = plan.write.padded_bytes // layout.nodes
    cache = None
    if phase == "read":
        cache = CacheEvidence(share, 0, share, 0, Eviction.FADVISE, False, False)._replace(**seen)
    clock += START_UP
    for number in plan.kept_checkpoints:
        for variant in range(len(plan.variants)):
            seconds = seconds_of(phase, variant, number)
            step = Step(
                kind="save" if phase == "write" else "restore",
                variant=variant,
                checkpoint=number,
                start_time=clock,
                seconds=seconds,
                blocking_seconds=seconds / 2,
                cpu_seconds=1,
                peak_rank_memory=1,
                logical_bytes=plan.bytes_per_checkpoint,
                moved_bytes=share * layout.nodes,
                direct_bytes=0,
                verified=phase == "read" or None,
            )
            # Node 7 is slow, where there is one.
            times = [seconds * (1 if n == 7 else 0.5 + n % 10 / 100) for n in range(layout.nodes)]
            launch.add_step(record, step, [NodeSample(time, share, 0, cache) for time in times])
            clock += timedelta(seconds=seconds)
    record.status, record.invocation_end_time = "ok", clock
    launch.save(record)
    return record
