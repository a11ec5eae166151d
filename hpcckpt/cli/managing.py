"""status, cancel and clean, and what job scripts call when their ranks are done."""

import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from hpcckpt import text
from hpcckpt.cli.options import echo_json, json_option, open_run, open_study, run_argument
from hpcckpt.errors import Failure
from hpcckpt.plan.plan import FORMAT

if TYPE_CHECKING:
    from hpcckpt.jobs.survey import Survey
    from hpcckpt.records.rundir import RunDir
    from hpcckpt.records.standing import Standings


@click.command()
@run_argument
@json_option
@click.pass_context
def status(context: click.Context, run_path: str, as_json: bool) -> None:
    """Tell what each job is doing, and why."""
    if study := open_study(run_path):
        from hpcckpt.cli.studies import show_study_status

        context.exit(show_study_status(study, as_json))
    context.exit(show_status(open_run(run_path), as_json))


def show_status(run: "RunDir", as_json: bool) -> int:
    """Returns the exit code, which is the one that `collect` would give."""
    from hpcckpt.jobs.survey import survey
    from hpcckpt.records.next_step import next_step, stuck_phase, what_holds_it

    history, standings, *_ = survey(run)
    verdict, errors, code = "NOT FINISHED", [], 3
    if history.launches or history.damaged or history.foreign or standings.finished:
        from hpcckpt.results.collect import collect

        report = collect(history, standings)
        verdict, errors, code = report.verdict, report.errors, report.exit_code
    if as_json:
        jobs = jobs_as_json(standings)
        echo_json({"format": FORMAT, "run_dir": str(run.path), "jobs": jobs, "verdict": verdict})
        return code

    rows = [[s.phase, s.job_id or "-", s.progress, s.detail] for s in standings]
    click.echo(text.table([["phase", "job", "state", ""], *rows]))
    for standing in standings:
        if standing.log and not standing.done:
            click.echo(f"Log of the {standing.phase}: {standing.log}")
    if standings.read.done:
        click.echo(f"The run is {verdict}" + (f": {errors[0].message}" if errors else "."))
    if standings.finished and (left := _left_on_disk(run)):
        click.echo(left)
    if stuck := stuck_phase(standings):
        click.echo(f"The {what_holds_it(stuck, run.path)}")
    elif command := next_step(history, standings).command:
        click.echo(f"Next: {command}")
    return code


def jobs_as_json(standings: "Standings") -> list[dict[str, str]]:
    return [
        {
            "phase": standing.phase,
            "job_id": standing.job_id,
            "state": standing.progress,
            "detail": standing.detail,
            "log": str(standing.log or ""),
        }
        for standing in standings
    ]


def _left_on_disk(run: "RunDir") -> str | None:
    folder = run.checkpoints
    count = len(folder.on_disk()) if run.owns_checkpoints and folder.is_ours() else 0
    if not count:
        return None
    return (
        f"Left on disk: {text.count(count, 'checkpoint')}, up to "
        f"{text.size(count * run.plan.write.padded_bytes)}, in {folder.path}. "
        f"To remove that: hpcckpt clean {shlex.quote(str(run.path))}"
    )


@click.command()
@run_argument
def cancel(run_path: str) -> None:
    """Cancel the jobs of a run, or of a study."""
    from hpcckpt.jobs.cancel import cancel as cancel_jobs

    _for_each_run(run_path, cancel_jobs)


def _for_each_run(path: str, act: Callable[["Survey", Callable[[str], None]], None]) -> None:
    """Of a study, the last goes first, so that none starts when the one before it is cancelled."""
    from hpcckpt.jobs.survey import survey, survey_all

    study = open_study(path)
    if not study:
        act(survey(open_run(path), even_if_complete=True), click.echo)
        return
    codes, surveys = [], survey_all([run for _, run in study.runs], even_if_complete=True)
    for (member, _), seen in reversed(list(zip(study.runs, surveys, strict=True))):
        lines: list[str] = []
        try:
            act(seen, lines.append)
        except Failure as error:
            lines.append(str(error))
            codes.append(error.exit_code)
        click.echo("\n".join(f"{member.name}: {line}" for line in lines))
    for problem in study.lost:
        click.echo(problem)
    sys.exit(max(codes, default=1 if study.lost else 0))


@click.command()
@run_argument
def clean(run_path: str) -> None:
    """Remove the checkpoints of a run, or of a study, and nothing else."""
    from hpcckpt.jobs.clean import clean as clean_run

    _for_each_run(run_path, clean_run)


@click.command("clean-after-read", hidden=True)
@run_argument
def clean_after_read(run_path: str) -> None:
    """Remove the checkpoints unless the read is worth repeating."""
    from hpcckpt.jobs.clean import check_owns_checkpoints, remove_checkpoints
    from hpcckpt.records.history import History
    from hpcckpt.results.collect import read_is_final
    from hpcckpt.storage.locks import exclusively

    run = open_run(run_path)
    check_owns_checkpoints(run)
    with exclusively(run.launch_lock) as free:
        if free and read_is_final(History.of(run)):
            click.echo(remove_checkpoints(run))
        else:
            path = run.checkpoints.path
            click.echo(f"The checkpoints stay in {path}, so that the read can be repeated.")


@click.command("avoid-writers", hidden=True)
@run_argument
def avoid_writers(run_path: str) -> None:
    """Keep the queued read job off the nodes that have just written."""
    from hpcckpt.jobs.avoid_writers import move_queued_read

    click.echo(f"hpcckpt: {move_queued_read(open_run(run_path))}")
