"""Runs as gauges, for the textfile collector of Prometheus's node exporter.

The labels of a series are those that stay the same from night to night. The rest are in
`hpcckpt_run_info`. A figure that is unknown has no sample, since a zero would raise an alarm.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from hpcckpt import text
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun
from hpcckpt.results.judged.targets import targets_of
from hpcckpt.results.judged.verdict import Outcome

_HELP = {
    "study_outcome": "1 for the outcome of the whole study, and 0 for the others.",
    "run_outcome": "1 for the run's outcome, and 0 for the others.",
    "run_info": "Which run the other metrics are of.",
    "run_start_timestamp_seconds": "When the write began.",
    "findings": "The findings of a check.",
    "target_met": "1 if the target is met, and 0 if it is missed.",
    "checkpoint_bytes": "The size of a checkpoint.",
    "rate_bytes_per_second": "Total bytes over total time.",
    "rate_upper_bound_bytes_per_second": "The same, of a read that is not proven cold.",
    "longest_checkpoint_seconds": "The slowest save or restore.",
    "slow_nodes": "The nodes that held the phase up.",
    "stalls": "The stalls in the phase.",
    "longest_stall_seconds": "The longest of them, or 0 if there was none.",
}
Labels = dict[str, str]
Samples = Iterator[tuple[str, Labels, float]]


def as_prometheus(runs: Sequence[tuple[str, JudgedRun]], study: Outcome | None = None) -> str:
    """Each run comes with what its study has varied, if it has a study."""
    registry = CollectorRegistry()
    gauges: dict[str, Gauge] = {}
    for name, labels, value in _samples(runs, study):
        if name not in gauges:
            gauges[name] = Gauge(f"hpcckpt_{name}", _HELP[name], labels, registry=registry)
        gauges[name].labels(**{k: text.printable(v) for k, v in labels.items()}).set(value)
    return generate_latest(registry).decode()


def _samples(runs: Sequence[tuple[str, JudgedRun]], study: Outcome | None) -> Samples:
    sites = [run.asked.workload.site if run.asked.workload else "" for _, run in runs]
    labels = [run.asked.settings.label for _, run in runs]
    if study:
        in_common = {"site": _if_equal(sites), "label": _if_equal(labels)}
        yield from _outcome("study_outcome", in_common, study)
    for site, label, (varied, run) in zip(sites, labels, runs, strict=True):
        for name, own, value in _of_run(run):
            yield name, {"site": site, "label": label, "varied": varied} | own, value


def _if_equal(values: list[str]) -> str:
    return values[0] if len(set(values)) == 1 else ""


def _outcome(name: str, labels: Labels, outcome: Outcome) -> Samples:
    return ((name, labels | {"outcome": each}, each is outcome) for each in Outcome)


def _of_run(run: JudgedRun) -> Samples:
    measured = run.measured
    yield from _outcome("run_outcome", {}, run.verdict.outcome)
    about = {"run_id": measured.run_id, "run_dir": run.run_dir, "storage": measured.mount}
    yield "run_info", about | {"workload": run.asked.description}, 1
    if measured.start_time:
        yield "run_start_timestamp_seconds", {}, measured.start_time.timestamp()
    counts = Counter((each.check, each.severity) for each in run.verdict.findings)
    for (check, severity), count in counts.items():
        yield "findings", {"check": check, "severity": severity}, count
    for target in targets_of(run):
        if target.is_met is not None:
            yield "target_met", {"variant": target.variant, "target": target.setting}, target.is_met
    for variant in run.variants:
        size = variant.write.timings.bytes_per_checkpoint
        yield "checkpoint_bytes", {"variant": variant.name}, size
        for phase_name, phase in variant.named_phases.items():
            for name, value in _of_phase(run, phase):
                yield name, {"variant": variant.name, "phase": phase_name}, value


def _of_phase(run: JudgedRun, phase: JudgedPhase) -> Iterator[tuple[str, float]]:
    if run.is_sound(phase) and (rate := phase.timings.bytes_over_time):
        bound = "upper_bound_" if phase.is_upper_bound else ""
        yield f"rate_{bound}bytes_per_second", rate * text.GIB
        yield "longest_checkpoint_seconds", max(phase.timings.seconds)
        yield "slow_nodes", len(phase.nodes.slow)
    if phase.waits.are_known:
        yield "stalls", len(phase.waits.stalls)
        yield "longest_stall_seconds", phase.waits.longest_stall
