"""study, and what submit, status and collect do with a study's folder."""

import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import click

from hpcckpt import text
from hpcckpt.cli.options import (
    SettingsCommand,
    echo_json,
    json_option,
    render_only_option,
    request_from,
    say,
    settings_options,
    skip_checks_option,
    wait_option,
    write_and_exit,
)
from hpcckpt.errors import InputError
from hpcckpt.plan.plan import FORMAT, Plan

if TYPE_CHECKING:
    from hpcckpt.plan.study import Member
    from hpcckpt.records.study import Study


@click.command(cls=SettingsCommand)
@click.option(
    "--vary",
    multiple=True,
    required=True,
    metavar="KEY=A,B",
    help="Values to try, such as nodes=1,2,4,8; repeat it for every combination.",
)
@settings_options()
@render_only_option
@wait_option
@json_option
@skip_checks_option
def study(
    vary: Sequence[str],
    render_only: bool,
    wait: bool,
    as_json: bool,
    skip_checks: bool,
    **options: Any,
) -> None:
    """Queue a run for each value, one after another, and find where the rate saturates."""
    from hpcckpt.jobs import study as jobs
    from hpcckpt.plan.cautions import cautions_for
    from hpcckpt.plan.study import plan_study
    from hpcckpt.records.study import BY_HAND_SCRIPT

    plan, plans = plan_study(lambda flags: request_from(options | flags), vary, attended=wait)
    if not (skip_checks or render_only):
        _check(plan.runs, plans)
    rendered = jobs.render_study(plan, plans)
    say(f"A study of {text.count(len(plans), 'run')}, in {rendered.path}:")
    say(text.table([[f"  {m.name}", p.workload] for m, p in zip(plan.runs, plans, strict=True)]))
    say(jobs.needs(plans))
    for note in dict.fromkeys(note for each in plans for note in each.notes):
        say(f"Note: {note}")
    for caution in dict.fromkeys(caution for each in plans for caution in cautions_for(each)):
        say(f"Warning: {caution}")
    if not render_only:
        submit_study(rendered, as_json, wait)
        return
    path = shlex.quote(str(rendered.path))
    script = shlex.quote(str(rendered.path / BY_HAND_SCRIPT))
    click.echo(
        f"Rendered {rendered.path}. To run it, type hpcckpt submit {path}, or:\n  bash {script}"
    )
    if any(each.queue and not each.queue.takes_two for each in plans):
        click.echo(
            "Its queue refuses a second job. By hand, submit each script once the last has ended."
        )
    click.echo(f"Then: hpcckpt collect {path}")


def check_unstarted(rendered: "Study") -> None:
    fresh = [(member, run.plan) for member, run in rendered.runs if not run.launches()]
    _check([member for member, _ in fresh], [plan for _, plan in fresh])


def _check(members: Sequence["Member"], plans: Sequence[Plan]) -> None:
    from hpcckpt.jobs.study import check_all

    for warning, names in check_all(members, plans).items():
        which = "" if len(names) == len(members) else f"{'; '.join(names)}: "
        say(f"Warning: {which}{warning}")


def submit_study(rendered: "Study", as_json: bool, wait: bool) -> None:
    from hpcckpt.jobs.study_queue import StudyQueue, how_to_go_on
    from hpcckpt.jobs.submit import Unfinished

    for problem in rendered.lost:
        say(f"Warning: {problem}")
    is_local = all(run.plan.site.is_local for _, run in rendered.runs)
    tell = say if as_json or wait or is_local else click.echo
    submitter, path = StudyQueue(rendered, tell), shlex.quote(str(rendered.path))
    if wait and not is_local:
        say(f"Waiting. Ctrl-C leaves the jobs queued; hpcckpt submit --wait {path} goes on.")
        submitter.wait()
    else:
        try:
            submitter.advance()
        except Unfinished as error:
            if as_json:
                show_study_status(rendered, as_json)
            raise Unfinished(f"{error}\n{how_to_go_on(rendered)}") from None
    if rendered.runs and len(submitter.refusals) == len(rendered.runs):
        raise InputError(f"nothing was submitted: {next(iter(submitter.refusals.values()))}")
    if wait or is_local:
        say("")
        collect_study_and_exit(rendered, as_json, final=True)
    if as_json:
        show_study_status(rendered, as_json)
    tell(f"Follow it:  hpcckpt status {path}\nThen:       hpcckpt collect {path}")
    sys.exit(1 if submitter.refusals else 0)


def show_study_status(rendered: "Study", as_json: bool) -> int:
    """Returns the exit code, which is the one that `collect` would give."""
    from hpcckpt.cli.managing import jobs_as_json
    from hpcckpt.jobs.survey import survey_all
    from hpcckpt.records.next_step import Action, next_step, next_step_of_study
    from hpcckpt.results.collect import collect
    from hpcckpt.results.study import study_report

    surveys = survey_all([run for _, run in rendered.runs])
    reports = [collect(each.history, each.standings) for each in surveys]
    whole = study_report(rendered, reports)
    runs = list(zip(rendered.runs, surveys, reports, strict=True))
    if as_json:
        entries = [
            {
                "run_dir": report.run_dir,
                "varied": member.varied,
                "jobs": jobs_as_json(standings),
                "verdict": report.verdict,
            }
            for (member, _), (_, standings, *_), report in runs
        ]
        echo_json(
            {"format": FORMAT, "run_dir": whole.run_dir, "runs": entries, "verdict": whole.verdict}
        )
        return whole.exit_code

    rows = [["run", "write", "read", "verdict", ""]]
    for (member, _), (_, standings, *_), report in runs:
        detail = next((each.detail for each in standings if each.detail), "")
        rows.append([member.name, *(each.progress for each in standings), report.verdict, detail])
    click.echo("\n".join([text.table(rows), *rendered.lost]))
    steps = [next_step(each.history, each.standings) for each in surveys]
    for (member, _), step in zip(rendered.runs, steps, strict=True):
        if step.action is Action.NEW_RUN:
            instead = step.command and f" In its place: {step.command}"
            click.echo(f"{member.name} cannot become valid.{instead}")
    if command := next_step_of_study(rendered.path, steps).command:
        click.echo(f"Next: {command}")
    return whole.exit_code


def collect_study_and_exit(
    rendered: "Study", as_json: bool, final: bool = False, mtbf: int = 0
) -> NoReturn:
    """With `final`, no job is left, so a run that is not finished has failed."""
    from hpcckpt.jobs.survey import survey_all
    from hpcckpt.records.stored import encode
    from hpcckpt.results.collect import collect, report_files
    from hpcckpt.results.document.html import as_html
    from hpcckpt.results.document.terminal import as_text
    from hpcckpt.results.exports.csv import as_csv
    from hpcckpt.results.overlap import mark_overlaps
    from hpcckpt.results.pages.study import document
    from hpcckpt.results.study import study_report

    surveys = survey_all([run for _, run in rendered.runs])
    reports = [collect(each.history, each.standings, mtbf) for each in surveys]
    for report in reports:
        report.finished = report.finished or final
    mark_overlaps([(report, each.history) for report, each in zip(reports, surveys, strict=True)])
    whole = study_report(rendered, reports)
    overview = document(whole, reports)
    if as_json:
        echo_json(whole)
    else:
        click.echo(as_text(overview))
    files = {
        rendered.path / "report.json": encode(whole),
        rendered.path / "report.csv": as_csv(*reports).encode(),
        rendered.path / "report.html": as_html(overview).encode(),
    }
    for report in reports:
        files |= report_files(report) if report.finished else {}
    where = f"{rendered.path}/report.html (also .json, .csv), and one in each run's folder"
    write_and_exit(files, where, as_json, whole.exit_code)
