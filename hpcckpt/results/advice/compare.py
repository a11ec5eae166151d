"""Runs side by side. The first is the baseline."""

import statistics
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from hpcckpt import text
from hpcckpt.plan.plan import FORMAT
from hpcckpt.results import significance
from hpcckpt.results.report import Rates, Report, Result

_NOT_WORTH_LISTING = {"run_dir", "timeout", "walltime"}
_PHASES = ("write", "read")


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


class Comparison(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    runs: list[str]
    verdicts: list[str]
    rows: list[Row]
    differences: dict[str, list[object]]
    problems: list[str]


def compare(reports: Sequence[Report], threshold: float | None = None) -> Comparison:
    """An invalid run gets no ratio. `threshold` is the share by which a rate may fall."""
    baseline, rows = reports[0], []
    problems = [f"run {n} is {r.verdict.lower()}" for n, r in enumerate(reports, 1) if not r.valid]
    comparisons = len(_PHASES) * sum(len(report.results) for report in reports[1:])
    for number, report in enumerate(reports, 1):
        matched = set()
        for result in report.results:
            base = _counterpart(baseline, report, result)
            matched.add(base.name if base else "")
            for phase in _PHASES:
                rates: Rates = getattr(result, phase)
                row = Row(number, result.name, phase, rates.gib_per_s if report.valid else None)
                if number > 1 and base and baseline.valid and report.valid:
                    row = _judged(row, rates, getattr(base, phase), threshold, comparisons)
                rows.append(row)
                if row.regression:
                    problems.append(f"run {number} regressed: {result.name}, {phase}")
        lacking = [result.name for result in baseline.results if result.name not in matched]
        if threshold is not None and lacking:
            problems.append(f"run {number} lacks the baseline's {text.some(lacking)}")
    return Comparison(
        runs=[report.run_dir for report in reports],
        verdicts=[report.verdict for report in reports],
        rows=rows,
        differences=_differences(reports),
        problems=problems,
    )


def _counterpart(baseline: Report, report: Report, result: Result) -> Result | None:
    if len(baseline.results) == len(report.results) == 1:
        return baseline.results[0]
    return next((other for other in baseline.results if other.name == result.name), None)


def _judged(row: Row, rates: Rates, base: Rates, threshold: float | None, comparisons: int) -> Row:
    if not (rates.gib_per_s and base.gib_per_s):
        return row
    row = replace(row, ratio=rates.gib_per_s / base.gib_per_s)
    if not (rates.seconds and base.seconds):
        return row
    # Of seconds for each byte, since the runs may differ in size.
    time = significance.difference(_per_gib(rates), _per_gib(base), comparisons)
    if time.low:
        low, high = 1 / time.high, 1 / time.low
        row = replace(row, typical_ratio=1 / time.ratio, low=low, high=high)
        row = replace(row, uncertainty=(high - low) / 2)
    remark = "slower" if time.is_longer else "faster" if time.is_shorter else time.doubt
    if threshold is not None:
        allowed = 1 / (1 - threshold)
        if time.low > allowed:
            return replace(row, regression=True, remark="REGRESSION")
        if time.high > allowed:
            remark = time.cannot_tell(allowed)
            remark = f"slower; by {threshold:.0%}, {remark}" if time.is_longer else remark
        elif not (time.is_real or time.is_same):
            remark = "no regression"
    return replace(row, remark=remark)


def _per_gib(rates: Rates) -> list[float]:
    gib = (rates.bytes_over_time_gib_per_s or 1) * statistics.fmean(rates.seconds)
    return [seconds / gib for seconds in rates.seconds]


def _differences(reports: Sequence[Report]) -> dict[str, list[object]]:
    tables = [
        report.settings
        | report.versions
        | {
            "filesystem": report.filesystem.partition(" ")[0],
            "checkpoint_folder": report.settings["checkpoint_folder"].replace(
                report.settings["run_dir"], "RUN"
            ),
        }
        for report in reports
    ]
    names = dict.fromkeys(name for table in tables for name in table)
    columns = {name: [table.get(name) for table in tables] for name in names}
    return {
        name: values
        for name, values in columns.items()
        if name not in _NOT_WORTH_LISTING and any(value != values[0] for value in values)
    }


def as_text(comparison: Comparison) -> str:
    numbered = enumerate(zip(comparison.runs, comparison.verdicts, strict=True), 1)
    runs = [[str(number), verdict, run] for number, (run, verdict) in numbered]
    rates = [["phase", "engine", "run", "GiB/s", "against run 1", "typical (range)", ""]]
    for row in sorted(comparison.rows, key=lambda row: row.phase != "write"):
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        typical = f"{row.typical_ratio:.2f} ({row.low:.2f}-{row.high:.2f})" if row.high else ""
        rate = text.figure(row.gib_per_s)
        rates.append([row.phase, row.name, str(row.run), rate, ratio, typical, row.remark])
    differing = [["differs", *(f"run {row[0]}" for row in runs)]] + [
        [name, *(",".join(v) if isinstance(v, tuple) else str(v) for v in values)]
        for name, values in comparison.differences.items()
    ]
    settings = text.table(differing) if differing[1:] else "Settings and versions are the same."
    return "\n\n".join([text.table(runs), text.table(rates), settings, *comparison.problems])
