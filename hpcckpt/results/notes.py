"""What a reader must know to take a run's figures rightly. None of it bears on the verdict."""

import statistics

from hpcckpt import text
from hpcckpt.plan.plan import Plan
from hpcckpt.results import significance
from hpcckpt.results.advice import interval
from hpcckpt.results.checks import cold
from hpcckpt.results.report import Report, Result

_OVERHEAD_SECONDS = 1.0  # Below this, a save is mostly fixed costs.


def notes_on(report: Report, plan: Plan, given_mtbf: int) -> list[str]:
    notes = [cold.SCOPE] if any(r.read.cache == "cold" for r in report.results) else []
    if not report.is_sound:
        return notes
    if any(result.read.is_upper_bound for result in report.results):
        notes.append("The advice rests on unproven reads. A cold restore may take longer.")
    notes += _on_the_ceiling(report.results) + _on_doubtful_nodes(report.results)
    if min(statistics.median(r.write.seconds) for r in report.results) < _OVERHEAD_SECONDS:
        notes.append(
            "A save of under a second measures overhead too. Raise --size to measure storage."
        )
    return [*notes, *_on_training(report.results, plan), _on_intervals(plan, given_mtbf)]


def _on_the_ceiling(results: list[Result]) -> list[str]:
    ceiling = next((result for result in results if result.is_ceiling), None)
    if ceiling is None:
        return []
    comparisons = 2 * (len(results) - 1)
    faster = [
        f"{result.name} {verb} at {own.share_of_raw:.0%} of its rate"
        for result in results
        for verb, own, base in (
            ("wrote", result.write, ceiling.write),
            ("read", result.read, ceiling.read),
        )
        if (own.share_of_raw or 0) > 1
        and significance.difference(own.seconds, base.seconds, comparisons).is_shorter
    ]
    if not faster:
        return []
    return [
        f"{ceiling.name} was not the ceiling here: {text.some(faster)}. "
        f"hpcckpt tune --engine {ceiling.engine} tries its other settings."
    ]


def _on_doubtful_nodes(results: list[Result]) -> list[str]:
    phases = [rates for result in results for rates in (result.write, result.read)]
    known = {host for rates in phases for host in rates.slow_nodes}
    doubtful = [r.slowness for r in phases if r.slowness and r.slowness.host not in known]
    return [
        f"{host} took {ratio:.1f} times as long as the other nodes. Whether that was chance, "
        f"this run {doubt}."
        for host, ratio, _, doubt in sorted(doubtful, key=lambda each: -each.ratio)[:1]
    ]


def _on_training(results: list[Result], plan: Plan) -> list[str]:
    if not plan.settings.train_step:
        return []
    trained = [result.write for result in results if result.write.step_trace]
    sentences = []
    if trained:
        step = text.duration(trained[0].train_step_seconds or 0)
        sentences.append(
            f"Training steps of {step} ran through the saves, which lowers write rates."
        )
        if plan.settings.platform == "cpu":
            sentences.append("On CPUs they share cores with a save, which overstates a GPU's loss.")
    if waiting := sorted({result.engine for result in results if not result.write.step_trace}):
        names = " and ".join(waiting)
        sentences.append(f"With no state on a device, all of a save of {names} counts as lost.")
    return [" ".join(sentences)]


def _on_intervals(plan: Plan, given_mtbf: int) -> str:
    settings = plan.settings
    sentences = [
        f"Intervals assume a failure every {text.duration(given_mtbf)}."
        if given_mtbf
        else interval.SOURCE
    ]
    if settings.size:
        size = text.size(plan.bytes_per_checkpoint)
        sentences.append(f"They are for this scaled state of {size}, not for the real model.")
    if not settings.train_step:
        sentences.append("They count only the time blocked; --train-step measures the rest.")
    if settings.platform == "cpu":
        sentences.append("A CPU run has no device-to-host copy, so its time blocked flatters.")
    return " ".join(sentences)
