"""Runs side by side. The first is the baseline."""

import math
import statistics
from collections.abc import Sequence

import msgspec

from hpcckpt import text
from hpcckpt.plan.plan import FORMAT
from hpcckpt.results.report import Rates, Report, Result

_NOT_WORTH_LISTING = {"run_dir", "timeout", "walltime"}


class Row(msgspec.Struct, frozen=True):
    run: int
    name: str
    phase: str
    gib_per_s: float | None
    ratio: float | None
    uncertainty: float | None  # Two standard errors of the ratio.
    regression: bool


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
    for number, report in enumerate(reports, 1):
        for result in report.results:
            base = _counterpart(baseline, report, result)
            for phase in ("write", "read"):
                rates: Rates = getattr(result, phase)
                ratio = uncertainty = None
                if number > 1 and base and baseline.valid and report.valid:
                    ratio, uncertainty = _ratio(rates, getattr(base, phase))
                fell = threshold is not None and ratio is not None and ratio < 1 - threshold
                rate = rates.gib_per_s if report.valid else None
                rows.append(Row(number, result.name, phase, rate, ratio, uncertainty, fell))
                if fell:
                    problems.append(f"run {number} regressed: {result.name}, {phase}")
        matched = any(_counterpart(baseline, report, result) for result in report.results)
        if threshold is not None and not matched:
            problems.append(f"run {number} shares no engine with the baseline")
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


def _ratio(rates: Rates, base: Rates) -> tuple[float | None, float | None]:
    if not (rates.gib_per_s and base.gib_per_s):
        return None, None
    ratio = rates.gib_per_s / base.gib_per_s
    if min(len(rates.seconds), len(base.seconds)) < 2:
        return ratio, None
    errors = (
        statistics.stdev(times) / statistics.fmean(times) / math.sqrt(len(times))
        for times in (rates.seconds, base.seconds)
    )
    return ratio, 2 * ratio * math.hypot(*errors)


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
    rates = [["phase", "engine", "run", "GiB/s", "against run 1", ""]]
    for row in sorted(comparison.rows, key=lambda row: row.phase != "write"):
        ratio, remark = "" if row.ratio is None else f"{row.ratio:.2f}", ""
        if row.ratio is not None and row.uncertainty is not None:
            ratio += f" +/- {row.uncertainty:.2f}"
            if abs(row.ratio - 1) <= row.uncertainty:
                remark = "no real difference"
        remark = "REGRESSION" if row.regression else remark
        rates.append([row.phase, row.name, str(row.run), text.figure(row.gib_per_s), ratio, remark])
    differing = [["differs", *(f"run {row[0]}" for row in runs)]] + [
        [name, *(",".join(v) if isinstance(v, tuple) else str(v) for v in values)]
        for name, values in comparison.differences.items()
    ]
    settings = text.table(differing) if differing[1:] else "Settings and versions are the same."
    return "\n\n".join([text.table(runs), text.table(rates), settings, *comparison.problems])
