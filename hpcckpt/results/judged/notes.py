"""What a reader must know to take a run's figures rightly. None of it bears on the verdict."""

import statistics
from collections.abc import Callable, Iterator

from hpcckpt.plan.plan import MAX_GAP, PHASES
from hpcckpt.results.judged import interval, significance
from hpcckpt.results.judged.cures import larger_size
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.statements import Statement, too_noisy

_OVERHEAD_SECONDS = 1.0  # Below this, a save is mostly fixed costs.
Notes = Iterator[Statement]


def notes_on(run: JudgedRun) -> list[Statement]:
    rules: list[Callable[[JudgedRun], Notes]] = [_on_mlperf, _on_what_cold_means]
    if run.verdict.is_sound and not run.measured.mlperf:
        rules += [
            _on_the_ceiling,
            _on_a_doubtful_node,
            _on_short_saves,
            _on_training,
            _on_intervals,
        ]
    return [note.allowed_by(run.asked) for rule in rules for note in rule(run)]


def _on_mlperf(run: JudgedRun) -> Notes:
    if not (mlperf := run.measured.mlperf):
        return
    yield Statement(
        "Rates are the submitter's own: MLPerf's mean of rates, timed on rank 0, and not verified."
    )
    if not mlperf.has_gap_limit and (run.measured.gap_seconds or 0) > MAX_GAP:
        words = "MLPerf {round} set no limit on the gap. The later rounds' limit is applied here."
        yield Statement(words, round=mlperf.round)
    write = run.measured.write
    if write and write.nodes != mlperf.counted_hosts:
        words = (
            "The arguments name {named:count host}, and the summary counts {counted:,}. The run is "
            "judged by the arguments, since mlpstorage can miscount."
        )
        yield Statement(words, named=write.nodes, counted=mlperf.counted_hosts)
    if mlperf.is_subset:
        yield Statement("A subset run moves only its own processes' share of the checkpoint.")


def _on_what_cold_means(run: JudgedRun) -> Notes:
    if any(each.read.cache == "cold" for each in run.variants):
        yield Statement("Cold means the clients' caches were empty. The servers' cannot be seen.")


def _on_the_ceiling(run: JudgedRun) -> Notes:
    ceiling = next((each for each in run.variants if each.measured.is_ceiling), None)
    if ceiling is None:
        return
    comparisons, faster = len(PHASES) * (len(run.variants) - 1), []
    for variant in run.variants:
        for phase, verb in zip(PHASES, ("wrote", "read"), strict=True):
            own, base = variant.phase(phase), ceiling.phase(phase)
            times = own.timings.seconds, base.timings.seconds
            if (own.share_of_raw or 0) > 1 and significance.difference(
                *times, comparisons
            ).is_shorter:
                words = "{name} {verb} at {share:.0%} of its rate"
                faster.append(
                    Statement(words, name=variant.name, verb=verb, share=own.share_of_raw)
                )
    if faster:
        words = (
            "{ceiling} was not the ceiling here: {faster:some}. hpcckpt tune tries its other "
            "settings."
        )
        yield Statement(words, ceiling=ceiling.name, faster=faster)


def _on_a_doubtful_node(run: JudgedRun) -> Notes:
    phases = [variant.phase(phase).nodes for variant in run.variants for phase in PHASES]
    known = {host for nodes in phases for host in nodes.slow}
    doubtful = [nodes for nodes in phases if nodes.slowest and nodes.slowest not in known]
    for nodes in sorted(doubtful, key=lambda each: -each.ratio)[:1]:
        doubt = too_noisy("tell that from chance", nodes.checkpoints_needed, run.asked)
        words = "{host} took {ratio:.1f} times as long as the other nodes. {doubt}"
        yield Statement(words, host=nodes.slowest, ratio=nodes.ratio, doubt=doubt)


def _on_short_saves(run: JudgedRun) -> Notes:
    if min(statistics.median(v.write.timings.seconds) for v in run.variants) < _OVERHEAD_SECONDS:
        words = "A save of under a second measures overhead as well as storage."
        yield Statement(words, larger_size(run.asked))


def _on_training(run: JudgedRun) -> Notes:
    losses = [(v.engine, v.training) for v in run.measured.variants if v.training]
    for step in [loss.step_seconds for _, loss in losses if loss.trace][:1]:
        words = "Training steps of {step:duration} ran through the saves, which lowers write rates."
        if run.asked.settings.platform == "cpu":
            words += " On CPUs they share cores with a save, which overstates a GPU's loss."
        yield Statement(words, step=step)
    if waiting := sorted({engine for engine, loss in losses if not loss.trace}):
        words = "With no state on a device, all of a save of {engines} counts as lost."
        yield Statement(words, engines=" and ".join(waiting))


def _on_intervals(run: JudgedRun) -> Notes:
    settings = run.asked.settings
    if not any(variant.intervals for variant in run.variants):
        return
    words = "Intervals assume a failure every {mtbf:duration}."
    if not settings.mtbf:
        words = (
            "Intervals assume {rates[0]:.2f} to {rates[1]:.2f} failures per thousand node-days "
            "(Meta, arXiv:2410.21680); --mtbf sets your own."
        )
    if settings.size:
        words += " They are for this scaled state of {size:size}, not for the real model."
    if not settings.train_step:
        words += " They count only the time blocked; --train-step measures the rest."
    if settings.platform == "cpu":
        words += " A CPU run has no device-to-host copy."
    if any(variant.read.is_upper_bound for variant in run.variants):
        words += " They rest on unproven reads, and a cold restore may take longer."
    size = run.variants[0].write.timings.bytes_per_checkpoint
    rates = interval.FAILURES_PER_THOUSAND_NODE_DAYS
    yield Statement(words, mtbf=settings.mtbf, size=size, rates=rates)
