"""The sentences of a run's report, each with a label."""

import statistics
from collections.abc import Sequence

from hpcckpt import text
from hpcckpt.results.document.blocks import Labelled
from hpcckpt.results.judged.interval import Interval
from hpcckpt.results.worded.schema import Report, Result

_MOST_HOSTS_NAMED = 8


def when(report: Report) -> str:
    """The date and the label."""
    date = text.date(report.start_time) if report.start_time else ""
    again = f"read again {text.date(report.reread_time)}" if report.reread_time else ""
    return ", ".join(filter(None, (date, again, report.label)))


def of_machine(report: Report) -> Labelled:
    machine = report.machine
    if machine is None:
        return []
    found = [("hosts", text.some(sorted(machine.write_hosts), _MOST_HOSTS_NAMED))]
    if set(machine.read_hosts) != set(machine.write_hosts):
        found.append(("readers", text.some(sorted(machine.read_hosts), _MOST_HOSTS_NAMED)))
    mount = f"{machine.mount_source} on {machine.mount_point}" if machine.mount_point else ""
    found += [
        ("CPU", machine.cpu),
        ("memory", f"{text.size(machine.memory_bytes)} a node" if machine.memory_bytes else ""),
        ("device", report.versions.get("device", "").removeprefix("cpu")),
        ("mount", mount),
        ("options", machine.mount_options),
        ("striping", machine.striping),
    ]
    return [(label, fact) for label, fact in found if fact]


def limits(results: Sequence[Result], named: bool, only_known: bool) -> Labelled:
    found = []
    for result in results:
        for phase, rates in (("write", result.write), ("read", result.read)):
            is_known = rates.limited_by != "unclear"
            cause = f"limited by {rates.limited_by}" if is_known else "unclear"
            whose = f"{result.name}, " if named else ""
            found += (
                [(phase, f"{whose}{cause}: {rates.why}")]
                if rates.why and (is_known or not only_known)
                else []
            )
    return found


def cache_evidence(results: Sequence[Result]) -> Labelled:
    """Results that were judged for the same reasons share a sentence."""
    alike: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        alike.setdefault((result.read.cache, *result.read.cache_reasons), []).append(result)
    found = []
    for (cache, *_), group in alike.items():
        names = text.some([result.name for result in group], 6)
        evidence = group[0].read.evidence
        evidence += f". The figures are {group[0].name}'s." if len(group) > 1 else ""
        found.append((cache, f"{names}: {evidence}" if len(results) > 1 else evidence))
    return found


def metadata_cache(results: Sequence[Result]) -> Labelled:
    """Whether the restores paid for their lookups."""
    alike: dict[str, list[str]] = {}
    for result in filter(lambda each: each.read.gib_per_s, results):
        verdict = f"{result.read.metadata_cache}: {result.read.metadata_evidence}."
        alike.setdefault(verdict, []).append(result.name)
    return [
        ("metadata", f"{text.some(names)}, {verdict}" if len(alike) > 1 else verdict)
        for verdict, names in alike.items()
    ]


def of_a_restart(report: Report) -> Labelled:
    """For a run that restores what is there: how long that took, and what was checked."""
    timed = [result for result in report.results if result.read.gib_per_s]
    if not (timed and report.settings.get("restore_from")):
        return []
    times = [
        f"{_whose(each, report)}{text.duration(statistics.median(each.read.seconds))}"
        for each in timed
    ]
    return [("restore", "; ".join(times)), ("checked", timed[0].read.checked)]


def layouts(results: Sequence[Result]) -> Labelled:
    """What the files really got."""
    alike: dict[str, list[str]] = {}
    for result in filter(lambda each: each.write.layout, results):
        used = text.count(result.write.targets or 0, "OST")
        whose = f" for {result.name}" * (len(results) > 1)
        alike.setdefault(result.write.layout, []).append(used + whose)
    return [("files", f"{layout}; on {text.some(used)}") for layout, used in alike.items()]


def cold_evidence_in_brief(results: Sequence[Result]) -> Labelled:
    """Where a read was not cold, a finding gives the evidence."""
    reads = [
        result.read for result in results if result.read.gib_per_s and result.read.cache == "cold"
    ]
    reasons = dict.fromkeys(reason for read in reads for reason in read.cache_reasons)
    return [("cold", f"on every node, {' or '.join(reasons)}.")] if reads else []


def below_the_table(report: Report) -> Labelled:
    return [
        ("storage", report.filesystem),
        *of_a_restart(report),
        *layouts(report.results),
        *for_mlperf(report),
        *_rereads(report),
        *intervals(report),
    ]


def for_mlperf(report: Report) -> Labelled:
    found, result = [], report.featured
    if report.gap_seconds is not None:
        gap = text.duration(report.gap_seconds)
        found.append(("gap", f"{gap} from the write's end to the read's start"))
    if result and result.write.gib_per_s and result.read.gib_per_s:
        phases = (result.write, result.read)
        label, basis = "MLPerf", "mean of rates"
        write, read = (each.in_words(each.mean_of_rates_gib_per_s) for each in phases)
        if not report.settings:  # MLPerf's own result, whose headline is that already.
            label, basis = "overall", "bytes over time"
            write, read = (each.in_words(each.bytes_over_time_gib_per_s) for each in phases)
        found.append((label, f"{_whose(result, report)}{basis}: write {write}, read {read} GiB/s"))
    return found


def intervals(report: Report) -> Labelled:
    return [("interval", _whose(r, report) + _interval(r.intervals)) for r in _advised(report)]


def _whose(result: Result, report: Report) -> str:
    return f"{result.name}: " if len(report.results) > 1 else ""


def _advised(report: Report) -> list[Result]:
    """For each engine, the result whose interval is given."""
    featured = report.featured
    by_engine = {r.engine: r for r in reversed(report.results) if r.is_for_training}
    by_engine |= {featured.engine: featured} if featured else {}
    return [r for r in report.results if by_engine.get(r.engine) is r and r.intervals]


def _rereads(report: Report) -> Labelled:
    result = report.featured
    if not (result and (read := result.read).amplification):
        return []
    words = f"{_whose(result, report)}{read.amplification:.2f} times the stored bytes"
    if read.reread_bytes:
        words += f", {text.size(read.reread_bytes)} of it twice by one node"
    return [("reads", words)] if read.amplification > 1.05 or read.reread_bytes else []


def _interval(intervals: Sequence[Interval]) -> str:
    """Of one interval, or of the two ends of a range."""

    def span(words: list[str]) -> str:
        return " to ".join(dict.fromkeys(words))

    every = span([text.duration(each.seconds) for each in intervals])
    if steps := [f"{int(float(f'{each.steps:.2g}')):,}" for each in intervals if each.steps]:
        every += f" ({span(steps)} steps)"
    lost = span([text.percent(each.lost_share) for each in intervals])
    return f"save every {every}. Saves and failures then take {lost} of the training time."
