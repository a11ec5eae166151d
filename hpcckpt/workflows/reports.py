"""collect and validate."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from hpcckpt.jobs.poll import Snapshot, poll_all
from hpcckpt.results import collect as collector
from hpcckpt.results.document.blocks import Document
from hpcckpt.results.document.html import as_html
from hpcckpt.results.document.markdown import as_markdown
from hpcckpt.results.document.terminal import as_text
from hpcckpt.results.exports.csv import as_csv
from hpcckpt.results.exports.exported import Exported
from hpcckpt.results.exports.json import as_json
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.study import Members, judge_study
from hpcckpt.results.measured.records import measure
from hpcckpt.results.pages import run as run_page
from hpcckpt.results.pages import study as study_page
from hpcckpt.results.pages import validation
from hpcckpt.results.worded.many_runs import study_report, validation_report
from hpcckpt.results.worded.run import report_of
from hpcckpt.results.worded.schema import Report
from hpcckpt.workflows.folders import Folder
from hpcckpt.workflows.output import Output

Format = Literal["junit", "prometheus", "nodes_csv"]


class Collected(NamedTuple):
    output: Output
    files: Callable[[], dict[Path, str]]  # Drawing takes time, so the output is printed first.
    export: Callable[[Format], str]


def output_of(report: object, document: Document) -> Output:
    return Output(lambda: as_json(report), lambda: as_text(document), document.exit_code)


def judge_snapshots(
    snapshots: Sequence[Snapshot],
    look_beside: bool = False,
    mtbf: int = 0,
    has_no_jobs: bool = False,
) -> list[JudgedRun]:
    seen = [(each.records, each.status) for each in snapshots]
    return collector.collect(seen, look_beside, mtbf, has_no_jobs)


def members_of(folder: Folder, runs: Sequence[JudgedRun]) -> Members:
    members = [member for member, _ in folder.study.runs] if folder.study else []
    return list(zip(members, runs, strict=True))


def collect(folder: Folder, mtbf: int = 0, has_no_jobs: bool = False) -> Collected:
    """With `has_no_jobs`, a run that is not finished has failed."""
    snapshots = poll_all(folder.runs)
    runs = judge_snapshots(snapshots, True, mtbf, has_no_jobs)
    if not folder.study:
        report = report_of(runs[0])
        return Collected(
            output_of(report, run_page.summary(report)),
            lambda: _files_of(runs[0], report),
            partial(_export, Exported([("", runs[0])]), snapshots),
        )
    study = judge_study(members_of(folder, runs), folder.lost)
    runs = [run for _, run in study.runs]  # With the causes that only the curves show.
    whole = study_report(study, str(folder.path))
    reports = list(map(report_of, runs))
    document = study_page.document(whole, reports)

    def files() -> dict[Path, str]:
        own = _files(folder.path, whole, runs, document)
        for run, own_report in zip(runs, reports, strict=True):
            own |= _files_of(run, own_report) if run.verdict.finished else {}
        return own

    exported = Exported(list(zip(folder.names, runs, strict=True)), study.verdict, folder.lost)
    return Collected(output_of(whole, document), files, partial(_export, exported, snapshots))


def _export(exported: Exported, snapshots: Sequence[Snapshot], form: Format) -> str:
    from hpcckpt.results.exports import junit, nodes_csv, prometheus  # `status` needs none.

    if form == "nodes_csv":  # The samples are loaded again, one run at a time.
        sampled = (measure(each.records, each.status) for each in snapshots)
        return nodes_csv.as_nodes_csv(zip((run for _, run in exported.runs), sampled, strict=True))
    return junit.as_junit(exported) if form == "junit" else prometheus.as_prometheus(exported)


def _files_of(run: JudgedRun, report: Report) -> dict[Path, str]:
    folder, page = Path(run.run_dir), run_page.page(report, run.featured)
    return _files(folder, report, [run], page) | {folder / "report.md": as_markdown(page)}


def _files(
    folder: Path, report: object, runs: Sequence[JudgedRun], page: Document
) -> dict[Path, str]:
    return {
        folder / "report.json": as_json(report),
        folder / "report.csv": as_csv(runs),
        folder / "report.html": as_html(page),
    }


def validate(folder: Path, require_cold: bool, assume_hpc: bool) -> Output:
    runs = collector.collect_mlperf(folder, require_cold, assume_hpc)
    report = validation_report(runs, str(folder))
    return output_of(report, validation.document(report))
