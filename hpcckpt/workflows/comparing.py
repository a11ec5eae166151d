"""compare and history: two views of a list of runs. Both return the exit code."""

from collections.abc import Sequence
from pathlib import Path

from hpcckpt import text
from hpcckpt.errors import Failure, InputError
from hpcckpt.jobs.poll import poll_all
from hpcckpt.records.study import is_study
from hpcckpt.results.collect import collect_mlperf
from hpcckpt.results.compared import comparison
from hpcckpt.results.compared.comparison import GivenRun
from hpcckpt.results.compared.history import history_of
from hpcckpt.results.document.html import as_html
from hpcckpt.results.exports import json
from hpcckpt.results.exports.csv import as_csv, without_rows
from hpcckpt.results.exports.files import write_report
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.measured.folders import runs_below
from hpcckpt.results.pages import comparison as comparison_page
from hpcckpt.results.pages import history as history_page
from hpcckpt.workflows.collecting import judge, show
from hpcckpt.workflows.folders import Folder
from hpcckpt.workflows.printing import say


def is_of_mlperf(path: str) -> bool:
    return Path(path).is_dir() and not (is_study(path) or Path(path, "plan.json").exists())


def compare(
    given: Sequence[Folder | Path],
    threshold: float | None,
    as_json: bool,
    plot: Path | None,
    page: Path | None,
    csv: Path | None,
) -> int:
    """A study stands for all of its runs. A plain path is a folder of MLPerf's results."""
    folders = [each for each in given if isinstance(each, Folder)]
    missing = [problem for folder in folders for problem in folder.lost]
    snapshots = poll_all([run for folder in folders for run in folder.runs])
    own = iter(judge(snapshots, look_beside=True))
    listed: list[GivenRun] = []
    for index, each in enumerate(given):
        if isinstance(each, Path):
            listed += map(GivenRun, _of_mlperf(each))
        elif each.study:
            listed += [GivenRun(next(own), index, member.varied) for member in each.members]
        else:
            listed.append(GivenRun(next(own)))
    if missing and len(listed) < 2:
        raise Failure("\n".join(missing))
    if len(listed) < 2:
        raise InputError("compare needs two or more runs; the first is the baseline.")
    found = comparison.compare(listed, threshold, missing)
    document = comparison_page.document(found)
    code = show(document, lambda: json.of_comparison(found), as_json)
    if document.plots and (plot or found.scaling):
        default = Path("hpcckpt-scaling.svg")
        _write("plot", document.plots[0].as_file((plot or default).suffix), plot, default)
    elif plot:
        say(f"hpcckpt: no plot was written to {plot}, since no run has a rate to draw.")
    if csv:
        _write_csv([each.run for each in listed], csv)
    _write("page", as_html(document), page, Path("hpcckpt-compare.html"))
    return code


def history(
    top: Path,
    threshold: float | None,
    baselines: Sequence[Folder],
    as_json: bool,
    page: Path | None,
    csv: Path | None,
) -> int:
    """Among the baselines, a study stands for all of its runs."""
    if lost := [problem for folder in baselines for problem in folder.lost]:
        raise Failure("\n".join([*lost, "Name each of its other runs with a --baseline."]))
    found, unreadable = runs_below(top)
    named = {run.plan.run_id: run for folder in baselines for run in folder.runs}
    runs = judge(poll_all([*found, *named.values()]))
    judged = history_of(runs[: len(found)], unreadable, threshold, runs[len(found) :])
    document = history_page.document(judged, str(top))
    code = show(document, lambda: json.of_history(judged, str(top)), as_json)
    if csv:
        _write_csv(judged.runs, csv)
    _write("page", as_html(document), page, top / "history.html")
    return code


def _of_mlperf(folder: Path) -> list[JudgedRun]:
    """It assumes --hpc, since a long gap alone should not keep a result out of a comparison."""
    try:
        return collect_mlperf(folder, require_cold=False, assume_hpc=True)
    except InputError as error:
        raise InputError(f"{folder} is not a run directory, and {error}") from None


def _write_csv(runs: Sequence[JudgedRun], path: Path) -> None:
    _write("csv", as_csv(runs), path, path)
    if lacking := without_rows(runs):
        say(f"It has no row for {text.some(lacking)}, for lack of recorded times.")


def _write(option: str, content: str | bytes, named: Path | None, default: Path) -> None:
    """A failure is only printed. It must not change the exit code, where 1 means a regression."""
    path = named or default
    try:
        write_report(path, content, is_named=named is not None)
        say(f"{'CSV' if option == 'csv' else option.capitalize()}: {path}")
    except OSError as error:
        say(
            f"hpcckpt: no {option} was written to {path}: {error.strerror}. "
            f"--{option} names another file."
        )
