"""compare and history."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hpcckpt import text
from hpcckpt.cli.options import json_option, open_folder
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import located
from hpcckpt.workflows.printing import say, show

if TYPE_CHECKING:
    from hpcckpt.workflows.comparing import View

_FILE = click.Path(dir_okay=False, path_type=Path)
_USUAL_PAGE = Path("hpcckpt-compare.html")
_USUAL_PLOT = Path("hpcckpt-scaling.svg")
_USUAL_THRESHOLD = "10%"
_csv_option = click.option("--csv", type=_FILE, help="Write a row there for each timed checkpoint.")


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
@_csv_option
@json_option
def compare(
    run_paths: Sequence[str],
    threshold: str | None,
    plot: Path | None,
    page: Path | None,
    csv: Path | None,
    as_json: bool,
) -> None:
    """Put runs, or MLPerf's results, side by side against the first.

    Of two studies, each run of the second is held against its like in the first.
    """
    from hpcckpt.results.document.html import as_html
    from hpcckpt.workflows import comparing

    share = _share(threshold)
    given = [Path(p) if comparing.is_of_mlperf(p) else open_folder(p) for p in run_paths]
    view = comparing.compare(given, share)
    code = show(view.output, as_json)
    for figure in view.page.plots[:1] if plot or view.has_curves else ():
        _write("plot", figure.as_file((plot or _USUAL_PLOT).suffix), plot, _USUAL_PLOT)
    if csv:
        _write_csv(view, csv)
    _write("page", as_html(view.page), page, _USUAL_PAGE)
    sys.exit(code)


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False))
@click.option(
    "--threshold",
    metavar="10%",
    help="Exit 1 if the newest run really fell by more than this, and 3 if that cannot be told.",
)
@click.option(
    "--baseline",
    "baselines",
    metavar="RUN",
    multiple=True,
    help="Judge the newest run against this one too, and take its level as the usual one. "
    f"Repeat it for each workload. The threshold is {_USUAL_THRESHOLD} unless given.",
)
@click.option("--page", type=_FILE, help="The page; else history.html in FOLDER.")
@_csv_option
@json_option
def history(
    folder: str,
    threshold: str | None,
    baselines: Sequence[str],
    page: Path | None,
    csv: Path | None,
    as_json: bool,
) -> None:
    """List every run below a folder, and draw the trend of each workload."""
    from hpcckpt.results.document.html import as_html
    from hpcckpt.workflows import comparing

    top = Path(os.path.abspath(folder))
    if baselines and threshold is None:
        threshold = _USUAL_THRESHOLD
        say(f"Note: the threshold is {threshold}; --threshold sets another.")
    with located("--baseline"):
        if not all(baselines):  # A variable that is not set would name the present folder.
            raise InputError("it is empty. Name a run directory or a study.")
        named = list(map(open_folder, baselines))
    view = comparing.history(top, _share(threshold), named)
    code = show(view.output, as_json)
    if csv:
        _write_csv(view, csv)
    _write("page", as_html(view.page), page, top / "history.html")
    sys.exit(code)


def _share(threshold: str | None) -> float | None:
    with located("--threshold"):
        return parsers.share(threshold) if threshold is not None else None


def _write_csv(view: "View", path: Path) -> None:
    from hpcckpt.results.exports.csv import as_csv, without_rows

    _write("csv", as_csv(view.runs), path, path)
    if lacking := without_rows(view.runs):
        say(f"It has no row for {text.some(lacking)}, for lack of recorded times.")


def _write(option: str, content: str | bytes, named: Path | None, usual: Path) -> None:
    """A failure is told, but the exit code stays that of the verdict: 1 would mean a regression."""
    from hpcckpt.results.exports.files import write_report

    path = named or usual
    try:
        write_report(path, content, is_named=named is not None)
        say(f"{'CSV' if option == 'csv' else option.capitalize()}: {path}")
    except OSError as error:
        say(
            f"hpcckpt: no {option} was written to {path}: {error.strerror}. "
            f"--{option} names another file."
        )
