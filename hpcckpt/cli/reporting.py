"""collect, validate and compare."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from hpcckpt.cli.options import echo_json, json_option, open_run, run_argument, say
from hpcckpt.errors import InputError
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
        seconds = parsers.long_duration(mtbf) if mtbf else 0
    collect_and_exit(open_run(run_path), as_json, mtbf=seconds)


def collect_and_exit(run: "RunDir", as_json: bool, final: bool = False, mtbf: int = 0) -> NoReturn:
    """With `final`, no job is left, so a run that is not finished has failed."""
    from hpcckpt.jobs.survey import survey
    from hpcckpt.results import collect as collector

    report = collector.collect(*survey(run), mtbf)
    report.finished = report.finished or final
    try:
        collector.write_reports(report, run.path)
        files = f"{run.path}/report.html (also .json, .md, .csv)"
    except OSError as error:
        files = f"none could be written to {run.path}: {error.strerror}"
        say(f"hpcckpt: reports: {files}")
    _print(report, as_json, f"\n\nReport: {files}")


def _print(report: "Report", as_json: bool, footer: str = "") -> NoReturn:
    from hpcckpt.results.reports.exports import as_text

    if as_json:
        echo_json(report)
    else:
        click.echo(as_text(report) + footer)
    sys.exit(report.exit_code)


@click.command()
@click.argument("folder", metavar="MLPERF_DIR", type=click.Path(exists=True, file_okay=False))
@json_option
@click.option("--require-cold", is_flag=True, help="Make an unproven read an error.")
@click.option("--hpc", is_flag=True, help="Assume the HPC exemption, which is not MLPerf's.")
def validate(folder: str, as_json: bool, require_cold: bool, hpc: bool) -> None:
    """Check every run of mlpstorage below a folder."""
    from hpcckpt.results.mlperf import verdict

    _print(verdict.validate(Path(folder), require_cold, assume_hpc=hpc), as_json)


@click.command()
@click.argument("run_paths", metavar="RUN...", nargs=-1, required=True, type=click.Path())
@click.option("--threshold", metavar="10%", help="Exit 1 if a rate falls by more than this.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    default="hpcckpt-scaling.svg",
    show_default=True,
    help="Where to draw the scaling, if node counts differ.",
)
@json_option
def compare(run_paths: Sequence[str], threshold: str | None, plot: Path, as_json: bool) -> None:
    """Put runs side by side, against the first."""
    from hpcckpt.records.history import History
    from hpcckpt.results.advice import compare as comparing
    from hpcckpt.results.collect import collect as report_of

    if len(run_paths) < 2:
        raise InputError("compare needs two or more runs; the first is the baseline.")
    with located("--threshold"):
        share = parsers.share(threshold) if threshold else None
    reports = [report_of(History.of(open_run(path))) for path in run_paths]
    comparison = comparing.compare(reports, share)
    if as_json:
        echo_json(comparison)
    else:
        click.echo(comparing.as_text(comparison))
    valid = [report for report in reports if report.valid]
    if len({(report.settings["nodes"], report.settings["read_nodes"]) for report in valid}) > 1:
        from hpcckpt.results.reports import plots

        plot.write_text(plots.scaling(valid))
        say(f"Scaling: {plot}")
    sys.exit(1 if comparison.problems else 0)
