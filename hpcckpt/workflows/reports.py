"""collect and validate."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from hpcckpt.jobs.poll import Snapshot, poll_all
from hpcckpt.results import collect as collector
from hpcckpt.results.compared.study import JudgedStudy, Members, judge_study
from hpcckpt.results.document.blocks import Document
from hpcckpt.results.document.html import as_html
from hpcckpt.results.document.markdown import as_markdown
from hpcckpt.results.document.terminal import as_text
from hpcckpt.results.exports import json
from hpcckpt.results.exports.csv import as_csv
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.measured.records import measure
from hpcckpt.results.pages import run as run_page
from hpcckpt.results.pages import study as study_page
from hpcckpt.results.pages import validation
from hpcckpt.workflows.folders import Folder
from hpcckpt.workflows.output import Output

Format = Literal["junit", "prometheus", "nodes_csv"]


class Collected(NamedTuple):
    output: Output
    files: Callable[[], dict[Path, str]]  # Drawing takes time, so the output is printed first.
    export: Callable[[Format], str]


def output_of(fields: Callable[[], json.Fields], document: Document) -> Output:
    return Output(lambda: json.as_json(fields()), lambda: as_text(document), document.exit_code)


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
        return Collected(
            output_of(lambda: json.of_run(runs[0]), run_page.summary(runs[0])),
            lambda: _files_of(runs[0]),
            partial(_export, [("", runs[0])], None, snapshots),
        )
    study = judge_study(members_of(folder, runs), folder.lost)
    fields, document = json.of_study(study, str(folder.path)), study_page.document(study)

    def files() -> dict[Path, str]:
        own = _files(folder.path, fields, study.runs, document)
        for run in study.runs:
            own |= _files_of(run) if run.verdict.finished else {}
        return own

    named = list(zip(folder.names, study.runs, strict=True))
    output = output_of(lambda: fields, document)
    return Collected(output, files, partial(_export, named, study, snapshots))


def _export(
    runs: Sequence[tuple[str, JudgedRun]],
    study: JudgedStudy | None,
    snapshots: Sequence[Snapshot],
    form: Format,
) -> str:
    from hpcckpt.results.exports import junit, nodes_csv, prometheus  # `status` needs none.

    if form == "nodes_csv":  # The samples are loaded again, one run at a time.
        sampled = (measure(each.records, each.status) for each in snapshots)
        return nodes_csv.as_nodes_csv(zip((run for _, run in runs), sampled, strict=True))
    if form == "junit":
        return junit.as_junit(runs, study.lost if study else ())
    return prometheus.as_prometheus(runs, study.verdict.outcome if study else None)


def _files_of(run: JudgedRun) -> dict[Path, str]:
    folder, page = Path(run.run_dir), run_page.page(run)
    return _files(folder, json.of_run(run), [run], page) | {folder / "report.md": as_markdown(page)}


def _files(
    folder: Path, fields: json.Fields, runs: Sequence[JudgedRun], page: Document
) -> dict[Path, str]:
    return {
        folder / "report.json": json.as_json(fields),
        folder / "report.csv": as_csv(runs),
        folder / "report.html": as_html(page),
    }


def validate(folder: Path, require_cold: bool, assume_hpc: bool) -> Output:
    runs = collector.collect_mlperf(folder, require_cold, assume_hpc)
    return output_of(lambda: json.of_validation(runs, str(folder)), validation.document(runs))
