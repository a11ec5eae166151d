"""collect and validate: judge runs, print the verdict, and write the reports."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hpcckpt.errors import Failure
from hpcckpt.jobs.poll import Snapshot, poll_all
from hpcckpt.records.next_step import next_step
from hpcckpt.results import collect as collector
from hpcckpt.results.compared.study import JudgedStudy, judge_study
from hpcckpt.results.document.blocks import Document
from hpcckpt.results.document.html import as_html
from hpcckpt.results.document.markdown import as_markdown
from hpcckpt.results.document.terminal import as_text
from hpcckpt.results.exports import json
from hpcckpt.results.exports.csv import as_csv
from hpcckpt.results.exports.files import write_reports
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.measured.records import measure
from hpcckpt.results.pages import run as run_page
from hpcckpt.results.pages import study as study_page
from hpcckpt.results.pages import validation
from hpcckpt.workflows.folders import Folder
from hpcckpt.workflows.printing import echo, say


def judge(
    snapshots: Sequence[Snapshot],
    look_beside: bool = False,
    mtbf: int = 0,
    has_no_jobs: bool = False,
) -> list[JudgedRun]:
    runs = [(each.records, each.status) for each in snapshots]
    return collector.collect(runs, look_beside, mtbf, has_no_jobs)


def show(page: Document, fields: Callable[[], json.Fields], as_json: bool) -> int:
    """Prints the page as text, or else its fields as JSON. Returns the page's exit code."""
    echo(json.as_json(fields()).rstrip() if as_json else as_text(page))
    return page.exit_code


def collect(
    folder: Folder,
    as_json: bool,
    mtbf: int = 0,
    exports: Mapping[str, Path] = {},
    has_no_jobs: bool = False,
) -> int:
    """Returns the exit code. With `has_no_jobs`, a run that is not finished has failed.

    `exports` has the file for each of `junit`, `prometheus` and `nodes_csv` that is wanted.
    """
    snapshots = poll_all(folder.runs)
    runs = judge(snapshots, True, mtbf, has_no_jobs)
    # The verdict is printed first, since drawing the reports takes time.
    if folder.study:
        study = judge_study(list(zip(folder.members, runs, strict=True)), folder.lost)
        runs, page = study.runs, study_page.document(study)
        fields = json.of_study(study, str(folder.path))
        code = show(page, lambda: fields, as_json)
        reports = _reports(folder.path, fields, runs, page)
        for run in runs:
            reports |= _reports_of(run) if run.verdict.finished else {}
    else:
        study = None
        code = show(run_page.summary(runs[0]), lambda: json.of_run(runs[0]), as_json)
        if advice := next_step(snapshots[0].records, snapshots[0].status).advice:
            say(advice)
        reports = _reports_of(runs[0])

    named = list(zip(folder.names, runs, strict=True))
    problems = []
    for kind, path in exports.items():  # One at a time, since two may both name /dev/stdout.
        problems += write_reports({path: _export(kind, named, study, snapshots)}, are_named=True)
    if problems:
        problems.append("Name a file in a folder that exists, and that you may write to.")
    if unwritten := write_reports(reports):
        cure = "Make room or move that file, and collect again. A copy of the folder also works."
        problems += [*unwritten[:4], cure]
    if problems:
        raise Failure("\n".join(problems))
    if not as_json:
        path = folder.path / "report.html"
        echo(f"\nReport: {os.path.relpath(path) if path.is_relative_to(Path.cwd()) else path}")
    return code


def validate(folder: Path, as_json: bool, require_cold: bool, assume_hpc: bool) -> int:
    runs = collector.collect_mlperf(folder, require_cold, assume_hpc)
    return show(validation.document(runs), lambda: json.of_validation(runs, str(folder)), as_json)


def _export(
    kind: str,
    runs: Sequence[tuple[str, JudgedRun]],
    study: JudgedStudy | None,
    snapshots: Sequence[Snapshot],
) -> str:
    from hpcckpt.results.exports import junit, nodes_csv, prometheus  # Most commands need none.

    if kind == "nodes_csv":  # The samples are loaded again, one run at a time.
        sampled = (measure(each.records, each.status) for each in snapshots)
        return nodes_csv.as_nodes_csv(zip((run for _, run in runs), sampled, strict=True))
    if kind == "junit":
        return junit.as_junit(runs, study.lost if study else ())
    return prometheus.as_prometheus(runs, study.verdict.outcome if study else None)


def _reports_of(run: JudgedRun) -> dict[Path, str]:
    folder, page = Path(run.run_dir), run_page.page(run)
    return _reports(folder, json.of_run(run), [run], page) | {
        folder / "report.md": as_markdown(page)
    }


def _reports(
    folder: Path, fields: json.Fields, runs: Sequence[JudgedRun], page: Document
) -> dict[Path, str]:
    return {
        folder / "report.json": json.as_json(fields),
        folder / "report.csv": as_csv(runs),
        folder / "report.html": as_html(page),
    }
