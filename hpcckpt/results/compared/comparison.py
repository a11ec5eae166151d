"""What `compare` finds: each run's rates against those of its baseline."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from hpcckpt import text
from hpcckpt.plan.plan import PHASES
from hpcckpt.plan.study import describe
from hpcckpt.results.compared.differences import (
    curve_groups,
    differing_settings,
    folder_names,
    names_of,
    storage_change,
)
from hpcckpt.results.compared.scaling import Curve, curves
from hpcckpt.results.judged import significance
from hpcckpt.results.judged.findings import Finding
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.judged.verdict import Answer

_ABOUT_MLPERF = (
    "MLPerf's results are given as bytes over time too, not as its published mean of rates. "
    "Their reads are neither verified nor proven cold."
)


class Row(msgspec.Struct, frozen=True):
    """One variant's write or read. Runs are numbered from 1."""

    run: int
    baseline: int | None
    name: str
    phase: str
    gib_per_s: float | None
    is_upper_bound: bool  # It is a read that is not proven cold.
    ratio: float | None = None  # Its rate over the baseline's.
    # The test leaves out stalled checkpoints. This is the ratio that it sees, and its range.
    typical_ratio: float | None = None
    low: float | None = None
    high: float | None = None
    uncertainty: float | None = None  # Half of that range.
    regression: bool = False
    is_in_doubt: bool = False  # The gate can neither pass nor fail it.
    remark: str = ""
    stalls: str = ""  # Those that make it a regression.


class GivenRun(NamedTuple):
    """A run from the command line."""

    run: JudgedRun
    study: int | None = None  # Which of the arguments it came from, if that is a study.
    varied: Mapping[str, object] = {}


class Comparison(NamedTuple):
    runs: Sequence[JudgedRun]
    names: list[str]
    is_paired: bool  # The runs are of several studies, and each has its own baseline in the first.
    rows: list[Row]
    differences: dict[str, list[object]]
    scaling: list[Curve]
    problems: list[str]  # Why it fails.
    doubts: list[str]  # Why it cannot tell, and what would settle that.

    @property
    def exit_code(self) -> Answer:
        return Answer.FAIL if self.problems else Answer.CANNOT_TELL if self.doubts else Answer.PASS

    @property
    def findings(self) -> list[Finding]:
        numbered = enumerate(self.runs, 1)
        return [f.of_run(f"run {n}") for n, run in numbered for f in run.verdict.affecting_rates]

    @property
    def notes(self) -> list[str]:
        return [_ABOUT_MLPERF] if any(run.measured.mlperf for run in self.runs) else []


def compare(
    given: Sequence[GivenRun], threshold: float | None = None, missing: Sequence[str] = ()
) -> Comparison:
    """`threshold` is the share by which a rate may fall. `missing` says which runs are lost."""
    runs, sources = [each.run for each in given], {each.study for each in given}
    differences, problems = differing_settings(runs), list(missing)
    names, groups = names_of(runs, differences), curve_groups(runs, differences)
    baselines: list[int | None] = [None, *[1] * len(runs[1:])]
    if is_paired := None not in sources and len(sources) > 1:
        given = _with_all_that_was_varied(given)
        baselines = _partners(given)
        problems += _unpaired(given) if threshold is not None else []
        studies = folder_names([run.measured.study_dir for run in runs])
        names = [f"{study} {describe(e.varied)}" for study, e in zip(studies, given, strict=True)]
        groups = [f"{study} {group}".strip() for study, group in zip(studies, groups, strict=True)]

    tested = [run for run, baseline in zip(runs, baselines, strict=True) if baseline]
    comparisons = len(PHASES) * sum(len(run.variants) for run in tested)
    rows: list[Row] = []
    doubts: list[str] = []
    for number, (run, against) in enumerate(zip(runs, baselines, strict=True), 1):
        rows += (own := list(_rows(runs, number, against, threshold, comparisons)))
        problems += _problems(number, run, own)
        if against and threshold is not None:
            problems += _mismatches(number, run, runs[against - 1])
        doubts += _doubts(number, run, own)
    scaling = curves(list(zip(groups, runs, strict=True)))
    return Comparison(runs, names, is_paired, rows, differences, scaling, problems, doubts)


def _with_all_that_was_varied(given: Sequence[GivenRun]) -> list[GivenRun]:
    """A setting that only one study has varied must be the same in a pair too."""
    keys = dict.fromkeys(key for each in given for key in each.varied)
    return [e._replace(varied={k: e.run.asked.shared_settings[k] for k in keys}) for e in given]


def _partners(given: Sequence[GivenRun]) -> list[int | None]:
    """For each run of a later study, the number of the first study's run with the same values."""
    first = [each.varied for each in given if each.study == given[0].study]
    later = [each.varied for each in given[len(first) :]]
    return [*[None] * len(first), *(first.index(v) + 1 if v in first else None for v in later)]


def _unpaired(given: Sequence[GivenRun]) -> Iterator[str]:
    """A gate fails if a run has no baseline, or if a later study lacks one of the first's runs."""
    by_study: dict[int | None, list[Mapping[str, object]]] = {}
    for each in given:
        by_study.setdefault(each.study, []).append(each.varied)
    for number, each in enumerate(given, 1):
        others = by_study.values() if each.study == given[0].study else [by_study[given[0].study]]
        if any(each.varied not in other for other in others):
            yield f"run {number} has {describe(each.varied)}, and the other study has no such run"


def _problems(number: int, run: JudgedRun, rows: list[Row]) -> Iterator[str]:
    if not run.verdict.is_sound or run.verdict.exit_code is Answer.FAIL:
        yield f"run {number} is {run.verdict.outcome.phrase}"
    for row in rows:
        if row.regression:
            stalls = row.stalls and f", to under half of the baseline's rate, with {row.stalls}"
            yield f"run {number} regressed: {row.name}, {row.phase}{stalls}"


def _mismatches(number: int, run: JudgedRun, baseline: JudgedRun) -> Iterator[str]:
    matched = {base.name for v in run.variants if (base := _counterpart(baseline, run, v))}
    if lacking := [base.name for base in baseline.variants if base.name not in matched]:
        yield f"run {number} lacks the baseline's {text.some(lacking)}"
    if moved := storage_change(baseline, run):
        yield f"run {number}: {moved}"


def _doubts(number: int, run: JudgedRun, rows: list[Row]) -> Iterator[str]:
    if run.verdict.is_sound and run.verdict.exit_code is Answer.CANNOT_TELL:
        yield f"run {number}: {run.verdict.errors[0].message}"
    yield from (f"run {number}, {r.name}, {r.phase}: {r.remark}" for r in rows if r.is_in_doubt)


def _counterpart(baseline: JudgedRun, run: JudgedRun, own: JudgedVariant) -> JudgedVariant | None:
    """The baseline's variant of the same name. Two lone ones match anyway, and so does MLPerf's."""
    is_from_mlperf = baseline.measured.mlperf or run.measured.mlperf
    if is_from_mlperf or len(baseline.variants) == len(run.variants) == 1:
        return baseline.featured
    return next((other for other in baseline.variants if other.name == own.name), None)


def _rows(
    runs: Sequence[JudgedRun],
    number: int,
    against: int | None,
    threshold: float | None,
    comparisons: int,
) -> Iterator[Row]:
    """A run that is not sound gets no rate, and so no ratio."""
    run, baseline = runs[number - 1], runs[against - 1] if against else None
    for variant in run.variants:
        other = baseline and baseline.verdict.is_sound and _counterpart(baseline, run, variant)
        for phase in run.measured.phases:
            own = variant.phase(phase)
            rate = own.timings.bytes_over_time if run.verdict.is_sound else None
            row = Row(number, against, variant.name, phase, rate, own.is_upper_bound)
            if baseline and other and rate and (base := other.phase(phase)).timings.bytes_over_time:
                ratio = rate / base.timings.bytes_over_time
                row = _tested(replace(row, ratio=ratio), own, base, threshold, comparisons)
                if threshold is not None:
                    gains = run.gain_if_alone(own), baseline.gain_if_alone(base)
                    row = _unless_shared(row, ratio, *gains, least=1 - threshold)
                    if not base.is_upper_bound and (stalls := own.waits.failing_a_gate(ratio)):
                        row = replace(_as_regression(row), stalls=stalls)
            elif baseline and baseline.verdict.is_sound and rate:
                row = replace(row, remark="not compared: the baseline has no such rate")
            yield row


def _as_regression(row: Row) -> Row:
    return replace(row, regression=True, is_in_doubt=False, remark="REGRESSION")


def _tested(
    row: Row, own: JudgedPhase, base: JudgedPhase, threshold: float | None, comparisons: int
) -> Row:
    row = replace(row, remark="one checkpoint cannot tell; needs about 10")
    times, base_times = own.timings.seconds_per_gib, base.timings.seconds_per_gib
    if min(len(times), len(base_times)) >= 2:
        time = significance.difference(times, base_times, comparisons)
        low, high = 1 / time.high, 1 / time.low
        row = replace(row, typical_ratio=1 / time.ratio, low=low, high=high)
        row = replace(row, uncertainty=(high - low) / 2, remark=_remark(time, threshold))
        # A read that falls even with a cache's help has fallen. A fall from such a read may not be.
        if threshold is not None and time.is_a_fall_by(threshold) and not base.is_upper_bound:
            return _as_regression(row)
    if own.is_upper_bound or base.is_upper_bound:
        whose = "its read" if own.is_upper_bound else "the baseline's read"
        remark = f"{whose} is unproven; needs a cold read"
        return replace(row, remark=remark, is_in_doubt=threshold is not None)
    if threshold is None:
        return row
    if min(row.ratio or 1, row.typical_ratio or 1) < 1 - threshold:
        return replace(row, is_in_doubt=True)
    is_certain = row.low is not None and row.low >= 1 - threshold
    return row if is_certain else replace(row, remark="no fall over the threshold")


def _unless_shared(row: Row, ratio: float, gain: float, baselines_gain: float, least: float) -> Row:
    """Another run's I/O may have caused a fall, or, in the baseline, may hide one."""
    if (row.regression or row.is_in_doubt) and gain > 1 and ratio * gain >= least:
        remark = "slower, but it shared the file system; repeat it alone"
    elif ratio / baselines_gain < least <= ratio and not row.regression:
        remark = "the baseline shared the file system; repeat that alone"
    else:
        return row
    return replace(row, regression=False, is_in_doubt=True, remark=remark)


def _remark(time: significance.Difference, threshold: float | None) -> str:
    """The remark on a rate that is no regression."""
    if threshold is not None:
        allowed = 1 / (1 - threshold)
        if time.high > allowed:
            return time.remark(allowed)
        if time.mean_ratio > allowed:
            return "stalled checkpoints lower it; a second run would tell if they recur"
        if not (time.is_real or time.is_same):
            return "no regression"
    if time.is_shorter:
        return "faster" + (", except for stalled checkpoints" if time.mean_ratio > 1 else "")
    return "slower" if time.is_longer else time.remark()
