"""The validator. A check is one function here, and its name is that of its findings."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from hpcckpt.config.settings import flag
from hpcckpt.plan.division import doubt_about_processes, violations
from hpcckpt.plan.plan import MAX_GAP, PHASES
from hpcckpt.records.samples import Eviction
from hpcckpt.records.status import PhaseState
from hpcckpt.results.judged.cures import larger_size, without_nodes
from hpcckpt.results.judged.run import JudgedRun, JudgedVariant
from hpcckpt.results.judged.server_cache import server_cache_findings
from hpcckpt.results.judged.statements import Cure, Statement
from hpcckpt.results.judged.targets import targets_of
from hpcckpt.results.judged.verdict import Answer, Finding, Severity, errors_first
from hpcckpt.storage.filesystems.striping import UNKNOWN, departures, describe, target_name

MEMORY_MULTIPLE = 3
MOST_PADDING = 0.05
Found = Iterator[tuple[Severity, Statement]]
CHECKS: list[Callable[[JudgedRun], Found]] = []


def run_checks(run: JudgedRun) -> list[Finding]:
    """Errors come first, and among them causes before their consequences."""
    findings = []
    for rule in CHECKS:
        for severity, found in rule(run):
            if run.measured.mlperf:  # The reader did not make the run, and cannot act on it.
                found = Statement(found.template, (), "", **found.figures)
            findings.append(Finding(rule.__name__, severity, found.allowed_by(run.asked)))
    for name, breach in violations(run.asked.entry):
        findings.append(Finding(name, "error", Statement("{breach}", breach=breach)))
    return errors_first(findings)


def check(function: Callable[[JudgedRun], Found]) -> Callable[[JudgedRun], Found]:
    CHECKS.append(function)
    return function


@check
def damaged_record(run: JudgedRun) -> Found:
    for problem in run.measured.damaged:
        advice = "Restore it from a copy, or repeat the run."
        yield "error", Statement("{problem}", advice=advice, problem=problem)


@check
def mixed_runs(run: JudgedRun) -> Found:
    for problem in run.measured.foreign:
        advice = "Move that launch's folder out, and collect again."
        yield "error", Statement("{problem}", advice=advice, problem=problem)


@check
def wrong_bytes(run: JudgedRun) -> Found:
    if wrong := run.measured.wrong_bytes:
        words = "what was read differs from what was written: {checkpoints:some}."
        yield "error", Statement(words, checkpoints=wrong)


@check
def unreadable_checkpoint(run: JudgedRun) -> Found:
    if unreadable := run.measured.unreadable:
        words = "a committed checkpoint could not be read back: {checkpoints:some}."
        advice = "Only a good read of that same checkpoint clears this; otherwise start a new run."
        advice = "" if run.measured.source else advice
        yield "error", Statement(words, advice=advice, checkpoints=unreadable)


@check
def absent_chunks(run: JudgedRun) -> Found:
    if absent := max(
        (s.absent_chunks for v in run.variants for s in v.read.timings.steps), default=0
    ):
        words = (
            "the checkpoint lacks {chunks:count chunk}, which Orbax has restored as zeros. It was "
            "saved in a way that leaves out chunks of zeros, so it cannot be told whether these "
            "were zeros or have been lost."
        )
        yield "error", Statement(words, advice="Compare it with a copy.", chunks=absent)


@check
def failed_phase(run: JudgedRun) -> Found:
    """A launch that failed is an error until its phase has been repeated."""
    measured = run.measured
    write, read = measured.status or (None, None)
    for index, launch in enumerate(measured.launches):
        if launch.status not in ("failed", "stopped"):
            continue
        is_write, _ = launch.does
        phase_status, later = write if is_write else read, measured.launches[index + 1 :]
        mended = measured.read in later or (is_write and measured.write in later)
        how = launch.status
        if phase_status:
            mended = not phase_status.failed
            if phase_status.state is PhaseState.CANCELLED and str(phase_status.log) == launch.log:
                how = "was cancelled"
        cause = (launch.error or "no cause").rstrip(".")
        words = "{launch} {how}: {cause}. Log: {log}"
        found = Statement(words, launch=launch.name, how=how, cause=cause, log=launch.log)
        yield ("warning" if mended else "error"), found
    # A read that follows a failed write has nothing to add.
    failed = next((each for each in measured.status or () if each.failed), None)
    if failed and not failed.has_started:
        job = f"{failed.phase} job {failed.job_id}"
        words = "{job}: {state}, {detail}."
        yield "error", Statement(words, job=job, state=failed.state, detail=failed.detail)


@check
def missing_phase(run: JudgedRun) -> Found:
    measured, status = run.measured, run.measured.status or ()
    if status:
        has_failed = any(phase_status.failed for phase_status in status)
    else:
        has_failed = bool(measured.launches) and measured.launches[-1].status != "ok"
    if has_failed:
        return  # failed_phase says why.
    if live := [phase_status for phase_status in status if phase_status.live]:
        states = " and ".join(
            f"the {each.phase} job is {'still ' * (each.state is PhaseState.RUNNING)}"
            + (f"{each.state} ({each.detail})" if each.detail else each.state)
            for each in live
        )
        advice = "Collect again when the jobs have ended."
        yield "error", Statement("{states}.", advice=advice, states=states)
    elif measured.source:
        if not measured.read:
            yield "error", Statement("there is no complete read.", advice="Run the read job.")
    elif not measured.write:
        advice = "Run the write job, and then the read job."
        yield "error", Statement("there is no complete write.", advice=advice)
    elif not measured.read:
        words = "no complete read follows {write}."
        yield "error", Statement(words, advice="Run the read job.", write=measured.write.name)


@check
def missing_checkpoints(run: JudgedRun) -> Found:
    if (mlperf := run.measured.mlperf) and mlperf.missing_checkpoints:
        words = "{missing} of the saves and loads that the arguments ask for are not recorded."
        yield "error", Statement(words, missing=mlperf.missing_checkpoints)


@check
def phase_overlap(run: JudgedRun) -> Found:
    for before, after in pairwise(each for each in run.measured.launches if each.io_start_time):
        if before.io_end_time and after.io_start_time and after.io_start_time < before.io_end_time:
            seconds = (before.io_end_time - after.io_start_time).total_seconds()
            words = (
                "{later} began its I/O {seconds:duration} before {earlier} ended its own. Either "
                "they ran at the same time, or the nodes' clocks disagree."
            )
            yield "error", Statement(words, later=after.name, earlier=before.name, seconds=seconds)
            return
    if (gap := run.measured.gap_seconds) is not None and gap < -MAX_GAP:
        words = "the read began {seconds:duration} before the write ended."
        yield "error", Statement(words, advice="Submit it with afterok.", seconds=-gap)


@check
def clock_skew(run: JudgedRun) -> Found:
    if (gap := run.measured.gap_seconds) is not None and -MAX_GAP <= gap < 0:
        words = (
            "the read is stamped {seconds:duration} before the write's end, so the nodes' clocks "
            "probably disagree. Rates do not depend on them."
        )
        yield "warning", Statement(words, seconds=-gap)


@check
def total_duration(run: JudgedRun) -> Found:
    counting = {each.name: each for each in (run.measured.write, run.measured.read) if each}
    for name, launch in counting.items():
        if launch.seconds <= 0:
            words = "{launch} has no usable start and end time."
            yield "error", Statement(words, advice="Repeat that phase.", launch=name)


@check
def cold_read(run: JudgedRun) -> Found:
    def explained(words: str, variants: Sequence[JudgedVariant]) -> Statement:
        read, names = variants[0].read, [each.name for each in variants]
        evidence, cure = read.cold and read.cold.evidence, read.cold_cure or Statement("")
        words += ": {evidence}. " + cure.template
        return Statement(words, cure.cures, "", variants=names, evidence=evidence, **cure.figures)

    if warm := run.reads("warm"):
        yield "error", explained("the read was warm ({variants:some})", warm)
    if unproven := run.reads("unproven"):
        found = explained("the read is not proven cold", unproven)
        yield ("error" if run.asked.settings.require_cold else "warning"), found


def _relaxed_by_hpc(run: JudgedRun, words: str, **figures: object) -> tuple[Severity, Statement]:
    if run.measured.hpc:
        words += " The HPC exemption allows that."
        return "warning", Statement(words, (), "", is_exempt=True, **figures)
    if run.asked.assume_hpc:
        words += " The assumed HPC exemption allows that."
        return "warning", Statement(words, (), "", **figures)
    if run.measured.mlperf:
        words += " validate --hpc shows the verdict under the HPC exemption."
    cure = Cure({"hpc": True}, "if a scheduler makes this unavoidable")
    return "error", Statement(words, [cure], "", **figures)


def _long_gap(run: JudgedRun, words: str, **figures: object) -> tuple[Severity, Statement]:
    """A gap between the phases' I/O includes start-up, which no round holds against a run."""
    mlperf = run.measured.mlperf
    pause = mlperf.pause_seconds if mlperf and not mlperf.has_gap_limit else None
    if pause is None or pause > MAX_GAP:
        return _relaxed_by_hpc(run, words, **figures)
    words += " That includes start-up: the read was called {pause:.0f} s after the write."
    return "warning", Statement(words, (), "", pause=pause, **figures)


@check
def cache_flush_validation(run: JudgedRun) -> Found:
    if (gap := run.measured.gap_seconds) is not None and gap > MAX_GAP:
        cache = next(each for each in ("warm", "unproven", "cold") if run.reads(each))
        # Just over the limit, a rounded gap would seem to be within it.
        words = "{gap:.3f} s" if gap < MAX_GAP + 1 else "{gap:duration}"
        words = f"the read began {words} after the write, past MLPerf's 30-second limit."
        yield _long_gap(
            run, words + " It was a cold read." * (cache == "cold"), gap=gap, cache=cache
        )


@check
def checkpoint_invocation_structure(run: JudgedRun) -> Found:
    launches = [e for e in run.measured.launches if e.name not in run.measured.no_invocations]
    shape = [launch.does for launch in launches]
    allowed = ([(True, True)], [(True, False)], [(True, False), (False, True)])
    if (
        shape and shape not in allowed and not run.measured.source
    ):  # A write with no read is missing_phase's to report.
        words = (
            "MLPerf allows 1 or 2 invocations, the write before the read, and this run has "
            "{invocations} (writes/reads: {counts:some})."
        )
        counts = [f"{launch.writes}/{launch.reads}" for launch in launches]
        yield _relaxed_by_hpc(run, words, invocations=len(shape), counts=counts)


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


def needs_hpc_exemption(run: JudgedRun) -> bool:
    strict = replace(
        run, measured=replace(run.measured, hpc=False), asked=replace(run.asked, assume_hpc=False)
    )
    relaxed = cache_flush_validation, checkpoint_invocation_structure, checkpoint_timestamp_gap
    return any(severity == "error" for rule in relaxed for severity, _ in rule(strict))


@check
def hpc_assumed(run: JudgedRun) -> Found:
    if run.asked.assume_hpc and not run.measured.hpc and needs_hpc_exemption(run):
        words = (
            "the HPC exemption is assumed, not stamped: the run did not claim it, and it is not in "
            "MLPerf's rules. Without it the run is invalid."
        )
        yield "warning", Statement(words)


@check
def checkpoint_data_size_ratio(run: JudgedRun) -> Found:
    write, memory = run.measured.write, run.measured.node_memory_bytes
    if write and write.nodes and (unproven := run.reads("unproven")):
        share = unproven[0].write.timings.bytes_per_checkpoint / write.nodes
        if share < MEMORY_MULTIPLE * memory:
            words = (
                "a node's {share:size} of a checkpoint is under {multiple} times its {memory:size} "
                "of memory, so a cache could hold it."
            )
            yield "warning", Statement(words, share=share, multiple=MEMORY_MULTIPLE, memory=memory)


@check
def fsync(run: JudgedRun) -> Found:
    if run.measured.write and not run.measured.fsync:
        words = "the writes were not fsynced, so they timed a cache."
        yield "error", Statement(words, advice="Repeat them with fsync.")


@check
def separate_filesystems(run: JudgedRun) -> Found:
    if run.asked.entry.division and run.measured.results_on_same_filesystem:
        words = "results and checkpoints share a file system; MLPerf wants them apart."
        yield "warning", Statement(words)


@check
def processes_per_host(run: JudgedRun) -> Found:
    """Fewer are a breach of the division, and so an error."""
    if doubt := doubt_about_processes(run.asked.entry):
        yield "warning", Statement("{doubt}", doubt=doubt)


@check
def node_count(run: JudgedRun) -> Found:
    launches = (run.measured.write, run.measured.read)
    for launch, (_, planned) in zip(launches, run.asked.entry.jobs, strict=False):
        if launch and launch.nodes != planned:
            words = "the ranks of {launch} ran on {hosts:count host}, not the {planned} planned."
            advice = "Check the launcher's host list."
            figures = {"launch": launch.name, "hosts": launch.nodes, "planned": planned}
            yield "warning", Statement(words, (), advice, **figures)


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
            yield "warning", Statement(words, (), advice, layout=describe(layout), options=options)
            return
        is_shown = layout and asked.stripe_count != -1  # No file tells how many OSTs there are.
        if not is_shown and run.measured.machine and run.measured.machine.striping == UNKNOWN:
            words = "the layout that was asked for could not be set or confirmed."
            yield "warning", Statement(words, advice="Check that the nodes have the tools for it.")
            return


@check
def below_target(run: JudgedRun) -> Found:
    missed = [each for each in targets_of(run) if each.answer is Answer.FAIL]
    for phase in PHASES:
        if own := [each for each in missed if each.setting == f"min_{phase}"]:
            words = "{name} at {rate:figure} GiB/s"
            below = [Statement(words, name=each.variant, rate=each.measured) for each in own]
            words = "the {phase} must reach {target:figure} GiB/s (--min-{phase}): {below:some}."
            yield "error", Statement(words, phase=phase, target=own[0].limit, below=below)
    if own := [each for each in missed if each.setting == "max_stall"]:
        words = "a stall lasted {longest:duration}, and --max-stall allows {target:duration}."
        longest = max(each.measured or 0 for each in own)
        yield "error", Statement(words, target=own[0].limit, longest=longest)


@check
def unproven_target(run: JudgedRun) -> Found:
    open_ones = [each for each in targets_of(run) if each.answer is Answer.CANNOT_TELL]
    unproven = {each.name for each in run.reads("unproven")}
    reads = [
        e for e in open_ones if e.setting == "min_read" and e.measured and e.variant in unproven
    ]
    if reads:
        words = (
            "the read of {variants:some} is unproven, so it cannot show that the storage reaches "
            "{target:figure} GiB/s (--min-read). A cold read would."
        )
        yield "error", Statement(words, variants=[e.variant for e in reads], target=reads[0].limit)
    if run.measured.read and any(each.setting == "max_stall" for each in open_ones):
        phases = [phase for variant in run.variants for phase in variant.phases]
        words = "these nodes did not record their waits for storage, so --max-stall cannot be met."
        if all(phase.has_timeline for phase in phases):
            words = (
                "a node waited {longest:duration} for one call, which is over --max-stall. It may "
                "be a stall, or a large call on slow storage, or a deletion between checkpoints."
            )
        yield "error", Statement(words, longest=max(each.longest_other_wait for each in phases))


@check
def stall(run: JudgedRun) -> Found:
    """Once for the run, with the longest first."""
    found = [(each, v, phase) for v in run.variants for phase in v.phases for each in phase.stalls]
    if not found:
        return
    longest, variant, phase = max(found, key=lambda each: each[0].seconds)
    words = (
        "storage stalled for {seconds:duration} from {start_time:time}, {when} checkpoint "
        "{checkpoint} ({variant}), on {hosts:some}."
    )
    words += " That is the longest of {stalls:,} stalls." * (len(found) > 1)
    verb = "saving" if phase is variant.write else "restoring"
    yield (
        "warning",
        Statement(
            words,
            advice="Look in the servers' and the network's logs for that time.",
            seconds=longest.seconds,
            start_time=longest.start_time,
            when=f"{'while' if longest.timed_seconds else 'before'} {verb}",
            checkpoint=longest.checkpoint,
            variant=variant.name,
            hosts=longest.nodes,
            stalls=len(found),
        ),
    )


@check
def slow_target(run: JudgedRun) -> Found:
    """Once for each phase, of the variant that it cost the most."""
    for phase in PHASES:
        held_up = [each for each in run.variants if each.phase(phase).targets.slow]
        for variant in sorted(held_up, key=lambda v: -v.phase(phase).targets.cost_seconds)[:1]:
            targets = variant.phase(phase).targets
            words = (
                "{targets:some} took " + "up to " * (len(targets.slow) > 1) + "{ratio:.1f} times "
                "as long to {phase} as the other OSTs. That cost {variant} about "
                "{seconds:duration} a checkpoint."
            )
            figures: dict[str, object] = {
                "targets": list(map(target_name, targets.slow)),
                "phase": phase,
            }
            figures |= {"ratio": targets.ratios[targets.slow[0]], "seconds": targets.cost_seconds}
            advice = "Check its disks, its server and its load."
            yield "warning", Statement(words, (), advice, variant=variant.name, **figures)


@check
def slow_node(run: JudgedRun) -> Found:
    """Once for each phase, of the variant that it cost the most."""
    for phase in PHASES:
        held_up = [each for each in run.variants if each.phase(phase).nodes.slow]
        for variant in sorted(held_up, key=lambda v: -v.phase(phase).nodes.cost_seconds)[:1]:
            nodes, timings = variant.phase(phase).nodes, variant.phase(phase).timings
            words = (
                "{hosts:some} took " + "up to " * (len(nodes.slow) > 1) + "{ratio:.1f} times as "
                "long to {phase} as the other nodes. That cost {variant} {seconds:duration} a "
                "checkpoint, {share:.0%} of its time. Check the node's link and its load."
            )
            yield (
                "warning",
                Statement(
                    words,
                    without_nodes(nodes.slow, run.asked),
                    hosts=nodes.slow,
                    ratio=nodes.ratio,
                    phase=phase,
                    variant=variant.name,
                    seconds=nodes.cost_seconds,
                    share=nodes.cost_seconds / statistics.fmean(timings.seconds),
                ),
            )


@check
def eviction_fallback(run: JudgedRun) -> Found:
    reads = [read for each in run.variants for read in (each.read, each.in_loop) if read]
    used = {eviction for read in reads if read.cold for eviction in read.cold.evictions}
    if run.asked.settings.evict == Eviction.DROP_CACHES and used - {Eviction.DROP_CACHES}:
        words = "dropping the page cache needs root or sudo -n"
        words += ", so fadvise was used instead." if Eviction.FADVISE in used else "."
        yield "warning", Statement(words)


@check
def padding(run: JudgedRun) -> Found:
    for variant in run.measured.variants[:1]:
        if variant.padding_bytes > MOST_PADDING * variant.write.bytes_per_checkpoint:
            words = "even shards took {padding:size} of padding, which the rates leave out."
            advice = "A rank count with small factors needs less."
            cures = larger_size(run.asked)
            yield "warning", Statement(words, cures, advice, padding=variant.padding_bytes)


@check
def restore_in_loop_cache(run: JudgedRun) -> Found:
    loops = [v.in_loop.cold for v in run.variants if v.in_loop and v.in_loop.timings.seconds]
    for loop in [loop for loop in loops if loop and loop.cache != "cold"][:1]:
        words = "the restores inside the write job were {cache}: {evidence}."
        yield "warning", Statement(words, cache=loop.cache, evidence=loop.evidence)


@check
def server_cache(run: JudgedRun) -> Found:
    for found in server_cache_findings(run):
        yield "warning", found


@check
def overlapping_run(run: JudgedRun) -> Found:
    if shared := run.measured.overlaps:
        words = (
            "for {seconds:duration} it shared the file system with {runs:some}, so its rates may "
            "be too low."
        )
        advice = "Repeat it alone; hpcckpt study queues runs one after another."
        seconds = max(shared.values())
        yield "warning", Statement(words, advice=advice, seconds=seconds, runs=sorted(shared))
