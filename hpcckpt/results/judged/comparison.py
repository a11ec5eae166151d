"""Runs side by side, each held against its baseline."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from hpcckpt.config.settings import KEYS
from hpcckpt.plan.plan import PHASES
from hpcckpt.plan.study import describe
from hpcckpt.results.judged import significance
from hpcckpt.results.judged.differences import (
    differing_settings,
    folder_names,
    names_of,
    shown,
    storage_change,
)
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.judged.scaling import Curve, curves
from hpcckpt.results.judged.stall_gate import halving_stalls
from hpcckpt.results.judged.statements import Statement
from hpcckpt.results.judged.verdict import Answer, Finding

# Runs of different node counts may differ in these too, and still lie on one curve.
_WITH_THE_NODES = {"nodes", "read_nodes", "size", "size_per_node", "replicas", "checkpoints"}
_WITH_THE_NODES |= {"queue", "account", "nodelist", "exclude", "reservation", "label", "engine"}
_WITH_THE_NODES |= {"keep", "keep_last", "min_write", "min_read", "mtbf", "checkpoint_folder"}
_WITH_THE_NODES |= {"time_budget", "max_stall"}
_WITH_THE_NODES |= {"server_cache"}
_NO_REMARK = Statement("")


class Row(msgspec.Struct, frozen=True):
    run: int
    name: str
    phase: str
    gib_per_s: float | None
    ratio: float | None = None  # Of that rate to the baseline's.
    # The test leaves out stalled checkpoints. This is the ratio that it sees, and its range.
    typical_ratio: float | None = None
    low: float | None = None
    high: float | None = None
    uncertainty: float | None = None  # Half of that range.
    regression: bool = False
    remark: Statement = _NO_REMARK
    is_upper_bound: bool = False  # Of a read that is not proven cold.
    is_in_doubt: bool = False  # The gate can neither pass nor fail it.
    baseline: int | None = None  # The number of the run that it is held against.


class Entrant(NamedTuple):
    run: JudgedRun
    study: int | None = None  # Which of the command's arguments it came from, if that is a study.
    varied: Mapping[str, object] = {}


class Comparison(NamedTuple):
    runs: Sequence[JudgedRun]
    names: list[str]
    is_paired: bool
    rows: list[Row]
    differences: dict[str, list[object]]
    scaling: list[Curve]
    findings: list[Finding]  # Those of the runs that bear on their rates.
    problems: list[Statement]  # Why it fails.
    doubts: list[Statement]  # Why it cannot pass either, and what would settle that.

    @property
    def exit_code(self) -> Answer:
        return Answer.FAIL if self.problems else Answer.CANNOT_TELL if self.doubts else Answer.PASS


def compare(
    entrants: Sequence[Entrant], threshold: float | None = None, missing: Sequence[str] = ()
) -> Comparison:
    """`threshold` is the share by which a rate may fall.

    `missing` tells of the runs that should be among them, and cannot be opened.
    """
    runs, sources = [each.run for each in entrants], {each.study for each in entrants}
    if is_paired := None not in sources and len(sources) > 1:
        entrants = _on_all_that_was_varied(entrants)
    baselines = _partners(entrants) if is_paired else [None, *[1] * len(runs[1:])]
    held = [run for run, baseline in zip(runs, baselines, strict=True) if baseline]
    comparisons = len(PHASES) * sum(len(run.variants) for run in held)
    rows: list[Row] = []
    doubts: list[Statement] = []
    problems = [Statement("{problem}", problem=problem) for problem in missing]
    if is_paired and threshold is not None:
        problems += _unpaired(entrants)
    for number, (run, against) in enumerate(zip(runs, baselines, strict=True), 1):
        baseline = runs[against - 1] if against else None
        own = [
            replace(r, baseline=against)
            for r in _rows(number, run, baseline, threshold, comparisons)
        ]
        rows += own
        problems += _problems(number, run, own, baseline if threshold is not None else None)
        doubts += _doubts(number, run, own)
    findings = [
        finding._replace(whose=f"run {number}")
        for number, run in enumerate(runs, 1)
        for finding in run.verdict.bearing_on_rates
    ]
    differences, studies = differing_settings(runs), [""] * len(runs)
    if is_paired:
        studies = folder_names([run.measured.study_dir for run in runs])
        names = [
            f"{study} {describe(e.varied)}" for study, e in zip(studies, entrants, strict=True)
        ]
    else:
        names = names_of(runs, differences)
    groups = [
        f"{study} {_all_but_nodes(differences, n)}".strip() for n, study in enumerate(studies)
    ]
    scaling = curves(list(zip(groups, runs, strict=True)))
    return Comparison(
        runs, names, is_paired, rows, differences, scaling, findings, problems, doubts
    )


def _on_all_that_was_varied(entrants: Sequence[Entrant]) -> list[Entrant]:
    """A setting that only one study has varied must be the same in a pair too."""
    keys = dict.fromkeys(key for each in entrants for key in each.varied)
    return [e._replace(varied={k: e.run.asked.shared_settings[k] for k in keys}) for e in entrants]


def _partners(entrants: Sequence[Entrant]) -> list[int | None]:
    """For each run of a later study, the number of the first study's run with the same values."""
    first = [each.varied for each in entrants if each.study == entrants[0].study]
    later = [each.varied for each in entrants[len(first) :]]
    return [*[None] * len(first), *(first.index(v) + 1 if v in first else None for v in later)]


def _unpaired(entrants: Sequence[Entrant]) -> Iterator[Statement]:
    """A gate cannot pass a run that it has nothing to hold against, nor one that is not there."""
    by_study: dict[int | None, list[Mapping[str, object]]] = {}
    for each in entrants:
        by_study.setdefault(each.study, []).append(each.varied)
    for number, each in enumerate(entrants, 1):
        is_first = each.study == entrants[0].study
        others = by_study.values() if is_first else [by_study[entrants[0].study]]
        if any(each.varied not in other for other in others):
            words = "run {run} has {varied}, and the other study has no such run"
            yield Statement(words, run=number, varied=describe(each.varied))


def _all_but_nodes(differences: dict[str, list[object]], index: int) -> str:
    names = [n for n in differences if n in {*KEYS, "filesystem", "striping"} - _WITH_THE_NODES]
    return " ".join(f"{name}={shown(name, differences[name][index])}" for name in names)


def _rows(
    number: int,
    run: JudgedRun,
    baseline: JudgedRun | None,
    threshold: float | None,
    comparisons: int,
) -> Iterator[Row]:
    """A run whose figures do not hold gets no rate, and no ratio."""
    for variant in run.variants:
        has_base = baseline and baseline.verdict.is_sound
        base = _counterpart(baseline, run, variant) if baseline and has_base else None
        for phase in run.measured.phases:
            own = variant.phase(phase)
            rate = own.timings.bytes_over_time if run.verdict.is_sound else None
            row = Row(number, variant.name, phase, rate, is_upper_bound=own.is_upper_bound)
            if baseline and base:
                row = _judged(row, own, base.phase(phase), threshold, comparisons)
                gains = run.gain_if_alone(own), baseline.gain_if_alone(base.phase(phase))
                row = _unless_shared(row, *gains, threshold)
                if threshold is not None and not base.phase(phase).is_upper_bound:
                    row = _unless_stalled(row, own)
            yield row


def _unless_stalled(row: Row, own: JudgedPhase) -> Row:
    if row.ratio is None or not (stalls := halving_stalls(own, row.ratio)):
        return row
    remark = Statement("REGRESSION", stalls=stalls)
    return replace(row, regression=True, is_in_doubt=False, remark=remark)


def _unless_shared(row: Row, gain: float, baselines_gain: float, threshold: float | None) -> Row:
    """Another run's I/O may have caused a fall, or, in the baseline, may hide one."""
    if threshold is None or row.ratio is None:
        return row
    if (row.regression or row.is_in_doubt) and gain > 1 and row.ratio * gain >= 1 - threshold:
        remark = Statement("slower, but it shared the file system; repeat it alone")
    elif row.ratio / baselines_gain < 1 - threshold <= row.ratio and not row.regression:
        remark = Statement("the baseline shared the file system; repeat that alone")
    else:
        return row
    return replace(row, regression=False, is_in_doubt=True, remark=remark)


def _problems(
    number: int, run: JudgedRun, rows: list[Row], gated_by: JudgedRun | None
) -> Iterator[Statement]:
    verdict = run.verdict
    if not (verdict.valid or (verdict.is_sound and verdict.exit_code is Answer.CANNOT_TELL)):
        yield Statement("run {run} is {verdict:verdict}", run=number, verdict=verdict)
    for row in rows:
        if row.regression:
            words, stalls = "run {run} regressed: {name}, {phase}", row.remark.figures.get("stalls")
            words += ", to under half of the baseline's rate, with {stalls}" if stalls else ""
            yield Statement(words, run=number, name=row.name, phase=row.phase, stalls=stalls)
    if gated_by:
        matched = {base.name for v in run.variants if (base := _counterpart(gated_by, run, v))}
        if lacking := [base.name for base in gated_by.variants if base.name not in matched]:
            yield Statement(
                "run {run} lacks the baseline's {names:some}", run=number, names=lacking
            )
        if moved := storage_change(gated_by, run):
            yield Statement("run {run}: {moved}", run=number, moved=moved)


def _doubts(number: int, run: JudgedRun, rows: list[Row]) -> Iterator[Statement]:
    if run.verdict.is_sound and run.verdict.exit_code is Answer.CANNOT_TELL:
        yield Statement("run {run}: {why}", run=number, why=run.verdict.errors[0].statement)
    for row in rows:
        if row.is_in_doubt:
            words = "run {run}, {name}, {phase}: {why}"
            yield Statement(words, run=number, name=row.name, phase=row.phase, why=row.remark)


def _counterpart(baseline: JudgedRun, run: JudgedRun, own: JudgedVariant) -> JudgedVariant | None:
    """The variant of the same name. Two lone ones match anyway, and MLPerf's matches any."""
    is_from_mlperf = baseline.measured.mlperf or run.measured.mlperf
    if is_from_mlperf or len(baseline.variants) == len(run.variants) == 1:
        return baseline.featured
    return next((other for other in baseline.variants if other.name == own.name), None)


def _judged(
    row: Row, own: JudgedPhase, base: JudgedPhase, threshold: float | None, comparisons: int
) -> Row:
    if not (row.gib_per_s and base.timings.bytes_over_time):
        return row
    ratio = row.gib_per_s / base.timings.bytes_over_time
    row = replace(row, ratio=ratio, remark=Statement("one checkpoint cannot tell; needs about 10"))
    times, base_times = own.timings.seconds_per_gib, base.timings.seconds_per_gib
    if min(len(times), len(base_times)) >= 2:
        time = significance.difference(times, base_times, comparisons)
        low, high = 1 / time.high, 1 / time.low
        row = replace(row, typical_ratio=1 / time.ratio, low=low, high=high)
        row = replace(row, uncertainty=(high - low) / 2, remark=_remark(time, threshold))
        # A read that falls even with a cache's help has fallen. A fall from such a read may not be.
        if threshold is not None and time.is_a_fall_by(threshold) and not base.is_upper_bound:
            return replace(row, regression=True, remark=Statement("REGRESSION"))
    if own.is_upper_bound or base.is_upper_bound:
        whose = "its read" if own.is_upper_bound else "the baseline's read"
        remark = Statement(f"{whose} is unproven; needs a cold read")
        return replace(row, remark=remark, is_in_doubt=threshold is not None)
    if threshold is None:
        return row
    if min(ratio, row.typical_ratio or 1) < 1 - threshold:
        return replace(row, is_in_doubt=True)
    is_certain = row.low is not None and row.low >= 1 - threshold
    return row if is_certain else replace(row, remark=Statement("measured within the threshold"))


def _remark(time: significance.Difference, threshold: float | None) -> Statement:
    """Of a rate that is no regression."""
    if threshold is not None:
        allowed = 1 / (1 - threshold)
        if time.high > allowed:
            return time.doubt(allowed)
        if time.mean_ratio > allowed:
            return Statement("stalled checkpoints lower it; a second run would tell if they recur")
        if not (time.is_real or time.is_same):
            return Statement("no regression")
    if time.is_shorter:
        return Statement(
            "faster" + (", except for stalled checkpoints" if time.mean_ratio > 1 else "")
        )
    return Statement("slower") if time.is_longer else time.doubt()
