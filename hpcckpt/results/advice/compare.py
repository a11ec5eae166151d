"""Runs side by side. The first is the baseline."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from hpcckpt import text
from hpcckpt.config.settings import KEYS, typed_form
from hpcckpt.plan.plan import FORMAT, PHASES
from hpcckpt.results import significance
from hpcckpt.results.report import OVERLAPPING_RUN, Answer, Finding, Rates, Report, Result
from hpcckpt.results.storage import storage_change

_NOT_WORTH_LISTING = {"run_dir", "timeout", "walltime"}
# Runs of different node counts may differ in these too, and still lie on one curve.
_WITH_THE_NODES = {"nodes", "read_nodes", "size", "size_per_node", "replicas", "checkpoints"}
_WITH_THE_NODES |= {"queue", "account", "nodelist", "exclude", "reservation", "label", "engine"}
_WITH_THE_NODES |= {"keep", "keep_last", "min_write", "min_read", "mtbf", "checkpoint_folder"}
_BEARING_ON_RATES = (OVERLAPPING_RUN, "slow_node", "cold_read")
_OF_MLPERF = (
    "MLPerf's results are given as bytes over time too, not as its published mean of rates. "
    "Their reads are neither verified nor proven cold."
)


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
    remark: str = ""
    is_upper_bound: bool = False  # Of a read that is not proven cold.
    is_in_doubt: bool = False  # The gate can neither pass nor fail it.


class Comparison(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    runs: list[str]
    verdicts: list[str]
    rows: list[Row]
    differences: dict[str, list[object]]
    findings: list[Finding]  # Those of the runs that bear on their rates.
    notes: list[str]
    problems: list[str]  # Why it fails.
    doubts: list[str]  # Why it cannot pass either, and what would settle that.

    @property
    def exit_code(self) -> Answer:
        return Answer.FAIL if self.problems else Answer.CANNOT_TELL if self.doubts else Answer.PASS


def compare(
    reports: Sequence[Report], threshold: float | None = None, missing: Sequence[str] = ()
) -> Comparison:
    """An invalid run gets no ratio. `threshold` is the share by which a rate may fall.

    `missing` tells of the runs that should be among them, and cannot be opened.
    """
    baseline, rows, problems, doubts = reports[0], [], list(missing), []
    comparisons = len(PHASES) * sum(len(report.results) for report in reports[1:])
    for number, report in enumerate(reports, 1):
        if report.is_sound and report.exit_code is Answer.CANNOT_TELL:
            doubts.append(f"run {number}: {report.errors[0].message}")
        elif not report.valid:
            problems.append(f"run {number} is {report.verdict.lower()}")
        matched = set()
        for result in report.results:
            base = _counterpart(baseline, report, result)
            matched.add(base.name if base else "")
            for phase in PHASES:
                rates: Rates = getattr(result, phase)
                rate = rates.bytes_over_time_gib_per_s if report.is_sound else None
                row = Row(number, result.name, phase, rate, is_upper_bound=rates.is_upper_bound)
                if number > 1 and base and baseline.is_sound and report.is_sound:
                    row = _judged(row, rates, getattr(base, phase), threshold, comparisons)
                rows.append(row)
                if row.regression:
                    problems.append(f"run {number} regressed: {result.name}, {phase}")
                if row.is_in_doubt:
                    doubts.append(f"run {number}, {result.name}, {phase}: {row.remark}")
        lacking = [result.name for result in baseline.results if result.name not in matched]
        if threshold is not None and lacking:
            problems.append(f"run {number} lacks the baseline's {text.some(lacking)}")
        if threshold is not None and (moved := storage_change(baseline, report)):
            problems.append(f"run {number}: {moved}")
    return Comparison(
        runs=[report.run_dir for report in reports],
        verdicts=[report.verdict for report in reports],
        rows=rows,
        differences=differing_settings(reports),
        findings=[
            replace(finding, message=f"run {number}: {finding.message}")
            for number, report in enumerate(reports, 1)
            for finding in report.findings
            if finding.severity == "error" or finding.check in _BEARING_ON_RATES
        ],
        notes=[] if all(report.settings for report in reports) else [_OF_MLPERF],
        problems=problems,
        doubts=doubts,
    )


def _counterpart(baseline: Report, report: Report, result: Result) -> Result | None:
    """The result of the same name. Two lone ones match anyway, and MLPerf's matches any."""
    is_from_mlperf = not (baseline.settings and report.settings)
    if baseline.results and (is_from_mlperf or len(baseline.results) == len(report.results) == 1):
        return baseline.featured
    return next((other for other in baseline.results if other.name == result.name), None)


def _judged(row: Row, rates: Rates, base: Rates, threshold: float | None, comparisons: int) -> Row:
    if not (row.gib_per_s and base.bytes_over_time_gib_per_s):
        return row
    ratio = row.gib_per_s / base.bytes_over_time_gib_per_s
    row = replace(row, ratio=ratio, remark="cannot tell from one checkpoint; about 10 would")
    if min(len(rates.seconds), len(base.seconds)) >= 2:
        time = significance.difference(rates.seconds_per_gib, base.seconds_per_gib, comparisons)
        low, high = 1 / time.high, 1 / time.low
        row = replace(row, typical_ratio=1 / time.ratio, low=low, high=high)
        row = replace(row, uncertainty=(high - low) / 2, remark=_remark(time, threshold))
        # A read that falls even with a cache's help has fallen. A fall from such a read may not be.
        if threshold is not None and time.is_a_fall_by(threshold) and not base.is_upper_bound:
            return replace(row, regression=True, remark="REGRESSION")
    if rates.is_upper_bound or base.is_upper_bound:
        whose = "its read is" if rates.is_upper_bound else "the baseline's read is"
        remark = f"cannot tell: {whose} unproven; a cold read would"
        return replace(row, remark=remark, is_in_doubt=threshold is not None)
    has_fallen = threshold is not None and min(ratio, row.typical_ratio or 1) < 1 - threshold
    if threshold is not None and not has_fallen and "cannot tell" in row.remark:
        row = replace(row, remark=f"measured within the threshold; beyond that, {row.remark}")
    return replace(row, is_in_doubt=has_fallen)


def _remark(time: significance.Difference, threshold: float | None) -> str:
    """Of a rate that is no regression."""
    remark = "slower" if time.is_longer else "faster" if time.is_shorter else time.doubt
    if threshold is not None:
        allowed = 1 / (1 - threshold)
        if time.high > allowed:
            doubt = time.cannot_tell(allowed)
            return f"slower; by {threshold:.0%}, {doubt}" if time.is_longer else doubt
        if time.mean_ratio > allowed:
            return "stalled checkpoints lower it; cannot tell if they recur, but a second run would"
        if not (time.is_real or time.is_same):
            return "no regression"
    if time.is_shorter and time.mean_ratio > 1:
        return "faster but for stalled checkpoints"
    return remark


def words_of_curves(reports: Sequence[Report]) -> list[str]:
    """For each run, what sets it apart from others besides its number of nodes."""
    columns = {
        name: values
        for name, values in differing_settings(reports).items()
        if name in {*KEYS, "filesystem", "striping"} - _WITH_THE_NODES
    }
    return [
        " ".join(f"{name}={shown(name, values[index])}" for name, values in columns.items())
        for index in range(len(reports))
    ]


def shown(name: str, value: object) -> str:
    """A value of `differing_settings`, as it would be typed."""
    return "-" if value in (None, "") else typed_form(name, value) if name in KEYS else str(value)


def differing_settings(reports: Sequence[Report]) -> dict[str, list[object]]:
    """With the versions and the file system. MLPerf's results have none of our settings."""
    has_settings = all(report.settings for report in reports)
    tables = [
        _described(report) if has_settings else {"workload": report.workload} for report in reports
    ]
    names = dict.fromkeys(name for table in tables for name in table)
    columns = {name: [table.get(name) for table in tables] for name in names}
    return {
        name: values
        for name, values in columns.items()
        if name not in _NOT_WORTH_LISTING and any(value != values[0] for value in values)
    }


def _described(report: Report) -> dict[str, object]:
    settings, machine = report.settings, report.machine
    return {
        **settings,
        **report.versions,
        "filesystem": report.filesystem.partition(" ")[0],
        "checkpoint_folder": settings["checkpoint_folder"].replace(settings["run_dir"], "RUN"),
        "mount_options": machine.mount_options if machine else "",
        "striping": machine.striping if machine else "",
    }
