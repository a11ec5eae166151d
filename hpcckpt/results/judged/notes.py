"""What a reader must know to take a run's figures rightly. None of it bears on the verdict."""

import math
import statistics
from collections.abc import Iterator

from hpcckpt.config.settings import SHORTEST_STALL
from hpcckpt.plan.plan import MAX_GAP, PHASES
from hpcckpt.results.judged import interval, significance
from hpcckpt.results.judged.cures import better_striping, larger_size
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.statements import Cure, Statement, too_noisy
from hpcckpt.storage.filesystems.striping import target_name

_OVERHEAD_SECONDS = 1.0  # Below this, a save is mostly fixed costs.
_USUAL_STEP = 0.1
Notes = Iterator[Statement]


def caveats_on(run: JudgedRun) -> list[Statement]:
    """Those that may change what a reader does. A terminal shows them too."""
    rules = [_on_mlperf, _on_a_second_read, _on_two_releases, _on_buffering_asked_for]
    rules += [_on_an_unused_budget]
    if run.verdict.is_sound and not run.measured.mlperf:
        rules += [_on_a_narrow_shared_file, _on_a_narrow_ceiling, _on_the_ceiling]
        rules += [_on_a_node_or_its_target, _on_a_lone_wait]
        rules += [_on_a_doubtful_node, _on_rehearsals, _on_training, _on_intervals]
    return [note.allowed_by(run.asked) for rule in rules for note in rule(run)]


def background_on(run: JudgedRun) -> list[Statement]:
    """Those that only a page has room for."""
    rules = [_on_what_cold_means, _on_no_timeline, _on_usual_buffering, _on_short_saves]
    return [note.allowed_by(run.asked) for rule in rules for note in rule(run)]


def _on_a_second_read(run: JudgedRun) -> Notes:
    read, earlier = run.measured.read, run.measured.earlier_reads
    if read and read.start_time and earlier and earlier[-1].start_time:
        words = (
            "The checkpoints were read again on {date:date}. The figures are of that read, and "
            "replace those of {earlier:date}."
        )
        yield Statement(words, date=read.start_time, earlier=earlier[-1].start_time)


def _on_an_unused_budget(run: JudgedRun) -> Notes:
    write, used, settings = run.measured.write, run.measured.write_loop_seconds, run.asked.settings
    if write and write.writes == settings.checkpoints and used < settings.time_budget:
        words = (
            "The write used {used:duration} of its {budget:duration} time budget, since it reached "
            "--checkpoints {most}. Leave that out to use it all."
        )
        yield Statement(words, used=used, budget=settings.time_budget, most=write.writes)


def _on_two_releases(run: JudgedRun) -> Notes:
    changed = [
        Statement("{name} {old} and {new}", name=name, old=old, new=new)
        for name, (old, new) in run.measured.changed_versions.items()
    ]
    if changed:
        yield Statement("The write and the read ran with {changed:some}.", changed=changed)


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


def _on_buffering_asked_for(run: JudgedRun) -> Notes:
    return _on_buffering(run, could_be_direct=True)


def _on_usual_buffering(run: JudgedRun) -> Notes:
    return _on_buffering(run, could_be_direct=False)


def _on_buffering(run: JudgedRun, could_be_direct: bool) -> Notes:
    if not (sizes := run.measured.direct_above):
        return
    specs = {each.name: each.spec for each in run.measured.variants}
    names = [
        name
        for name, spec in specs.items()
        if not spec.uses_o_direct and type(spec)().uses_o_direct == could_be_direct
    ]
    if names:
        words = (
            "{filesystem}'s hybrid I/O is on: it turns buffered writes of {write:size} or more, "
            "and reads of {read:size} or more, into direct I/O. So such calls of {variants:some} "
            "were not buffered."
        )
        filesystem = run.measured.filesystem.name
        yield Statement(
            words, filesystem=filesystem, write=sizes.write, read=sizes.read, variants=names
        )


def _on_a_narrow_shared_file(run: JudgedRun) -> Notes:
    if narrow := next(filter(run.measured.shares_a_narrow_file, run.measured.variants), None):
        words = "{name} was no ceiling here: its shared file lay on only {own:count OST}."
        cures = better_striping(run.measured, run.asked, narrow)
        yield Statement(words, cures, name=narrow.name, own=narrow.targets)


def _on_a_narrow_ceiling(run: JudgedRun) -> Notes:
    narrow = next((each for each in run.measured.variants if each.is_ceiling), None)
    if narrow and not (run.measured.ceiling or run.measured.shares_a_narrow_file(narrow)):
        widest = max(run.measured.variants, key=lambda each: each.targets or 0)
        own, most = narrow.targets or 1, widest.targets or 1
        stripes = max(1, narrow.layout[-1].count) if narrow.layout else 1
        words = (
            "{ceiling} was not the ceiling here: its files lay on {own:count OST}, and those of "
            "{widest} on {most:,}."
        )
        cure = Cure({"stripe_count": math.ceil(stripes * most / own)})
        yield Statement(words, [cure], ceiling=narrow.name, widest=widest.name, own=own, most=most)


def _on_the_ceiling(run: JudgedRun) -> Notes:
    ceiling = next((v for v in run.variants if run.measured.can_be_ceiling(v.measured)), None)
    if not ceiling:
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


def _on_a_node_or_its_target(run: JudgedRun) -> Notes:
    found = {index for v in run.variants for each in v.phases for index in each.targets.confounded}
    if found:
        words = (
            "Whatever used {targets:some} was slow. The run cannot tell which OST or node is the "
            "cause, since they always went together."
        )
        advice = "A run with other numbers of nodes or stripes pairs them otherwise."
        yield Statement(words, advice=advice, targets=list(map(target_name, sorted(found))))


def _on_a_lone_wait(run: JudgedRun) -> Notes:
    lone = [each for v in run.variants for each in v.phases if len(each.timings.seconds) == 1]
    longest = max((each.longest_other_wait for each in lone), default=0)
    if longest >= SHORTEST_STALL and not run.verdict.has("unproven_target"):
        words = (
            "A node waited {seconds:duration} for one call. One checkpoint cannot tell whether "
            "that was a stall."
        )
        yield Statement(words, [Cure({"checkpoints": 3})], seconds=longest)


def _on_no_timeline(run: JudgedRun) -> Notes:
    phases = [each for v in run.variants for each in v.phases if each.timings.timed]
    if not all(step.progress for each in phases for step in each.timings.steps):
        yield Statement("This run has no timeline, since an earlier release recorded it.")
    elif not all(each.has_timeline for each in phases):
        yield Statement("Stalls are unknown: the job was suspended, or its nodes hide their waits.")


def _on_short_saves(run: JudgedRun) -> Notes:
    saves = [
        v.write.timings.seconds
        for v in run.variants
        if run.holds(v.write) and v.write.timings.timed
    ]
    if saves and min(map(statistics.median, saves)) < _OVERHEAD_SECONDS:
        words = "A save of under a second measures overhead as well as storage."
        yield Statement(words, larger_size(run.asked))


def _on_rehearsals(run: JudgedRun) -> Notes:
    words = {
        "write": "The rates leave out the first save, which pays one-time costs: {firsts:some}.",
        "read": "They leave out the first restore too, which may be warm: {firsts:some}.",
    }
    for phase in PHASES:
        firsts = [
            Statement("{name} took {seconds:duration}", name=variant.name, seconds=seconds)
            for variant in run.variants
            if (seconds := variant.phase(phase).timings.rehearsal_seconds)
        ]
        if firsts:
            yield Statement(words[phase], firsts=firsts)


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
    if settings.mtbf and (lacking := [each.name for each in run.variants if not each.intervals]):
        words = "An interval for {variants:some} needs the training time that its saves take."
        yield Statement(words, [Cure({"train_step": _USUAL_STEP}, "or your own")], variants=lacking)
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
    if settings.platform == "cpu":
        words += " A CPU run has no device-to-host copy."
    if any(variant.read.is_upper_bound for variant in run.variants):
        words += " They rest on unproven reads, and a cold restore may take longer."
    size = run.asked.workload.size if run.asked.workload else 0
    rates = interval.FAILURES_PER_THOUSAND_NODE_DAYS
    yield Statement(words, mtbf=settings.mtbf, size=size, rates=rates)
