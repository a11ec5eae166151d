"""collect and validate."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from hpcckpt.cli.options import (
    echo_json,
    json_option,
    open_run,
    open_study,
    run_argument,
    write_and_exit,
)
from hpcckpt.cli.studies import collect_study_and_exit
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import located

if TYPE_CHECKING:
    from hpcckpt.records.rundir import RunDir
    from hpcckpt.results.report import Report


@click.command()
@run_argument
@json_option
@click.option("--mtbf", metavar="TIME", help="Mean time between failures, for the interval.")
def collect(run_path: str, as_json: bool, mtbf: str | None) -> None:
    """Merge the phases, check them, and write the reports."""
    with located("--mtbf"):
        seconds = parsers.long_duration(mtbf) if mtbf is not None else 0
    if study := open_study(run_path):
        collect_study_and_exit(study, as_json, mtbf=seconds)
    collect_and_exit(open_run(run_path), as_json, mtbf=seconds)


def collect_and_exit(run: "RunDir", as_json: bool, final: bool = False, mtbf: int = 0) -> NoReturn:
    """With `final`, no job is left, so a run that is not finished has failed."""
    from hpcckpt.jobs.survey import survey
    from hpcckpt.results import collect as collector
    from hpcckpt.results.overlap import mark_overlaps

    history, standings, *_ = survey(run)
    report = collector.collect(history, standings, mtbf)
    mark_overlaps([(report, history)])
    report.finished = report.finished or final
    _print(report, as_json)
    where = f"{run.path}/report.html (also .json, .md, .csv)"
    write_and_exit(collector.report_files(report), where, as_json, report.exit_code)


def _print(report: "Report", as_json: bool) -> None:
    from hpcckpt.results.document.terminal import as_text
    from hpcckpt.results.pages.validation import document

    if as_json:
        echo_json(report)
    else:
        click.echo(as_text(document(report)))


@click.command()
@click.argument("folder", metavar="MLPERF_DIR", type=click.Path(exists=True, file_okay=False))
@json_option
@click.option("--require-cold", is_flag=True, help="Make an unproven read an error.")
@click.option("--hpc", is_flag=True, help="Assume the HPC exemption, which is not MLPerf's.")
def validate(folder: str, as_json: bool, require_cold: bool, hpc: bool) -> None:
    """Check every run of mlpstorage below a folder."""
    from hpcckpt.results.mlperf import verdict

    report = verdict.validate(Path(folder), require_cold, assume_hpc=hpc)
    _print(report, as_json)
    sys.exit(report.exit_code)
