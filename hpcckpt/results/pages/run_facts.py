"""The sentences of a run's report, each with a label."""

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


def limits(results: Sequence[Result], named: bool = True) -> Labelled:
    found = []
    for result in results:
        for phase, rates in (("write", result.write), ("read", result.read)):
            cause = "unclear" if rates.limited_by == "unclear" else f"limited by {rates.limited_by}"
            whose = f"{result.name}, " if named else ""
            found += [(phase, f"{whose}{cause}: {rates.why}")] if rates.why else []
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


def of_results(report: Report) -> Labelled:
    """What every form says below its table."""
    found = [("storage", report.filesystem)]
    if report.gap_seconds is not None:
        found.append(
            ("gap", f"{text.duration(report.gap_seconds)} from the write's end to the read's start")
        )
    if result := report.featured:
        whose = f"{result.name}: " if len(report.results) > 1 else ""
        found += [(name, whose + fact) for name, fact in _result_facts(result)]
    for result in _advised(report):
        whose = f"{result.name}: " if len(report.results) > 1 else ""
        found.append(("interval", whose + _interval(result.intervals)))
    return [(name, fact) for name, fact in found if fact]


def _advised(report: Report) -> list[Result]:
    """For each engine, the result whose interval is given. Nobody trains with the ceiling."""
    featured = report.featured
    by_engine = {r.engine: r for r in reversed(report.results) if not r.is_ceiling}
    by_engine |= {featured.engine: featured} if featured else {}
    return [r for r in report.results if by_engine.get(r.engine) is r and r.intervals]


def _result_facts(result: Result) -> Labelled:
    found = []
    write, read = result.write, result.read
    if write.gib_per_s and read.gib_per_s:
        label, basis, field = "MLPerf", "mean of rates", "mean_of_rates_gib_per_s"
        if write.gib_per_s != write.bytes_over_time_gib_per_s:  # MLPerf's own headline.
            label, basis, field = "overall", "bytes over time", "bytes_over_time_gib_per_s"
        other = [rates.in_words(getattr(rates, field)) for rates in (write, read)]
        found.append((label, f"{basis}: write {other[0]}, read {other[1]} GiB/s"))
    if read.amplification and (read.amplification > 1.05 or read.reread_bytes):
        twice = f", {text.size(read.reread_bytes)} of it twice by one node"
        amplified = f"{read.amplification:.2f} times the stored bytes"
        found.append(("reads", amplified + (twice if read.reread_bytes else "")))
    return found


def _interval(intervals: Sequence[Interval]) -> str:
    """Of one interval, or of the two ends of a range."""

    def span(words: list[str]) -> str:
        return " to ".join(dict.fromkeys(words))

    every = span([text.duration(each.seconds) for each in intervals])
    if steps := [f"{int(float(f'{each.steps:.2g}')):,}" for each in intervals if each.steps]:
        every += f" ({span(steps)} steps)"
    lost = span([text.percent(each.lost_share) for each in intervals])
    return f"save every {every}. Saves and failures then take {lost} of the training time."
