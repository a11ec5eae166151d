"""The reports on several runs: a study, a comparison, a history, and MLPerf's results."""

from collections.abc import Sequence

from msgspec.structs import replace

from hpcckpt.results.judged.comparison import Comparison
from hpcckpt.results.judged.history import Trend
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.study import JudgedStudy
from hpcckpt.results.judged.verdict import Verdict
from hpcckpt.results.worded import schema
from hpcckpt.results.worded.run import (
    finding_of,
    report_of,
    results_of,
    targets_beside_figures,
    verdict_fields,
)
from hpcckpt.results.worded.sentences import verdict_word, words

_OF_MLPERF = (
    "MLPerf's results are given as bytes over time too, not as its published mean of rates. "
    "Their reads are neither verified nor proven cold."
)


def study_report(study: JudgedStudy, folder: str) -> schema.StudyReport:
    runs = [
        schema.StudyRun(
            run_dir=run.run_dir,
            varied=member.varied,
            outcome=run.verdict.outcome,
            targets=targets_beside_figures(run),
            valid=run.verdict.valid,
            finished=run.verdict.finished,
            results=results_of(run),
        )
        for member, run in study.runs
    ]
    verdict = verdict_fields(study.verdict, [run for _, run in study.runs])
    return schema.StudyReport(**verdict, run_dir=folder, runs=runs, scaling=study.scaling)


def comparison_report(comparison: Comparison) -> schema.ComparisonReport:
    return schema.ComparisonReport(
        runs=[run.run_dir for run in comparison.runs],
        names=comparison.names,
        is_paired=comparison.is_paired,
        verdicts=[verdict_word(run.verdict) for run in comparison.runs],
        rows=comparison.rows,
        differences=comparison.differences,
        scaling=comparison.scaling,
        findings=list(map(finding_of, comparison.findings)),
        notes=[_OF_MLPERF] if any(run.measured.mlperf for run in comparison.runs) else [],
        problems=list(map(words, comparison.problems)),
        doubts=list(map(words, comparison.doubts)),
        exit_code=comparison.exit_code,
    )


def history_report(trend: Trend, folder: str) -> schema.HistoryReport:
    numbers = {run.run_dir: n for n, runs in enumerate(trend.workloads.values(), 1) for run in runs}
    regressed = {each.run_dir for each in trend.answers if each.is_regression}
    runs = [
        schema.HistoryRun(
            **verdict_fields(run.verdict, [run]),
            run_dir=run.run_dir,
            start_time=run.measured.start_time,
            reread_time=run.measured.reread_time,
            label=run.asked.settings.label,
            workload=run.asked.description,
            workload_number=numbers.get(run.run_dir),
            results=results_of(run),
            targets=targets_beside_figures(run),
            changes=trend.changes.get(run.run_dir, {}),
            regression=run.run_dir in regressed,
        )
        for run in trend.runs
    ]
    return schema.HistoryReport(
        folder=folder,
        runs=runs,
        workloads=[f"{workload}, on {storage}" for workload, storage in trend.workloads],
        unreadable=[each.problem for each in trend.unreadable],
        judgement=[words(reason) for each in trend.answers for reason in each.reasons],
        exit_code=trend.exit_code,
    )


def validation_report(runs: Sequence[JudgedRun], folder: str) -> schema.Report:
    """Findings and results are told apart by their run's `run_id`."""
    reports = list(map(report_of, runs))
    if len(reports) == 1:
        return replace(reports[0], run_dir=folder)
    verdict = Verdict.on_all([(run.measured.run_id, run.verdict) for run in runs])
    gaps = [each.gap_seconds for each in reports if each.gap_seconds is not None]
    totals = [each.total_seconds for each in reports if each.total_seconds is not None]
    return schema.SeveralRuns(
        **verdict_fields(verdict, runs),
        hpc=any(each.hpc for each in reports),
        gap_seconds=max(gaps, default=None),
        total_seconds=max(totals, default=None),
        results=[replace(result, name=each.run_id) for each in reports for result in each.results],
        notes=list(dict.fromkeys(note for each in reports for note in each.notes)),
        run_dir=folder,
        workload=f"{len(reports)} runs of MLPerf Storage",
        launches=[launch for each in reports for launch in each.launches],
        runs=reports,
    )
