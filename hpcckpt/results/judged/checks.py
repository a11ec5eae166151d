"""The validator. A check is one function here, and its findings bear its name."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from hpcckpt import text
from hpcckpt.config.settings import flag
from hpcckpt.plan.division import doubt_about_processes, violations
from hpcckpt.plan.plan import MAX_GAP, PHASES
from hpcckpt.records.samples import Eviction
from hpcckpt.records.status import PhaseState
from hpcckpt.results.judged.cures import Cure, larger_size, without_nodes
from hpcckpt.results.judged.findings import Finding, Problem, Severity, error, warning
from hpcckpt.results.judged.run import JudgedRun, JudgedVariant
from hpcckpt.results.judged.server_cache import server_cache_problems
from hpcckpt.results.judged.targets import targets_by_figures
from hpcckpt.results.judged.verdict import Answer, errors_first
from hpcckpt.storage.filesystems.striping import UNKNOWN, departures, describe, target_name

MEMORY_MULTIPLE = 3
MOST_PADDING = 0.05
Found = Iterator[Problem]
CHECKS: list[Callable[[JudgedRun], Found]] = []


def run_checks(run: JudgedRun) -> list[Finding]:
    """Errors come first, and among them causes before their consequences."""
    found = [(rule.__name__, problem) for rule in CHECKS for problem in rule(run)]
    found += [(name, error("{why}", why=each)) for name, each in violations(run.asked.entry)]
    # The reader of MLPerf's results did not make the run, and cannot act on advice.
    with_advice = not run.measured.mlperf
    return errors_first(each.as_finding(name, run.asked, with_advice) for name, each in found)


def check(function: Callable[[JudgedRun], Found]) -> Callable[[JudgedRun], Found]:
    CHECKS.append(function)
    return function


@check
def damaged_record(run: JudgedRun) -> Found:
    advice = "Restore it from a copy, or repeat the run."
    return (error("{problem}", advice=advice, problem=each) for each in run.measured.damaged)


@check
def mixed_runs(run: JudgedRun) -> Found:
    advice = "Move that launch's folder out, and collect again."
    return (error("{problem}", advice=advice, problem=each) for each in run.measured.foreign)


@check
def wrong_bytes(run: JudgedRun) -> Found:
    if wrong := run.measured.wrong_bytes:
        words = "what was read differs from what was written: {checkpoints:some}."
        yield error(words, checkpoints=wrong)


@check
def unreadable_checkpoint(run: JudgedRun) -> Found:
    if unreadable := run.measured.unreadable:
        words = "a committed checkpoint could not be read back: {checkpoints:some}."
        advice = "Only a good read of that same checkpoint clears this; otherwise start a new run."
        yield error(words, advice="" if run.measured.source else advice, checkpoints=unreadable)


@check
def absent_chunks(run: JudgedRun) -> Found:
    counts = (step.absent_chunks for each in run.variants for step in each.read.timings.steps)
    if absent := max(counts, default=0):
        words = (
            "the checkpoint lacks {chunks:count chunk}, which Orbax has restored as zeros. It was "
            "saved in a way that leaves out chunks of zeros, so it cannot be told whether these "
            "were zeros or have been lost."
        )
        yield error(words, advice="Compare it with a copy.", chunks=absent)


@check
def failed_phase(run: JudgedRun) -> Found:
    """A launch that failed is an error until its phase has been repeated."""
    measured = run.measured
    write, read = measured.status or (None, None)
    for index, launch in enumerate(measured.launches):
        if launch.status not in ("failed", "stopped"):
            continue
        how, later = launch.status, measured.launches[index + 1 :]
        is_repeated = measured.read in later or (launch.is_write and measured.write in later)
        if phase := (write if launch.is_write else read):  # MLPerf's results have no status.
            is_repeated = not phase.failed
            if phase.state is PhaseState.CANCELLED and str(phase.log) == launch.log:
                how = "was cancelled"
        words, cause = "{launch} {how}: {cause}. Log: {log}", (launch.error or "no cause")
        severity: Severity = "warning" if is_repeated else "error"
        yield Problem(
            severity, words, launch=launch.name, how=how, cause=cause.rstrip("."), log=launch.log
        )
    # Only the first job counts, since a read that follows a failed write has nothing to add.
    failed = next((each for each in measured.status or () if each.failed), None)
    if failed and not failed.has_started:
        job = f"{failed.phase} job {failed.job_id}"
        yield error("{job}: {state}, {detail}.", job=job, state=failed.state, detail=failed.detail)


@check
def missing_phase(run: JudgedRun) -> Found:
    measured, status = run.measured, run.measured.status or ()
    if status:
        has_failed = any(each.failed for each in status)
    else:
        has_failed = bool(measured.launches) and measured.launches[-1].status != "ok"
    if has_failed:
        return  # failed_phase says why.
    if live := [each for each in status if each.live]:
        states = " and ".join(
            f"the {each.phase} job is {'still ' * (each.state is PhaseState.RUNNING)}"
            + (f"{each.state} ({each.detail})" if each.detail else each.state)
            for each in live
        )
        yield error("{states}.", advice="Collect again when the jobs have ended.", states=states)
    elif not (measured.write or measured.source):
        advice = "Run the write job, and then the read job."
        yield error("there is no complete write.", advice=advice)
    elif measured.write and not measured.read:
        words = "no complete read follows {write}."
        yield error(words, advice="Run the read job.", write=measured.write.name)
    elif not measured.read:
        yield error("there is no complete read.", advice="Run the read job.")


@check
def missing_checkpoints(run: JudgedRun) -> Found:
    if (mlperf := run.measured.mlperf) and mlperf.missing_checkpoints:
        words = "{missing} of the saves and loads that the arguments ask for are not recorded."
        yield error(words, missing=mlperf.missing_checkpoints)


@check
def phase_overlap(run: JudgedRun) -> Found:
    for before, after in pairwise(each for each in run.measured.launches if each.io_start_time):
        if before.io_end_time and after.io_start_time and after.io_start_time < before.io_end_time:
            seconds = (before.io_end_time - after.io_start_time).total_seconds()
            words = (
                "{later} began its I/O {seconds:duration} before {earlier} ended its own. Either "
                "they ran at the same time, or the nodes' clocks disagree."
            )
            yield error(words, later=after.name, earlier=before.name, seconds=seconds)
            return
    if (gap := run.measured.gap_seconds) is not None and gap < -MAX_GAP:
        words = "the read began {seconds:duration} before the write ended."
        yield error(words, advice="Submit it with afterok.", seconds=-gap)


@check
def clock_skew(run: JudgedRun) -> Found:
    if (gap := run.measured.gap_seconds) is not None and -MAX_GAP <= gap < 0:
        words = (
            "the read is stamped {seconds:duration} before the write's end, so the nodes' clocks "
            "probably disagree. Rates do not depend on them."
        )
        yield warning(words, seconds=-gap)


@check
def total_duration(run: JudgedRun) -> Found:
    counting = {each.name: each for each in (run.measured.write, run.measured.read) if each}
    for name, launch in counting.items():
        if launch.seconds <= 0:
            words = "{launch} has no usable start and end time."
            yield error(words, advice="Repeat that phase.", launch=name)


@check
def cold_read(run: JudgedRun) -> Found:
    def explained(severity: Severity, words: str, variants: Sequence[JudgedVariant]) -> Problem:
        read = variants[0].read
        return Problem(
            severity,
            words + ": {evidence}. {remedy}",
            cures=read.cold_cure.cures,
            variants=[each.name for each in variants],
            evidence=read.cold and read.cold.evidence,
            remedy=read.cold_cure.sentence,
        )

    if warm := run.with_read("warm"):
        yield explained("error", "the read was warm ({variants:some})", warm)
    if unproven := run.with_read("unproven"):
        severity: Severity = "error" if run.asked.settings.require_cold else "warning"
        yield explained(severity, "the read is not proven cold", unproven)


def _error_without_hpc(run: JudgedRun, words: str, **figures: Any) -> Problem:
    if run.measured.hpc:
        return warning(words + " The HPC exemption allows that.", is_exempt=True, **figures)
    if run.asked.assume_hpc:
        return warning(words + " The assumed HPC exemption allows that.", **figures)
    if run.measured.mlperf:
        words += " validate --hpc shows the verdict under the HPC exemption."
    cure = Cure({"hpc": True}, "if a scheduler or a relaunch makes this unavoidable")
    return error(words, cures=[cure], **figures)


def _long_gap(run: JudgedRun, words: str, **figures: Any) -> Problem:
    """In MLPerf v2.0 the gap includes start-up, which no round counts against a run."""
    mlperf = run.measured.mlperf
    pause = mlperf.pause_seconds if mlperf and not mlperf.has_gap_limit else None
    if pause is None or pause > MAX_GAP:
        return _error_without_hpc(run, words, **figures)
    words += " That includes start-up: the read was called {pause:.0f} s after the write."
    return warning(words, pause=pause, **figures)


@check
def cache_flush_validation(run: JudgedRun) -> Found:
    if (gap := run.measured.gap_seconds) is not None and gap > MAX_GAP:
        cache = next(each for each in ("warm", "unproven", "cold") if run.with_read(each))
        # Just over the limit, a rounded gap would seem to be within it.
        seconds = "{gap:.3f} s" if gap < MAX_GAP + 1 else "{gap:duration}"
        words = f"the read began {seconds} after the write, past MLPerf's 30-second limit."
        words += " It was a cold read." if cache == "cold" else ""
        yield _long_gap(run, words, gap=gap, cache=cache)


@check
def checkpoint_invocation_structure(run: JudgedRun) -> Found:
    launches = run.measured.invocations
    shape = [(launch.is_write, launch.is_read) for launch in launches]
    # A write with no read is allowed here, since missing_phase reports it.
    allowed = ([(True, True)], [(True, False)], [(True, False), (False, True)])
    if shape and shape not in allowed and not run.measured.source:
        words = (
            "MLPerf allows 1 or 2 invocations, the write before the read, and this run has "
            "{invocations}: {launches:some}."
        )
        names = [each.name for each in launches]
        if run.measured.mlperf:  # Its folders' names do not say what they did.
            names = [f"{each.name} ({each.writes} writes, {each.reads} reads)" for each in launches]
        yield _error_without_hpc(run, words, invocations=len(shape), launches=names)


@check
def checkpoint_timestamp_gap(run: JudgedRun) -> Found:
    write, read, gap = run.measured.write, run.measured.read, run.measured.gap_seconds
    if write and read and gap is not None:
        longer = max(write.seconds, read.seconds)
        if gap > MAX_GAP and gap >= longer:
            words = (
                "the gap of {gap:duration} is longer than either phase ({longer:duration}), "
                "against MLPerf's rule 2.1.24."
            )
            yield _long_gap(run, words, gap=gap, longer=longer)


@check
def hpc_assumed(run: JudgedRun) -> Found:
    if not run.asked.assume_hpc:
        return
    strict = replace(run, asked=replace(run.asked, assume_hpc=False))
    relaxed = cache_flush_validation, checkpoint_invocation_structure, checkpoint_timestamp_gap
    if any(problem.severity == "error" for rule in relaxed for problem in rule(strict)):
        yield warning(
            "the HPC exemption is assumed, not stamped: the run did not claim it, and it is not in "
            "MLPerf's rules. Without it the run is invalid."
        )


@check
def checkpoint_data_size_ratio(run: JudgedRun) -> Found:
    write, memory = run.measured.write, run.measured.node_memory_bytes
    if write and write.nodes and (unproven := run.with_read("unproven")):
        share = unproven[0].write.timings.bytes_per_checkpoint / write.nodes
        if share < MEMORY_MULTIPLE * memory:
            words = (
                "a node's {share:size} of a checkpoint is under {multiple} times its {memory:size} "
                "of memory, so a cache could hold it."
            )
            yield warning(words, share=share, multiple=MEMORY_MULTIPLE, memory=memory)


@check
def fsync(run: JudgedRun) -> Found:
    if run.measured.write and not run.measured.fsync:
        words = "the writes were not fsynced, so they timed a cache."
        yield error(words, advice="Repeat them with fsync.")


@check
def separate_filesystems(run: JudgedRun) -> Found:
    if run.asked.entry.division and run.measured.results_on_same_filesystem:
        yield warning("results and checkpoints share a file system; MLPerf wants them apart.")


@check
def processes_per_host(run: JudgedRun) -> Found:
    """This is the warning for exactly 4. Fewer break the division's rules, which is an error."""
    if doubt := doubt_about_processes(run.asked.entry):
        yield warning("{doubt}", doubt=doubt)


@check
def node_count(run: JudgedRun) -> Found:
    launches, advice = (run.measured.write, run.measured.read), "Check the launcher's host list."
    words = "the ranks of {launch} ran on {hosts:count host}, not the {planned} planned."
    for each, (_, planned) in zip(launches, run.asked.entry.jobs, strict=False):
        if each and each.nodes != planned:
            yield warning(words, advice=advice, launch=each.name, hosts=each.nodes, planned=planned)


@check
def striping(run: JudgedRun) -> Found:
    """Whether the files got the layout that was asked for."""
    asked = run.asked.settings.striping
    if not (any(asked) and run.measured.write):
        return
    for layout in (each.layout for each in run.measured.variants):
        if layout and (missed := departures(layout, asked)):
            words = "the files got {layout}, whatever {options} says."
            advice = "The file system may have too few OSTs, or the nodes may lack its tools."
            options = " and ".join(map(flag, missed))
            yield warning(words, advice=advice, layout=describe(layout), options=options)
            return
        is_shown = layout and asked.stripe_count != -1  # No file tells how many OSTs there are.
        if not is_shown and run.measured.machine and run.measured.machine.striping == UNKNOWN:
            words = "the layout that was asked for could not be set or confirmed."
            yield warning(words, advice="Check that the nodes have the tools for it.")
            return


@check
def below_target(run: JudgedRun) -> Found:
    missed = [each for each in targets_by_figures(run) if each.answer is Answer.FAIL]
    for phase in PHASES:
        if own := [each for each in missed if each.setting == f"min_{phase}"]:
            below = [f"{each.variant} at {text.figure(each.measured)} GiB/s" for each in own]
            words = "the {phase} must reach {target:figure} GiB/s (--min-{phase}): {below:some}."
            yield error(words, phase=phase, target=own[0].limit, below=below)
    if own := [each for each in missed if each.setting == "max_stall"]:
        words = "a stall lasted {longest:duration}, and --max-stall allows {target:duration}."
        yield error(words, target=own[0].limit, longest=max(each.measured or 0 for each in own))


@check
def unproven_target(run: JudgedRun) -> Found:
    undecided = [each for each in targets_by_figures(run) if each.answer is Answer.CANNOT_TELL]
    if reads := [each for each in undecided if each.setting == "min_read" and each.measured]:
        unproven = {each.name for each in run.with_read("unproven")}
        if names := [each.variant for each in reads if each.variant in unproven]:
            words = (
                "the read of {variants:some} is unproven, so it cannot show that the storage "
                "reaches {target:figure} GiB/s (--min-read). A cold read would."
            )
            yield error(words, variants=names, target=reads[0].limit)
    if run.measured.read and any(each.setting == "max_stall" for each in undecided):
        waits = [phase.waits for variant in run.variants for phase in variant.phases]
        words = "these nodes did not record their waits for storage, so --max-stall cannot be met."
        if all(each.are_known for each in waits):
            words = (
                "a node waited {longest:duration} for one call, which is over --max-stall. It may "
                "be a stall, or a large call on slow storage, or a deletion between checkpoints."
            )
        yield error(words, longest=max((each.longest_other for each in waits), default=0))


@check
def stall(run: JudgedRun) -> Found:
    """One finding for the run, which describes its longest stall."""
    found = [(each, v, p) for v in run.variants for p in v.phases for each in p.waits.stalls]
    if not found:
        return
    longest, variant, phase = max(found, key=lambda each: each[0].seconds)
    words = (
        "storage stalled for {seconds:duration} from {start_time:time}, {when} checkpoint "
        "{checkpoint} ({variant}), on {hosts:some}."
    )
    words += " That is the longest of {stalls:,} stalls." if len(found) > 1 else ""
    verb = "saving" if phase is variant.write else "restoring"
    yield warning(
        words,
        advice="Look in the servers' and the network's logs for that time.",
        seconds=longest.seconds,
        start_time=longest.start_time,
        when=f"{'while' if longest.timed_seconds else 'before'} {verb}",
        checkpoint=longest.checkpoint,
        variant=variant.name,
        hosts=longest.nodes,
        stalls=len(found),
    )


@check
def slow_target(run: JudgedRun) -> Found:
    """One finding for each phase, about the variant that lost the most time."""
    for phase in PHASES:
        if held_up := [each for each in run.variants if each.phase(phase).targets.slow]:
            variant = max(held_up, key=lambda each: each.phase(phase).targets.cost_seconds)
            targets = variant.phase(phase).targets
            yield warning(
                "{targets:some} took " + "up to " * (len(targets.slow) > 1) + "{ratio:.1f} times "
                "as long to {phase} as the other OSTs. That cost {variant} about "
                "{seconds:duration} a checkpoint.",
                advice="Check its disks, its server and its load.",
                variant=variant.name,
                targets=list(map(target_name, targets.slow)),
                phase=phase,
                ratio=targets.ratios[targets.slow[0]],
                seconds=targets.cost_seconds,
            )


@check
def slow_node(run: JudgedRun) -> Found:
    """One finding for each phase, about the variant that lost the most time."""
    for phase in PHASES:
        if held_up := [each for each in run.variants if each.phase(phase).nodes.slow]:
            variant = max(held_up, key=lambda each: each.phase(phase).nodes.cost_seconds)
            nodes, timings = variant.phase(phase).nodes, variant.phase(phase).timings
            yield warning(
                "{hosts:some} took " + "up to " * (len(nodes.slow) > 1) + "{ratio:.1f} times as "
                "long to {phase} as the other nodes. That cost {variant} {seconds:duration} a "
                "checkpoint, {share:.0%} of its time. Check the node's link and its load.",
                cures=without_nodes(nodes.slow, run.asked),
                hosts=nodes.slow,
                ratio=nodes.ratio,
                phase=phase,
                variant=variant.name,
                seconds=nodes.cost_seconds,
                share=nodes.cost_seconds / statistics.fmean(timings.seconds),
            )


@check
def eviction_fallback(run: JudgedRun) -> Found:
    verdicts = [phase.cold for each in run.variants for phase in each.phases if phase.cold]
    used = {eviction for each in verdicts for eviction in each.evictions}
    if run.asked.settings.evict == Eviction.DROP_CACHES and used - {Eviction.DROP_CACHES}:
        instead = ", so fadvise was used instead" if Eviction.FADVISE in used else ""
        yield warning(f"dropping the page cache needs root or sudo -n{instead}.")


@check
def padding(run: JudgedRun) -> Found:
    for variant in run.measured.variants[:1]:  # All variants have the same layout.
        if variant.padding_bytes > MOST_PADDING * variant.write.bytes_per_checkpoint:
            words = "even shards took {padding:size} of padding, which the rates leave out."
            advice, cures = "A rank count with small factors needs less.", larger_size(run.asked)
            yield warning(words, cures=cures, advice=advice, padding=variant.padding_bytes)


@check
def restore_in_loop_cache(run: JudgedRun) -> Found:
    loops = [v.in_loop.cold for v in run.variants if v.in_loop and v.in_loop.timings.seconds]
    if loop := next((each for each in loops if each and each.cache != "cold"), None):
        words = "the restores inside the write job were {cache}: {evidence}."
        yield warning(words, cache=loop.cache, evidence=loop.evidence)


@check
def server_cache(run: JudgedRun) -> Found:
    return server_cache_problems(run)


@check
def overlapping_run(run: JudgedRun) -> Found:
    if shared := run.measured.overlaps:
        words = (
            "for {seconds:duration} it shared the file system with {runs:some}, so its rates may "
            "be too low."
        )
        advice = "Repeat it alone; hpcckpt study queues runs one after another."
        yield warning(words, advice=advice, seconds=max(shared.values()), runs=sorted(shared))
