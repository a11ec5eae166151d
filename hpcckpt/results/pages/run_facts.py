"""The sentences of a run's report, each with a label."""

import statistics
from collections.abc import Sequence

from hpcckpt import text
from hpcckpt.results.document.blocks import Labelled
from hpcckpt.results.judged.interval import Interval
from hpcckpt.results.judged.run import JudgedRun, JudgedVariant
from hpcckpt.storage.filesystems.striping import describe

_MOST_HOSTS_NAMED = 8


def when(run: JudgedRun) -> str:
    """The date and the label."""
    start, reread = run.measured.start_time, run.measured.reread_time
    again = f"read again {text.date(reread)}" if reread else ""
    return ", ".join(
        filter(None, [text.date(start) if start else "", again, run.asked.settings.label])
    )


def machine(run: JudgedRun) -> Labelled:
    if (found := run.measured.machine) is None:
        return []
    writers, readers = sorted(found.write_hosts), sorted(found.read_hosts)
    return [
        ("hosts", text.some(writers, _MOST_HOSTS_NAMED)),
        ("readers", text.some(readers, _MOST_HOSTS_NAMED) if readers != writers else ""),
        ("CPU", found.cpu),
        ("memory", f"{text.size(found.memory_bytes)} a node" if found.memory_bytes else ""),
        ("device", run.measured.versions.get("device", "").removeprefix("cpu")),
        ("mount", f"{found.mount_source} on {found.mount_point}" if found.mount_point else ""),
        ("options", found.mount_options),
        ("striping", found.striping),
    ]


def versions(run: JudgedRun) -> Labelled:
    """A version that changed between launches is given for each launch."""
    found = []
    for name, newest in run.measured.versions.items():
        own = {e.name: e.versions[name] for e in run.measured.launches if name in e.versions}
        each_own = ", ".join(f"{version} in {launch}" for launch, version in own.items())
        found.append((name, each_own if len(set(own.values())) > 1 else newest))
    return found


def limits(run: JudgedRun) -> Labelled:
    """What limited each rate of every variant, or why that is unclear."""
    return [line for variant in run.variants for line in _limits(run, variant, with_unclear=True)]


def known_limits(run: JudgedRun) -> Labelled:
    return _limits(run, run.featured, with_unclear=False) if run.featured else []


def _limits(run: JudgedRun, variant: JudgedVariant, with_unclear: bool) -> Labelled:
    found, whose = [], f"{variant.name}, " if len(run.variants) > 1 else ""
    for phase, cause in (("write", variant.write.cause), ("read", variant.read.cause)):
        if cause and cause.limit != "unclear":
            found.append((phase, f"{whose}limited by {cause.limit}: {cause.why}"))
        elif cause and with_unclear:
            found.append((phase, f"{whose}unclear: {cause.why}"))
    return found


def cache_evidence(run: JudgedRun) -> Labelled:
    """Variants that were judged for the same reasons share a sentence."""
    alike: dict[tuple[str, ...], list[tuple[str, str]]] = {}
    for variant in run.variants:
        if cold := variant.read.cold:
            alike.setdefault((cold.cache, *cold.reasons), []).append((variant.name, cold.evidence))
    found = []
    for (cache, *_), group in alike.items():
        names, (first, evidence) = text.some([name for name, _ in group], 6), group[0]
        evidence += f". The figures are {first}'s." if len(group) > 1 else ""
        found.append((cache, f"{names}: {evidence}" if len(run.variants) > 1 else evidence))
    return found


def cold_evidence_in_brief(run: JudgedRun) -> Labelled:
    """Only for cold reads. For any other, a finding gives the evidence."""
    alike: dict[str, list[str]] = {}
    for variant in run.with_read("cold"):
        if (cold := variant.read.cold) and variant.read.timings.gib_per_s:
            alike.setdefault(f"on every node, {' or '.join(cold.reasons)}.", []).append(
                variant.name
            )
    return _labelled("cold", alike)


def metadata_cache(run: JudgedRun) -> Labelled:
    """Whether the restores paid for their lookups."""
    alike: dict[str, list[str]] = {}
    for variant in run.variants:
        if (cold := variant.read.cold) and variant.read.timings.gib_per_s:
            verdict = f"{cold.metadata.cache}: {cold.metadata.reason}."
            alike.setdefault(verdict, []).append(variant.name)
    return _labelled("metadata", alike)


def _labelled(label: str, variants_by_fact: dict[str, list[str]]) -> Labelled:
    """The variants are named only if their facts differ."""
    return [
        (label, f"{text.some(names)}: {fact}" if len(variants_by_fact) > 1 else fact)
        for fact, names in variants_by_fact.items()
    ]


def restart(run: JudgedRun) -> Labelled:
    """For --restore-from: how long the restore took, and what was checked."""
    timed = [variant for variant in run.variants if variant.read.timings.gib_per_s]
    if not (timed and run.measured.source):
        return []
    times = [
        _whose(v, run) + text.duration(statistics.median(v.read.timings.seconds)) for v in timed
    ]
    return [("restore", "; ".join(times)), ("checked", run.what_was_checked(timed[0].read))]


def layouts(run: JudgedRun) -> Labelled:
    """The striping that the files really got."""
    alike: dict[str, list[str]] = {}
    for variant in filter(lambda each: each.layout, run.measured.variants):
        used = text.count(variant.targets or 0, "OST")
        whose = f" for {variant.name}" if len(run.variants) > 1 else ""
        alike.setdefault(describe(variant.layout), []).append(used + whose)
    return [("files", f"{layout}; on {text.some(used)}") for layout, used in alike.items()]


def below_the_table(run: JudgedRun) -> Labelled:
    lines = [("storage", run.location), *restart(run), *layouts(run)]
    return lines + for_mlperf(run) + _rereads(run) + intervals(run)


def for_mlperf(run: JudgedRun) -> Labelled:
    """The gap, and the kind of mean that the table does not show."""
    found, variant = [], run.featured
    if (gap := run.measured.gap_seconds) is not None:
        found.append(("gap", f"{text.duration(gap)} from the write's end to the read's start"))
    if variant and variant.write.timings.gib_per_s and variant.read.timings.gib_per_s:
        phases, label, basis = (variant.write, variant.read), "MLPerf", "mean of rates"
        write, read = (each.shown(each.timings.mean_of_rates) for each in phases)
        if run.measured.mlperf:
            label, basis = "overall", "bytes over time"
            write, read = (each.shown(each.timings.bytes_over_time) for each in phases)
        found.append((label, f"{_whose(variant, run)}{basis}: write {write}, read {read} GiB/s"))
    return found


def intervals(run: JudgedRun) -> Labelled:
    """One for each engine that training could use: of the featured variant, or of its first."""
    chosen = {v.engine: v for v in reversed(run.variants) if not v.measured.is_ceiling}
    chosen |= {run.featured.engine: run.featured} if run.featured else {}
    shown = [v for v in run.variants if chosen.get(v.engine) is v and v.intervals]
    return [("interval", _whose(v, run) + _interval(v.intervals, run)) for v in shown]


def _whose(variant: JudgedVariant, run: JudgedRun) -> str:
    return f"{variant.name}: " if len(run.variants) > 1 else ""


def _rereads(run: JudgedRun) -> Labelled:
    variant = run.featured
    if not (variant and (ratio := variant.measured.amplification(variant.read.timings))):
        return []
    words = f"{_whose(variant, run)}{ratio:.2f} times the stored bytes"
    if twice := variant.read.cold and variant.read.cold.reread_bytes:
        words += f", {text.size(twice)} of it twice by one node"
    return [("reads", words)] if ratio > 1.05 or twice else []


def _interval(intervals: Sequence[Interval], run: JudgedRun) -> str:
    """Describes one interval, or the two ends of a range."""

    def span(words: list[str]) -> str:
        return " to ".join(dict.fromkeys(words))

    every = span([text.duration(each.seconds) for each in intervals])
    if steps := [f"{int(float(f'{each.steps:.2g}')):,}" for each in intervals if each.steps]:
        every += f" ({span(steps)} steps)"
    if run.tuning:  # Its ranking gives the training time lost.
        return f"save every {every}."
    lost = span([text.percent(each.lost_share) for each in intervals])
    return f"save every {every}. Saves and failures then take {lost} of the training time."
