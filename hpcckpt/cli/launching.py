"""run, render, submit and tune."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpcckpt import text
from hpcckpt.cli import studies
from hpcckpt.cli.options import (
    SettingsCommand,
    given_flags,
    json_option,
    open_run,
    open_study,
    render_only_option,
    request_from,
    say,
    settings_options,
    skip_checks_option,
    wait_option,
)
from hpcckpt.cli.reporting import collect_and_exit
from hpcckpt.config.maxtext_files import is_yaml
from hpcckpt.config.sources import Request
from hpcckpt.errors import InputError

if TYPE_CHECKING:
    from hpcckpt.records.rundir import RunDir

_TUNING_DEFAULTS = {"checkpoints": 5, "train_step": "100ms"}


@click.command(cls=SettingsCommand)
@settings_options()
@json_option
@skip_checks_option
def run(as_json: bool, skip_checks: bool, **options: Any) -> None:
    """Write job, read job and collect, here and now."""
    request = request_from(options, here=True)
    if not request.site.is_local:
        raise InputError(f"site {request.site.name} has a queue. Use hpcckpt submit --wait.")
    _launch(_render(request, None, check=not skip_checks), as_json, wait=True, fresh=True)


@click.command(cls=SettingsCommand)
@settings_options()
def render(**options: Any) -> None:
    """Write the run directory and its scripts; submit nothing."""
    _print_lines_to_type(_render(request_from(options), None, check=False))


@click.command(cls=SettingsCommand)
@settings_options()
@wait_option
@json_option
@skip_checks_option
def submit(wait: bool, as_json: bool, skip_checks: bool, **options: Any) -> None:
    """Render, then queue the write job and the read job.

    `hpcckpt submit RUN` queues what is still missing of a rendered run, or of a study.
    """
    from hpcckpt.jobs.study_queue import check_may_go_alone

    path = rendered_run_in(options)
    if path is None:
        rendered = _render(request_from(options), None, check=not skip_checks, wait=wait)
        _launch(rendered, as_json, wait, fresh=True)
        return
    if study := open_study(path):
        if not skip_checks:
            studies.check_unstarted(study)
        studies.submit_study(study, as_json, wait)
        return
    rendered = open_run(path)
    check_may_go_alone(rendered)
    if not skip_checks and not rendered.launches():
        _check(rendered)
    _say_cautions(rendered)
    _launch(rendered, as_json, wait, fresh=False)


@click.command(cls=SettingsCommand)
@click.option(
    "--sweep",
    multiple=True,
    metavar="KEY=A,B",
    help="Values to try; repeat it for every combination. Else one change at a time.",
)
@settings_options()
@render_only_option
@wait_option
@json_option
@skip_checks_option
def tune(
    sweep: Sequence[str],
    render_only: bool,
    wait: bool,
    as_json: bool,
    skip_checks: bool,
    **options: Any,
) -> None:
    """Sweep Orbax's settings in one pair of jobs, and rank them by the training time lost."""
    request = request_from(options)
    unset = {name: value for name, value in _TUNING_DEFAULTS.items() if not request.chosen(name)}
    request = request_from(options | unset)
    rendered = _render(request, sweep, check=not (skip_checks or render_only), wait=wait)
    if render_only:
        _print_lines_to_type(rendered)
    else:
        _launch(rendered, as_json, wait, fresh=True)


def rendered_run_in(options: dict[str, Any]) -> str | None:
    """The folder of a run or a study, if the command was given one in place of settings."""
    words: Sequence[str] = options["assignments"]
    if not words or (("=" in words[0] or is_yaml(words[0])) and not Path(words[0]).is_dir()):
        return None
    if words[1:] or given_flags(options) or options["config"]:
        raise InputError("a rendered run keeps its settings. Give RUN alone, or settings alone.")
    return words[0]


def _render(
    request: Request, sweep: Sequence[str] | None, check: bool, wait: bool = False
) -> "RunDir":
    from hpcckpt.jobs.render import render as write_run
    from hpcckpt.plan import estimates
    from hpcckpt.plan.build import build_plan, queue_if_attended
    from hpcckpt.records.rundir import RunDir

    plan = build_plan(request, sweep, attended=wait)
    settings = plan.settings
    if check:
        _check(RunDir(Path(settings.run_dir), plan))
    rendered = write_run(plan)
    say(f"Run {plan.run_id}: {plan.workload}")
    if len(plan.variants) > 1:
        say(f"{len(plan.variants)} variants: {'; '.join(v.name for v in plan.variants)}")
    needs = f"Needs up to {text.size(estimates.disk(plan))} in {settings.checkpoint_folder}"
    if not plan.site.is_local:
        needs += f"; walltime {text.clock(settings.walltime)}"
        needs += f" in queue {settings.queue}" if settings.queue else ""
    elif plan.tuning:
        needs += f", and at worst {text.duration(estimates.job_seconds(plan))} a job"
    say(needs)
    for note in plan.notes:
        say(f"Note: {note}")
    if preferred := queue_if_attended(plan, request):
        say(f"Note: with --wait it would go to queue {preferred}, which takes one job at a time.")
    _say_cautions(rendered)
    return rendered


def _say_cautions(rendered: "RunDir") -> None:
    from hpcckpt.plan.cautions import cautions_for

    for caution in cautions_for(rendered.plan):
        say(f"Warning: {caution}")


def _check(rendered: "RunDir") -> None:
    from hpcckpt.jobs import preflight

    for warning in preflight.Checks(rendered).before_submitting():
        say(f"Warning: {warning}")


def _print_lines_to_type(rendered: "RunDir") -> None:
    from hpcckpt.jobs.submit import lines_to_type

    queue, path = rendered.plan.queue, shlex.quote(str(rendered.path))
    lines = "".join(f"  {line}\n" for line in lines_to_type(rendered))
    click.echo(
        f"Rendered {rendered.path}. To run it, type hpcckpt submit {path}, or:\n{lines}", nl=False
    )
    if queue and not queue.takes_two and not rendered.plan.settings.one_job:
        click.echo(
            f"Queue {queue.target} refuses a second job: submit read.sh once the write has "
            "ended, with no dependency."
        )
    click.echo(f"Then: hpcckpt collect {path}")


def _launch(rendered: "RunDir", as_json: bool, wait: bool, fresh: bool) -> None:
    from hpcckpt.cli.managing import show_status
    from hpcckpt.jobs import submit as jobs
    from hpcckpt.jobs import waiting
    from hpcckpt.jobs.render import discard
    from hpcckpt.schedulers.base import Refused

    local, path = rendered.plan.site.is_local, shlex.quote(str(rendered.path))
    tell = say if as_json or wait or local else click.echo
    unfinished, was_missing = None, True
    seen = jobs.before_any_job(rendered) if fresh else None
    if wait and not (fresh or local):
        seen = waiting.until_states_are_known(rendered, say)
    try:
        was_missing = jobs.Submission(rendered, tell).queue_missing(seen)
    except Refused as refusal:
        if refusal.may_have_queued:
            raise jobs.Unfinished(
                f"it is not known whether the job was queued: {refusal}. The scheduler lists none "
                f"yet. Look again with hpcckpt status {path}; if it has none, submit that folder."
            ) from None
        if fresh:
            discard(rendered)
        raise InputError(f"the scheduler refused the job: {refusal}") from None
    except jobs.Unfinished as error:
        unfinished = error

    if not was_missing:
        if wait or local:
            say("Both phases have run, so nothing was submitted.")
            collect_and_exit(rendered, as_json)
        code = show_status(rendered, as_json)
        tell("Nothing was submitted: both phases have run." if code else "Nothing is missing.")
        sys.exit(code)
    if wait and not local:
        say(f"Waiting. Ctrl-C leaves the jobs queued; hpcckpt submit --wait {path} goes on.")
        waiting.wait(rendered, say, read_is_queued=unfinished is None)
        collect_and_exit(rendered, as_json, final=True)
    if as_json and not local:
        show_status(rendered, as_json=True)
    if unfinished:
        raise unfinished
    if local:
        say("")
        collect_and_exit(rendered, as_json, final=True)
    tell(f"Follow it:  hpcckpt status {path}\nThen:       hpcckpt collect {path}")
