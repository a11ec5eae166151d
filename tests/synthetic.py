"""Run directories that no job made: for gaps, file systems and sizes that cannot be had here."""

import itertools
from datetime import UTC, datetime, timedelta
from unittest import mock

import msgspec

from hpcckpt.jobs.render import render
from hpcckpt.plan.build import build_plan
from hpcckpt.plan.request import gather
from hpcckpt.records.metadata import Node, Step, TracedStep, TrainingSteps
from hpcckpt.records.samples import CacheEvidence, Eviction, NodeSample
from hpcckpt.storage.filesystems.mounts import Mount

START = datetime(2026, 1, 1, tzinfo=UTC)
START_UP = timedelta(seconds=40)
_days = itertools.count()  # Each run has a day of its own, unless it is told when to start.
_without_fsync = mock.patch("os.fsync", lambda _: None)  # It would be most of their time.


def _usual_share(node, number):
    return 0.9 + node % 10 / 100


def make_run(path, settings="", sweep=None, **records):
    asked = ["site=slurm", "hpc=false", f"run_dir={path}", *settings.split()]
    with _without_fsync:
        run = render(build_plan(gather({}, asked), sweep))
    add_records(run, **records)
    return run.path


@_without_fsync
def add_records(
    run,
    gap=1.0,
    filesystem="lustre",
    start=None,
    seconds=lambda *_: 2.0,
    lost=lambda *_: 1.0,
    node_share=_usual_share,
    fields=lambda *_: {},
    hosts=None,
    source="",
    warm=(),
    of_node=lambda *_: {},
    written=0,
    **seen,
):
    """`seconds(phase, variant, checkpoint)` times the steps, and `node_share(node, checkpoint)` of
    that is a node's own. `lost(variant, checkpoint)` is what training loses, under a train step.
    `fields(phase, variant)` overrides the steps' other fields. `seen` sets the cache evidence,
    and the variants in `warm` read from the cache. `hosts` replaces the planned number of nodes.
    `of_node(phase, node, checkpoint)` overrides the fields of a node's sample.
    `written` is the number of checkpoints that a time budget has come to.
    """
    plan, clock = run.plan, start or START + timedelta(days=next(_days))
    for phase in plan.phases:
        layout, launch = plan.layout(phase), run.new_launch(phase)
        layout = msgspec.structs.replace(layout, nodes=hosts or layout.nodes)
        record = record_of(launch, layout, clock, filesystem)
        record.filesystem = Mount(filesystem, source)
        record.series = plan.source.series if plan.source else record.series
        share = plan.write.padded_bytes // layout.nodes
        cache = None
        if phase == "read":
            cache = CacheEvidence(share, 0, share, 0, Eviction.FADVISE, False, False)
            cache = cache._replace(**seen)
        clock += START_UP
        last = written or plan.settings.checkpoints
        numbers = range(1, last + 1) if phase == "write" else plan.kept_of(last)
        record.args[f"num_checkpoints_{phase}"] = len(numbers)
        for number in numbers:
            for variant, spec in enumerate(plan.specs):
                took, training = float(seconds(phase, variant, number)), None
                blocking = took / 2
                if phase == "write" and plan.settings.train_step and spec.can_use_gpus:
                    training = _training(plan.settings.train_step, lost(variant, number))
                    blocking = min(took, lost(variant, number)) / 2
                step = Step(
                    kind="save" if phase == "write" else "restore",
                    variant=variant,
                    checkpoint=number,
                    start_time=clock,
                    seconds=took,
                    blocking_seconds=blocking,
                    cpu_seconds=1,
                    peak_rank_memory=1,
                    logical_bytes=plan.bytes_per_checkpoint,
                    moved_bytes=share * layout.nodes,
                    direct_bytes=0,
                    verified=phase == "read" or None,
                    training=training,
                )
                step = msgspec.structs.replace(step, **fields(phase, variant))
                times = [took * node_share(node, number) for node in range(layout.nodes)]
                own = cache._replace(resident_bytes=share) if cache and variant in warm else cache
                samples = [
                    NodeSample(time, share, 0, own)._replace(**of_node(phase, node, number))
                    for node, time in enumerate(times)
                ]
                launch.add_step(record, step, samples)
                clock += timedelta(seconds=took)
        record.status, record.invocation_end_time = "ok", clock
        launch.save(record)
        clock += timedelta(seconds=gap)


def record_of(launch, layout, clock, filesystem):
    record = launch.load()
    record.invocation_start_time, record.series = clock, "001-write"
    record.hosts = [Node(f"x{n}", f"boot{n}", layout.ranks_per_node) for n in range(layout.nodes)]
    record.filesystem, record.versions = Mount(filesystem), {"jax": "1"}
    record.args["fsync"], record.node_memory_bytes = True, 2**39
    return record


def _training(step, lost):
    trace = [(-step, step), (0, step), (step + lost, step + lost), (2 * step + lost, step)]
    return TrainingSteps(
        steps=2,
        seconds=2 * step + lost,
        baseline_steps=10,
        baseline_step_seconds=step,
        baseline_deviation=step / 100,
        trace=[TracedStep(*each) for each in trace],
    )
