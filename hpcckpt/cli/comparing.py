"""compare and history."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hpcckpt.cli.options import echo_json, json_option, open_run, open_study, say
from hpcckpt.errors import Failure, InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import located

if TYPE_CHECKING:
    from hpcckpt.results.document.blocks import Document
    from hpcckpt.results.report import Report

_FILE = click.Path(dir_okay=False, path_type=Path)
_USUAL_PAGE = Path("hpcckpt-compare.html")
_USUAL_PLOT = Path("hpcckpt-scaling.svg")


@click.command()
@click.argument("run_paths", metavar="RUN...", nargs=-1, required=True, type=click.Path())
@click.option(
    "--threshold",
    metavar="10%",
    help="Exit 1 if a rate really falls by more than this, and 3 if that cannot be told.",
)
@click.option(
    "--plot",
    type=_FILE,
    help=f"Draw the rates there, as .svg, .png or .pdf. Else a scaling goes to {_USUAL_PLOT}.",
)
@click.option("--page", type=_FILE, help=f"The page; else {_USUAL_PAGE}.")
@json_option
def compare(
    run_paths: Sequence[str],
    threshold: str | None,
    plot: Path | None,
    page: Path | None,
    as_json: bool,
) -> None:
    """Put runs, or MLPerf's results, side by side against the first."""
    from hpcckpt.results.advice import compare as comparing
    from hpcckpt.results.advice.scaling import curves
    from hpcckpt.results.document.blocks import Figure
    from hpcckpt.results.document.html import as_html
    from hpcckpt.results.pages.comparison import document

    share = _share(threshold)
    reports, missing = _reports_in(run_paths)
    if missing and len(reports) < 2:
        raise Failure("\n".join(missing))
    if len(reports) < 2:
        raise InputError("compare needs two or more runs; the first is the baseline.")
    comparison = comparing.compare(reports, share, missing)
    scaling = curves(list(zip(comparing.words_of_curves(reports), reports, strict=True)))
    overview = document(comparison, reports, scaling)
    drawings = [b.draw for s in overview.sections for b in s.blocks if isinstance(b, Figure)]
    _print(comparison, overview, as_json)
    if drawings and (plot or scaling):
        from hpcckpt.results.document.drawing import as_file

        _write("plot", as_file(drawings[0](), (plot or _USUAL_PLOT).suffix), plot, _USUAL_PLOT)
    _write("page", as_html(overview).encode(), page, _USUAL_PAGE)
    sys.exit(overview.exit_code)


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False))
@click.option(
    "--threshold",
    metavar="10%",
    help="Exit 1 if the newest run really fell by more than this, and 3 if that cannot be told.",
)
@click.option("--page", type=_FILE, help="The page; else history.html in FOLDER.")
@json_option
def history(folder: str, threshold: str | None, page: Path | None, as_json: bool) -> None:
    """List every run below a folder, and draw the trend of each workload."""
    from hpcckpt.results.document.html import as_html
    from hpcckpt.results.pages.history import document
    from hpcckpt.results.trend import trend_of

    top = Path(os.path.abspath(folder))
    trend, workloads = trend_of(top, _share(threshold))
    overview = document(trend, workloads)
    _print(trend, overview, as_json)
    _write("page", as_html(overview).encode(), page, top / "history.html")
    sys.exit(overview.exit_code)


def _share(threshold: str | None) -> float | None:
    with located("--threshold"):
        return parsers.share(threshold) if threshold is not None else None


def _reports_in(paths: Sequence[str]) -> tuple[list["Report"], list[str]]:
    """A study, or a folder of MLPerf's, stands for all of its runs. It also names lost ones."""
    from hpcckpt.records.history import History
    from hpcckpt.results.collect import collect, tell_interpreters_apart
    from hpcckpt.results.mlperf.verdict import reports_below
    from hpcckpt.results.overlap import mark_overlaps

    reports, own, missing = [], [], []
    for path in paths:
        study = open_study(path)
        missing += study.lost if study else []
        if not study and os.path.isdir(path) and not Path(path, "plan.json").exists():
            try:
                reports += reports_below(Path(path))
            except InputError as error:
                raise InputError(f"{path} is not a run directory, and {error}") from None
            continue
        for run in [run for _, run in study.runs] if study else [open_run(path)]:
            history = History.of(run)
            reports.append(collect(history))
            own.append((reports[-1], history))
    mark_overlaps(own)
    tell_interpreters_apart(own)
    return reports, missing


def _print(record: object, overview: "Document", as_json: bool) -> None:
    from hpcckpt.results.document.terminal import as_text

    if as_json:
        echo_json(record)
    else:
        click.echo(as_text(overview))


def _write(option: str, content: bytes, named: Path | None, usual: Path) -> None:
    """A failure is told, but the exit code stays that of the verdict: 1 would mean a regression."""
    from hpcckpt.results.exports.files import write_report

    path = named or usual
    try:
        write_report(path, content, is_named=named is not None)
        say(f"{option.capitalize()}: {path}")
    except OSError as error:
        say(
            f"hpcckpt: no {option} was written to {path}: {error.strerror}. "
            f"--{option} names another file."
        )
