"""collect and validate."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from hpcckpt.cli.options import json_option, open_folder, run_argument
from hpcckpt.errors import Failure, InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import located
from hpcckpt.workflows.printing import echo, show

if TYPE_CHECKING:
    from hpcckpt.workflows.folders import Folder
    from hpcckpt.workflows.reports import Format

_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)


@click.command()
@run_argument
@json_option
@click.option("--mtbf", metavar="TIME", help="Mean time between failures, for the interval.")
@click.option("--junit", type=_FILE, help="Write the outcome and the targets there, as JUnit XML.")
@click.option("--prometheus", type=_FILE, help="Write the rates there, for a textfile collector.")
@click.option("--nodes-csv", type=_FILE, help="Write a row there for each node in each phase.")
def collect(
    run_path: str,
    as_json: bool,
    mtbf: str | None,
    junit: Path | None,
    prometheus: Path | None,
    nodes_csv: Path | None,
) -> None:
    """Merge the phases, check them, and write the reports."""
    with located("--mtbf"):
        seconds = parsers.long_duration(mtbf) if mtbf is not None else 0
    asked: dict[Format, Path | None] = {
        "junit": junit,
        "prometheus": prometheus,
        "nodes_csv": nodes_csv,
    }
    exports = {form: path for form, path in asked.items() if path}
    if len(set(map(os.path.realpath, exports.values()))) < len(exports):
        raise InputError("two exports name the same file. Give each its own.")
    collect_and_exit(open_folder(run_path), as_json, mtbf=seconds, exports=exports)


def collect_and_exit(
    folder: "Folder",
    as_json: bool,
    mtbf: int = 0,
    has_no_jobs: bool = False,
    exports: Mapping["Format", Path] = {},
) -> NoReturn:
    from hpcckpt.results.exports.files import write_reports
    from hpcckpt.workflows import reports

    output, files, export = reports.collect(folder, mtbf, has_no_jobs)
    code = show(output, as_json)
    problems = write_reports({path: export(form) for form, path in exports.items()}, are_named=True)
    problems += ["Name a file in a folder that exists, and that you may write to."] * bool(problems)
    if unwritten := write_reports(files()):
        cure = "Make room or move that file, and collect again. A copy of the folder also works."
        problems += [*unwritten[:4], cure]
    if problems:
        raise Failure("\n".join(problems))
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
