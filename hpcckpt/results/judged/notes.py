"""Notes that help to read a run's figures rightly. None of them changes the verdict."""

import math
import statistics
from collections.abc import Iterator

from hpcckpt import text
from hpcckpt.config.settings import SHORTEST_STALL
from hpcckpt.plan.plan import MAX_GAP, PHASES
from hpcckpt.results.judged import interval, significance
from hpcckpt.results.judged.cures import (
    Advice,
    Cure,
    better_striping,
    larger_size,
    too_noisy,
    with_cures,
)
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.storage.filesystems.striping import target_name

_OVERHEAD_SECONDS = 1.0  # Below this, a save is mostly fixed costs.
_USUAL_STEP = 0.1
Notes = Iterator[str | Advice]


def all_notes(run: JudgedRun) -> list[str]:
    """The plan's notes, the caveats, and the background that only a page has room for."""
    return [*run.asked.notes, *caveats(run), *map(str, _background(run))]


def caveats(run: JudgedRun) -> list[str]:
    """The notes that may change what a reader does. A terminal shows them too."""
    rules = [_mlperf, _second_read, _changed_versions, _buffering_asked_for, _unused_budget]
    if run.verdict.is_sound and not run.measured.mlperf:
        rules += [_too_few_targets, _faster_than_the_ceiling, _node_or_target, _lone_wait]
        rules += [_doubtful_node, _rehearsals, _training, _intervals]
    return [str(note) for rule in rules for note in rule(run)]


def _background(run: JudgedRun) -> Notes:
    if any(each.read.cache == "cold" for each in run.variants):
        yield "Cold means the clients' caches were empty. The servers' cannot be seen."
    phases = [each for v in run.variants for each in v.phases if each.timings.timed]
    if not all(step.progress for each in phases for step in each.timings.steps):
        yield "An earlier release recorded this run, so it has no timeline within a checkpoint."
    elif not all(each.waits.are_known for each in phases):
        yield "Stalls are unknown: the job was suspended, or its nodes hide their waits."
    yield from _hybrid_io(run, could_be_direct=False)
    saves = [v.write.timings for v in run.variants if run.is_sound(v.write)]
    if any(each.timed and statistics.median(each.seconds) < _OVERHEAD_SECONDS for each in saves):
        note = "A save of under a second measures overhead as well as storage."
        yield with_cures(note, larger_size(run.asked), run.asked)


def _mlperf(run: JudgedRun) -> Notes:
    if not (mlperf := run.measured.mlperf):
        return
    yield (
        "Rates are the submitter's own: MLPerf's mean of rates, timed on rank 0, and not verified."
    )
    if not mlperf.has_gap_limit and (run.measured.gap_seconds or 0) > MAX_GAP:
        yield (
            f"MLPerf {mlperf.round} set no limit on the gap. The later rounds' limit is applied "
            "here."
        )
    if (write := run.measured.write) and write.nodes != mlperf.counted_hosts:
        yield (
            f"The arguments name {text.count(write.nodes, 'host')}, and the summary counts "
            f"{mlperf.counted_hosts:,}. The run is judged by the arguments, since mlpstorage can "
            "miscount."
        )
    if mlperf.is_subset:
        yield "A subset run moves only its own processes' share of the checkpoint."


def _second_read(run: JudgedRun) -> Notes:
    again, earlier = run.measured.reread_time, run.measured.earlier_reads
    if again and earlier[-1].start_time:
        yield (
            f"The checkpoints were read again on {text.date(again)}. The figures are of that "
            f"read, and replace those of {text.date(earlier[-1].start_time)}."
        )


def _changed_versions(run: JudgedRun) -> Notes:
    changed = run.measured.changed_versions.items()
    if both := [f"{name} {old} and {new}" for name, (old, new) in changed]:
        yield f"The write and the read ran with {text.some(both)}."


def _buffering_asked_for(run: JudgedRun) -> Notes:
    return _hybrid_io(run, could_be_direct=True)


def _hybrid_io(run: JudgedRun, could_be_direct: bool) -> Notes:
    """It matters more for an engine that could use O_DIRECT, since buffering was then a choice."""
    if not (sizes := run.measured.direct_above):
        return
    names = [
        each.name
        for each in run.measured.variants
        if not each.spec.uses_o_direct and type(each.spec)().uses_o_direct == could_be_direct
    ]
    if names:
        yield (
            f"{run.measured.filesystem.name}'s hybrid I/O is on: it turns buffered writes of "
            f"{text.size(sizes.write)} or more, and reads of {text.size(sizes.read)} or more, into "
            f"direct I/O. So such calls of {text.some(names)} were not buffered."
        )


def _unused_budget(run: JudgedRun) -> Notes:
    write, used, settings = run.measured.write, run.measured.write_loop_seconds, run.asked.settings
    if write and write.writes == settings.checkpoints and used < settings.time_budget:
        yield (
            f"The write used {text.duration(used)} of its {text.duration(settings.time_budget)} "
            f"time budget, since it reached --checkpoints {write.writes}. Leave that out to use "
            "it all."
        )


def _too_few_targets(run: JudgedRun) -> Notes:
    """Says why `raw` is not taken as the ceiling, where its files reached too few OSTs."""
    measured = run.measured
    if shared := next(filter(measured.shares_a_narrow_file, measured.variants), None):
        osts = text.count(shared.targets or 1, "OST")
        note = f"{shared.name} was no ceiling here: its shared file lay on only {osts}."
        yield with_cures(note, better_striping(measured, run.asked, shared), run.asked)
    narrow = measured.raw
    if narrow and not (measured.ceiling or measured.shares_a_narrow_file(narrow)):
        widest = max(measured.variants, key=lambda each: each.targets or 0)
        own, most = narrow.targets or 1, widest.targets or 1
        stripes = max(1, narrow.layout[-1].count) if narrow.layout else 1
        note = (
            f"{narrow.name} was not the ceiling here: its files lay on {text.count(own, 'OST')}, "
            f"and those of {widest.name} on {most:,}."
        )
        yield with_cures(note, [Cure({"stripe_count": math.ceil(stripes * most / own)})], run.asked)


def _faster_than_the_ceiling(run: JudgedRun) -> Notes:
    ceiling = next((v for v in run.variants if v.measured is run.measured.ceiling), None)
    if not ceiling:
        return
    comparisons, faster = len(PHASES) * (len(run.variants) - 1), []
    for variant in run.variants:
        for phase, verb in zip(PHASES, ("wrote", "read"), strict=True):
            own, base = variant.phase(phase), ceiling.phase(phase)
            # A read that a cache may have served says nothing of what the storage can do.
            if (own.share_of_raw or 0) <= 1 or own.is_upper_bound:
                continue
            times = own.timings.seconds, base.timings.seconds
            if significance.difference(*times, comparisons).is_shorter:
                faster.append(f"{variant.name} {verb} at {own.share_of_raw:.0%} of its rate")
    if faster:
        advice = "" if run.asked.is_sweep else " hpcckpt tune tries its other settings."
        yield f"{ceiling.name} was not the ceiling here: {text.some(faster)}.{advice}"


def _node_or_target(run: JudgedRun) -> Notes:
    found = {index for v in run.variants for each in v.phases for index in each.targets.confounded}
    if names := list(map(target_name, sorted(found))):
        yield (
            f"Whatever used {text.some(names)} was slow. The run cannot tell which OST or node is "
            "the cause, since they were always used together. A run with another number of nodes "
            "or stripes would separate them."
        )


def _lone_wait(run: JudgedRun) -> Notes:
    lone = [each for v in run.variants for each in v.phases if len(each.timings.seconds) == 1]
    longest = max((each.waits.longest_other for each in lone), default=0)
    if longest >= SHORTEST_STALL and not run.verdict.has("unproven_target"):
        note = (
            f"A node waited {text.duration(longest)} for one call. One checkpoint cannot tell "
            "whether that was a stall."
        )
        yield with_cures(note, [Cure({"checkpoints": 3})], run.asked)


def _doubtful_node(run: JudgedRun) -> Notes:
    phases = [variant.phase(phase).nodes for variant in run.variants for phase in PHASES]
    known = {host for nodes in phases for host in nodes.slow}
    if doubtful := [nodes for nodes in phases if nodes.slowest and nodes.slowest not in known]:
        worst = max(doubtful, key=lambda each: each.ratio)
        doubt = too_noisy("tell that from chance", worst.checkpoints_needed, run.asked)
        yield f"{worst.slowest} took {worst.ratio:.1f} times as long as the other nodes. {doubt}"


def _rehearsals(run: JudgedRun) -> Notes:
    left_out = ("save, which pays one-time costs", "restore, which may be warm")
    for phase, step in zip(PHASES, left_out, strict=True):
        firsts = [
            f"{variant.name} took {text.duration(seconds)}"
            for variant in run.variants
            if (seconds := variant.phase(phase).timings.rehearsal_seconds)
        ]
        if firsts:
            yield f"The rates leave out the first {step}: {text.some(firsts)}."


def _training(run: JudgedRun) -> Notes:
    losses = [(v.engine, v.training) for v in run.measured.variants if v.training]
    if steps := [text.duration(loss.step_seconds) for _, loss in losses if loss.trace]:
        note = f"Training steps of {steps[0]} ran through the saves, which lowers write rates."
        if run.asked.settings.platform == "cpu":
            note += " On CPUs they share cores with a save, which overstates a GPU's loss."
        yield note
    if engines := " and ".join(sorted({engine for engine, loss in losses if not loss.trace})):
        yield f"With no state on a device, all of a save of {engines} counts as lost."


def _intervals(run: JudgedRun) -> Notes:
    settings = run.asked.settings
    if settings.mtbf and (lacking := [each.name for each in run.variants if not each.intervals]):
        note = f"An interval for {text.some(lacking)} needs the training time that its saves take."
        yield with_cures(note, [Cure({"train_step": _USUAL_STEP}, "or your own")], run.asked)
    if not any(variant.intervals for variant in run.variants):
        return
    note = f"Intervals assume a failure every {text.duration(settings.mtbf)}."
    if not settings.mtbf:
        most, fewest = interval.FAILURES_PER_THOUSAND_NODE_DAYS
        note = (
            f"Intervals assume {most:.2f} to {fewest:.2f} failures per thousand node-days "
            "(Meta, arXiv:2410.21680); --mtbf sets your own."
        )
    if settings.size:
        size = text.size(run.asked.workload.size if run.asked.workload else 0)
        note += f" They are for this scaled state of {size}, not for the real model."
    if settings.platform == "cpu":
        note += " A CPU run has no device-to-host copy."
    if any(variant.read.is_upper_bound for variant in run.variants):
        note += " They rest on unproven reads, and a cold restore may take longer."
    yield note
