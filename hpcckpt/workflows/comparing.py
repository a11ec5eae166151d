"""compare and history: two views of a list of runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.errors import Failure, InputError
from hpcckpt.jobs.poll import poll_all
from hpcckpt.records.study import is_study
from hpcckpt.results.collect import collect_mlperf
from hpcckpt.results.compared import comparison
from hpcckpt.results.compared.comparison import GivenRun
from hpcckpt.results.compared.history import history_of
from hpcckpt.results.document.blocks import Document
from hpcckpt.results.exports import json
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.measured.folders import runs_below
from hpcckpt.results.pages import comparison as comparison_page
from hpcckpt.results.pages import history as history_page
from hpcckpt.workflows.folders import Folder
from hpcckpt.workflows.output import Output
from hpcckpt.workflows.reports import judge_snapshots, output_of


class View(NamedTuple):
    output: Output
    page: Document
    runs: Sequence[JudgedRun]
    has_curves: bool = False


def is_of_mlperf(path: str) -> bool:
    return Path(path).is_dir() and not (is_study(path) or Path(path, "plan.json").exists())


def compare(given: Sequence[Folder | Path], threshold: float | None) -> View:
    """A study stands for all of its runs, and so does a path, which holds MLPerf's results."""
    folders = [each for each in given if isinstance(each, Folder)]
    missing = [problem for folder in folders for problem in folder.lost]
    own = iter(judge_snapshots(poll_all([r for folder in folders for r in folder.runs]), True))
    listed: list[GivenRun] = []
    for index, each in enumerate(given):
        if isinstance(each, Path):
            listed += map(GivenRun, _of_mlperf(each))
        elif each.study:
            listed += [GivenRun(next(own), index, member.varied) for member, _ in each.study.runs]
        else:
            listed.append(GivenRun(next(own)))
    runs = [each.run for each in listed]
    if missing and len(runs) < 2:
        raise Failure("\n".join(missing))
    if len(runs) < 2:
        raise InputError("compare needs two or more runs; the first is the baseline.")
    found = comparison.compare(listed, threshold, missing)
    page = comparison_page.document(found)
    return View(output_of(lambda: json.of_comparison(found), page), page, runs, bool(found.scaling))


def history(top: Path, threshold: float | None, baselines: Sequence[Folder] = ()) -> View:
    """Among the baselines, a study stands for all of its runs."""
    if lost := [problem for folder in baselines for problem in folder.lost]:
        raise Failure("\n".join([*lost, "Name each of its other runs with a --baseline."]))
    found, unreadable = runs_below(top)
    named = {run.plan.run_id: run for folder in baselines for run in folder.runs}
    runs = judge_snapshots(poll_all([*found, *named.values()]))
    judged = history_of(runs[: len(found)], unreadable, threshold, runs[len(found) :])
    page = history_page.document(judged, str(top))
    return View(output_of(lambda: json.of_history(judged, str(top)), page), page, judged.runs)


def _of_mlperf(folder: Path) -> list[JudgedRun]:
    """A long gap alone does not keep a result out of a comparison."""
    try:
        return collect_mlperf(folder, require_cold=False, assume_hpc=True)
    except InputError as error:
        raise InputError(f"{folder} is not a run directory, and {error}") from None
