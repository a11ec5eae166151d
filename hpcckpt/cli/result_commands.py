"""The commands that judge and compare finished runs."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from hpcckpt.cli.options import json_option, open_folder, run_argument
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import located
from hpcckpt.workflows.printing import say

_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
_FOLDER = click.Path(exists=True, file_okay=False)
_BASELINE_THRESHOLD = "10%"
_csv = click.option("--csv", type=_FILE, help="Write a row there for each timed checkpoint.")


@click.command()
@run_argument
@json_option
@click.option("--mtbf", metavar="TIME", help="Mean time between failures, to advise an interval.")
@click.option("--junit", type=_FILE, help="Write the outcome and the targets there, as JUnit XML.")
@click.option("--prometheus", type=_FILE, help="Write the rates there, for a textfile collector.")
@click.option("--nodes-csv", type=_FILE, help="Write a row there for each node in each phase.")
def collect(run_path: str, as_json: bool, mtbf: str | None, **files: Path | None) -> None:
    """Check a run or a study, and write its reports."""
    from hpcckpt.workflows import collecting

    with located("--mtbf"):
        seconds = parsers.long_duration(mtbf) if mtbf is not None else 0
    exports = {kind: path for kind, path in files.items() if path}
    _check_differ(*exports.values())
    sys.exit(collecting.collect(open_folder(run_path), as_json, seconds, exports))


@click.command()
@click.argument("run_paths", metavar="RUN...", nargs=-1, required=True, type=click.Path())
@click.option(
    "--threshold",
    metavar="10%",
    help="Exit 1 if a rate fell by more than this, and 3 if the runs are too noisy to tell.",
)
@click.option(
    "--plot",
    type=_FILE,
    help="Draw the rates there, as .svg, .png or .pdf. Default for a scaling: hpcckpt-scaling.svg.",
)
@click.option("--page", type=_FILE, help="Write the page there. Default: hpcckpt-compare.html.")
@_csv
@json_option
def compare(
    run_paths: Sequence[str], threshold: str | None, as_json: bool, **files: Path | None
) -> None:
    """Compare runs, or MLPerf's results, with the first one.

    Given two studies, it compares each run of the second with the matching run of the first.
    """
    from hpcckpt.workflows import comparing

    _check_differ(*files.values())
    share = _share(threshold)
    given = [Path(p) if comparing.is_of_mlperf(p) else open_folder(p) for p in run_paths]
    sys.exit(comparing.compare(given, share, as_json, **files))


@click.command()
@click.argument("folder", type=_FOLDER)
@click.option(
    "--threshold",
    metavar="10%",
    help="Exit 1 if the newest run's rate fell by more than this, and 3 if it cannot tell.",
)
@click.option(
    "--baseline",
    "baselines",
    metavar="RUN",
    multiple=True,
    help="Also judge the newest run against this one, whose rates then count as the usual ones. "
    f"Repeat it for each workload. The threshold then defaults to {_BASELINE_THRESHOLD}.",
)
@click.option("--page", type=_FILE, help="Write the page there. Default: FOLDER/history.html.")
@_csv
@json_option
def history(
    folder: str,
    threshold: str | None,
    baselines: Sequence[str],
    as_json: bool,
    **files: Path | None,
) -> None:
    """List every run below a folder, and draw the trends."""
    from hpcckpt.workflows import comparing

    _check_differ(*files.values())
    if baselines and threshold is None:
        threshold = _BASELINE_THRESHOLD
        say(f"Note: the threshold is {threshold}; --threshold sets another.")
    with located("--baseline"):
        if not all(baselines):  # A shell variable that is not set would name the current folder.
            raise InputError("it is empty. Name a run directory or a study.")
        named = list(map(open_folder, baselines))
    top = Path(os.path.abspath(folder))
    sys.exit(comparing.history(top, _share(threshold), named, as_json, **files))


@click.command()
@click.argument("folder", metavar="MLPERF_DIR", type=_FOLDER)
@json_option
@click.option("--require-cold", is_flag=True, help="Make an unproven read an error.")
@click.option("--hpc", is_flag=True, help="Apply the HPC exemption, which MLPerf has not adopted.")
def validate(folder: str, as_json: bool, require_cold: bool, hpc: bool) -> None:
    """Check a folder of MLPerf Storage results against the rules."""
    from hpcckpt.workflows import collecting

    sys.exit(collecting.validate(Path(folder), as_json, require_cold, assume_hpc=hpc))


def _share(threshold: str | None) -> float | None:
    with located("--threshold"):
        return parsers.share(threshold) if threshold is not None else None


def _check_differ(*files: Path | None) -> None:
    """Devices such as /dev/null may be named twice."""
    paths = [os.path.realpath(f) for f in files if f and (f.is_file() or not f.exists())]
    if len(set(paths)) < len(paths):
        raise InputError("two options name the same file. Give each its own.")


COMMANDS = (collect, compare, history, validate)
