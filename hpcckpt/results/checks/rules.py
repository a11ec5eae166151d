"""The validator. Each check is a pure function, whose name is that of its findings."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Literal

from hpcckpt import text
from hpcckpt.plan.division import breaches
from hpcckpt.plan.plan import MAX_GAP
from hpcckpt.records.standing import Progress, Standing
from hpcckpt.results.checks.cold_finding import cold_read
from hpcckpt.results.checks.facts import Facts
from hpcckpt.results.report import Finding, LaunchSummary, Rates, Result, Slowness

MEMORY_MULTIPLE = 3
MOST_PADDING = 0.05
Complaints = Iterator[tuple[Literal["error", "warning"], str]]
CHECKS: list[Callable[[Facts], Complaints]] = []


def run_checks(facts: Facts) -> list[Finding]:
    """Errors come first, and among them causes before their consequences."""
    findings = [Finding(check.__name__, *each) for check in CHECKS for each in check(facts)]
    findings += [Finding(name, "error", message) for name, message in breaches(facts.entry)]
    return sorted(findings, key=lambda finding: finding.severity != "error")


def check(function: Callable[[Facts], Complaints]) -> Callable[[Facts], Complaints]:
    CHECKS.append(function)
    return function


def _relaxed_by_hpc(facts: Facts, message: str, ending: str) -> Complaints:
    if facts.hpc:
        yield "warning", f"{message}. The HPC exemption (--hpc) makes this a warning{ending}"
    elif facts.assume_hpc:
        yield "warning", f"{message}. The assumed HPC exemption makes this a warning."
    elif facts.is_from_mlpstorage:
        yield "error", f"{message}. validate --hpc shows the verdict under the HPC exemption."
    else:
        yield (
            "error",
            f"{message}. Where a scheduler makes this unavoidable, repeat the run with --hpc.",
        )


def _long_gap(facts: Facts, message: str, ending: str) -> Complaints:
    if facts.gap_excuse:
        yield "warning", f"{message}. {facts.gap_excuse}."
    else:
        yield from _relaxed_by_hpc(facts, message, ending)


def _reads(facts: Facts, cache: str) -> list[Result]:
    return [r for r in facts.results if facts.read and r.read.cache == cache]


def _duration(launch: LaunchSummary) -> float:
    start, end = launch.start_time, launch.end_time
    return (end - start).total_seconds() if start and end else 0


@check
def damaged_record(facts: Facts) -> Complaints:
    for problem in facts.damaged:
        yield "error", problem + facts.advice("Restore it from a copy, or repeat the run.")


@check
def mixed_runs(facts: Facts) -> Complaints:
    for problem in facts.foreign:
        yield "error", problem + facts.advice("Move that launch's folder out, and collect again.")


@check
def wrong_bytes(facts: Facts) -> Complaints:
    if facts.wrong_bytes:
        yield (
            "error",
            f"what was read differs from what was written: {text.some(facts.wrong_bytes)}.",
        )


@check
def unreadable_checkpoint(facts: Facts) -> Complaints:
    if facts.unreadable:
        yield (
            "error",
            f"a committed checkpoint could not be read back: {text.some(facts.unreadable)}. Only "
            "a good read of that same checkpoint clears this; otherwise start a new run.",
        )


@check
def failed_phase(facts: Facts) -> Complaints:
    """A launch that failed is an error until its phase has been repeated."""
    write, read = facts.standings or (None, None)
    for index, launch in enumerate(facts.launches):
        if launch.status not in ("failed", "stopped"):
            continue
        standing = write if launch.writes else read
        if standing:
            mended = not standing.failed
        else:
            later = facts.launches[index + 1 :]
            mended = (facts.write if launch.writes else facts.read) in later or facts.read in later
        how = launch.status
        if standing and standing.progress is Progress.CANCELLED and str(standing.log) == launch.log:
            how = "was cancelled"
        what = f"{launch.name} {how}: {(launch.error or 'no cause').rstrip('.')}."
        yield ("warning" if mended else "error"), f"{what} Log: {launch.log}"
    for standing in facts.standings or ():
        if standing.failed and not standing.has_started:
            job = f"{standing.phase} job {standing.job_id}"
            yield "error", f"{job}: {standing.progress}, {standing.detail}."
        if standing.failed:
            break  # A read that follows a failed write has nothing to add.


@check
def missing_phase(facts: Facts) -> Complaints:
    standings = facts.standings or ()
    live = [standing for standing in standings if standing.live]
    if standings:
        has_failed = any(standing.failed for standing in standings)
    else:
        has_failed = bool(facts.launches) and facts.launches[-1].status != "ok"
    if has_failed:
        return  # failed_phase says why.
    if live:
        states = " and ".join(map(_describe_live, live))
        yield "error", f"{states}. Collect again when the jobs have ended."
    elif not facts.write:
        advice = facts.advice("Run the write job, and then the read job.")
        yield "error", f"there is no complete write.{advice}"
    elif not facts.read:
        advice = facts.advice("Run the read job.")
        yield "error", f"no complete read follows {facts.write.name}.{advice}"


def _describe_live(standing: Standing) -> str:
    state = "still running" if standing.progress is Progress.RUNNING else standing.progress
    detail = f" ({standing.detail})" if standing.detail else ""
    return f"the {standing.phase} job is {state}{detail}"


@check
def phase_overlap(facts: Facts) -> Complaints:
    for before, after in pairwise(launch for launch in facts.launches if launch.io_start_time):
        if before.io_end_time and after.io_start_time and after.io_start_time < before.io_end_time:
            early = (before.io_end_time - after.io_start_time).total_seconds()
            yield (
                "error",
                f"{after.name} began its I/O {early:.1f} s before {before.name} ended its own. "
                "Either they ran at the same time, or the nodes' clocks disagree.",
            )
            return
    if (gap := facts.gap_seconds) is not None and gap < -MAX_GAP:
        advice = facts.advice("Submit it with afterok.")
        yield "error", f"the read began {-gap:.1f} s before the write ended.{advice}"


@check
def clock_skew(facts: Facts) -> Complaints:
    if (gap := facts.gap_seconds) is not None and -MAX_GAP <= gap < 0:
        yield (
            "warning",
            f"the read is stamped {-gap:.1f} s before the write's end, so the nodes' clocks "
            "probably disagree. Rates do not depend on them.",
        )


@check
def total_duration(facts: Facts) -> Complaints:
    for launch in {launch.name: launch for launch in (facts.write, facts.read) if launch}.values():
        if _duration(launch) <= 0:
            advice = facts.advice("Repeat that phase.")
            yield "error", f"{launch.name} has no usable start and end time.{advice}"


check(cold_read)


@check
def cache_flush_validation(facts: Facts) -> Complaints:
    if (gap := facts.gap_seconds) is not None and gap > MAX_GAP:
        worst = next(r for cache in ("warm", "unproven", "cold") for r in _reads(facts, cache)).read
        yield from _long_gap(
            facts,
            f"the read began {round(gap, 6)} s after the write, past MLPerf's 30-second limit",
            f"; the read was {worst.cache}: {worst.evidence}.",
        )


@check
def checkpoint_invocation_structure(facts: Facts) -> Complaints:
    launches = [launch for launch in facts.launches if launch.name not in facts.no_invocations]
    shape = [(bool(launch.writes), bool(launch.reads)) for launch in launches]
    allowed = ([(True, True)], [(True, False)], [(True, False), (False, True)])
    if shape and shape not in allowed:  # A write with no read is missing_phase's to report.
        seen = text.some([f"{launch.writes}/{launch.reads}" for launch in launches], 6)
        yield from _relaxed_by_hpc(
            facts,
            f"MLPerf allows 1 or 2 invocations, the write before the read, and this run has "
            f"{len(shape)} (writes/reads: {seen})",
            ".",
        )


@check
def checkpoint_timestamp_gap(facts: Facts) -> Complaints:
    if facts.write and facts.read and (gap := facts.gap_seconds) is not None:
        longer = max(_duration(facts.write), _duration(facts.read))
        if gap > MAX_GAP and gap >= longer:
            yield from _long_gap(
                facts,
                f"the {gap:.1f} s between the phases is no shorter than the longer phase "
                f"({longer:.1f} s), against MLPerf's rule 2.1.24",
                ".",
            )


@check
def hpc_assumed(facts: Facts) -> Complaints:
    if facts.assume_hpc and not facts.hpc:
        strict = replace(facts, assume_hpc=False)
        relaxed = cache_flush_validation, checkpoint_invocation_structure, checkpoint_timestamp_gap
        if any(severity == "error" for rule in relaxed for severity, _ in rule(strict)):
            yield (
                "warning",
                "the HPC exemption is assumed, not stamped: the run did not claim it, and it is "
                "not in MLPerf's rules. Without it the run is invalid.",
            )


@check
def checkpoint_data_size_ratio(facts: Facts) -> Complaints:
    if facts.write and facts.write.nodes and (unproven := _reads(facts, "unproven")):
        per_node = unproven[0].bytes_per_checkpoint / facts.write.nodes
        if per_node < MEMORY_MULTIPLE * facts.node_memory_bytes:
            yield (
                "warning",
                f"a node's {text.size(per_node)} of a checkpoint is under {MEMORY_MULTIPLE} times "
                f"its {text.size(facts.node_memory_bytes)} of memory, so a cache could hold it.",
            )


@check
def fsync(facts: Facts) -> Complaints:
    if facts.write and not facts.fsync:
        advice = facts.advice("Repeat them with fsync.")
        yield "error", f"the writes were not fsynced, so they timed a cache.{advice}"


@check
def separate_filesystems(facts: Facts) -> Complaints:
    if facts.entry.division and facts.same_filesystem:
        yield "warning", "results and checkpoints share a file system; MLPerf wants them apart."


@check
def node_count(facts: Facts) -> Complaints:
    for launch, (_, planned) in zip((facts.write, facts.read), facts.entry.jobs, strict=False):
        if launch and launch.nodes != planned:
            yield (
                "warning",
                f"{launch.name} ran on {text.count(launch.nodes, 'node')}, not the {planned} "
                "planned. Check the launcher's host list.",
            )


@check
def below_target(facts: Facts) -> Complaints:
    for phase, least in facts.least_bytes_per_second.items():
        rates = {result.name: getattr(result, phase).gib_per_s for result in facts.results}
        below = [
            f"{name} at {text.figure(rate)} GiB/s"
            for name, rate in rates.items()
            if rate and rate * text.GIB < least
        ]
        if below:
            target = f"{text.figure(least / text.GIB)} GiB/s"
            yield "error", f"the {phase} must reach {target} (--min-{phase}): {text.some(below)}."


@check
def unproven_target(facts: Facts) -> Complaints:
    """A cache may have served an unproven read. So it can miss a target, and never meets one."""
    least = facts.least_bytes_per_second.get("read")
    unproven = _reads(facts, "unproven")
    names = [r.name for r in unproven if least and (r.read.gib_per_s or 0) * text.GIB >= least]
    if least and names:
        yield (
            "error",
            f"the read of {text.some(names)} is unproven, so it cannot show that the storage "
            f"reaches {text.figure(least / text.GIB)} GiB/s (--min-read). A cold read would.",
        )


@check
def slow_node(facts: Facts) -> Complaints:
    """Once for each phase, of the variant that it cost the most."""
    for phase, noun in (("write", "save"), ("read", "restore")):
        found: list[tuple[Slowness, Rates, str]] = [
            (rates.slowness, rates, result.name)
            for result in facts.results
            if (rates := getattr(result, phase)).slow_nodes
        ]
        if not found:
            continue
        slowness, rates, name = max(found, key=lambda each: each[0].cost_seconds)
        share = slowness.cost_seconds / statistics.fmean(rates.seconds)
        up_to = "up to " if len(rates.slow_nodes) > 1 else ""
        yield (
            "warning",
            f"{text.some(rates.slow_nodes)} took {up_to}{slowness.ratio:.1f} times as long to "
            f"{phase} as the other nodes. That cost each {noun} of {name} "
            f"{text.duration(slowness.cost_seconds)}, {share:.0%} of its time. Check "
            "its link and its load, or keep the run off it with --exclude or --nodelist.",
        )


@check
def eviction_fallback(facts: Facts) -> Complaints:
    if facts.drop_caches_refused:
        yield (
            "warning",
            "dropping the page cache needs root or sudo -n, so fadvise was used instead.",
        )


@check
def padding(facts: Facts) -> Complaints:
    for result in facts.results[:1]:
        if result.padding_bytes > MOST_PADDING * result.bytes_per_checkpoint:
            yield (
                "warning",
                f"even shards took {text.size(result.padding_bytes)} of padding, which the rates "
                "leave out. Use a larger --size, or a rank count with small factors.",
            )


@check
def restore_in_loop_cache(facts: Facts) -> Complaints:
    loops = [result.restore_in_loop for result in facts.results if result.restore_in_loop]
    for loop in [loop for loop in loops if loop.seconds and loop.cache != "cold"][:1]:
        yield "warning", f"the restores inside the write job were {loop.cache}: {loop.evidence}."
