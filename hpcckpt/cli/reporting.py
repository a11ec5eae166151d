"""collect and validate."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from hpcckpt.cli.options import json_option, open_folder, run_argument
from hpcckpt.cli.printing import echo, show
from hpcckpt.errors import Failure
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import located

if TYPE_CHECKING:
    from hpcckpt.workflows.folders import Folder


@click.command()
@run_argument
@json_option
@click.option("--mtbf", metavar="TIME", help="Mean time between failures, for the interval.")
def collect(run_path: str, as_json: bool, mtbf: str | None) -> None:
    """Merge the phases, check them, and write the reports."""
    with located("--mtbf"):
        seconds = parsers.long_duration(mtbf) if mtbf is not None else 0
    collect_and_exit(open_folder(run_path), as_json, mtbf=seconds)


def collect_and_exit(
    folder: "Folder", as_json: bool, mtbf: int = 0, has_no_jobs: bool = False
) -> NoReturn:
    from hpcckpt.results.exports.files import write_reports
    from hpcckpt.workflows import reports

    output, files = reports.collect(folder, mtbf, has_no_jobs)
    code = show(output, as_json)
    if problems := write_reports(files()):
        cure = "Make room or move that file, and collect again. A copy of the folder also works."
        raise Failure("\n".join([*problems[:4], cure]))
    if not as_json:
        is_below = folder.path.is_relative_to(Path.cwd())
        shown = folder.path.relative_to(Path.cwd()) if is_below else folder.path
        echo(f"\nReport: {shown / 'report.html'}")
    sys.exit(code)


@click.command()
@click.argument("folder", metavar="MLPERF_DIR", type=click.Path(exists=True, file_okay=False))
@json_option
@click.option("--require-cold", is_flag=True, help="Make an unproven read an error.")
@click.option("--hpc", is_flag=True, help="Assume the HPC exemption, which is not MLPerf's.")
def validate(folder: str, as_json: bool, require_cold: bool, hpc: bool) -> None:
    """Check every run of mlpstorage below a folder."""
    from hpcckpt.workflows import reports

    sys.exit(show(reports.validate(Path(folder), require_cold, assume_hpc=hpc), as_json))
