"""Runs as gauges, for the textfile collector of Prometheus's node exporter.

The labels of a series are those that stay the same from night to night. The rest are in
`hpcckpt_run_info`. A figure that is unknown has no sample, since a zero would raise an alarm.
"""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from hpcckpt import text
from hpcckpt.results.exports.exported import Exported, phases_of
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun
from hpcckpt.results.judged.verdict import Outcome
from hpcckpt.results.worded.run import targets_beside_figures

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


def as_prometheus(exported: Exported) -> str:
    registry = CollectorRegistry()
    gauges: dict[str, Gauge] = {}
    for name, labels, value in _samples(exported):
        if name not in gauges:
            gauges[name] = Gauge(f"hpcckpt_{name}", _HELP[name], labels, registry=registry)
        gauges[name].labels(**{k: text.printable(v) for k, v in labels.items()}).set(value)
    return generate_latest(registry).decode()


def _samples(exported: Exported) -> Samples:
    of_runs = [
        {
            "site": run.asked.workload.site if run.asked.workload else "",
            "label": run.asked.settings.label,
        }
        for _, run in exported.runs
    ]
    if exported.study:
        in_common = {
            name: values.pop() if len(values := {each[name] for each in of_runs}) == 1 else ""
            for name in ("site", "label")
        }
        yield from _outcome("study_outcome", in_common, exported.study.outcome)
    for labels, (varied, run) in zip(of_runs, exported.runs, strict=True):
        for name, own, value in _of_run(run):
            yield name, labels | {"varied": varied} | own, value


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
    for target in targets_beside_figures(run):
        if target.is_met is not None:
            yield "target_met", {"variant": target.variant, "target": target.setting}, target.is_met
    for variant in run.variants:
        size = variant.write.timings.bytes_per_checkpoint
        yield "checkpoint_bytes", {"variant": variant.name}, size
        for phase_name, phase in phases_of(variant):
            for name, value in _of_phase(run, phase):
                yield name, {"variant": variant.name, "phase": phase_name}, value


def _of_phase(run: JudgedRun, phase: JudgedPhase) -> Iterator[tuple[str, float]]:
    if run.holds(phase) and (rate := phase.timings.bytes_over_time):
        bound = "upper_bound_" if phase.is_upper_bound else ""
        yield f"rate_{bound}bytes_per_second", rate * text.GIB
        yield "longest_checkpoint_seconds", max(phase.timings.seconds)
        yield "slow_nodes", len(phase.nodes.slow)
    if phase.has_timeline:
        yield "stalls", len(phase.stalls)
        yield "longest_stall_seconds", phase.longest_stall
