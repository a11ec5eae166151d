"""run, render, submit, tune and study."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import click
from msgspec.structs import replace

from hpcckpt.cli.help import SettingsCommand
from hpcckpt.cli.options import (
    json_option,
    open_folder,
    render_only_option,
    rendered_run_in,
    request_from,
    settings_options,
    skip_checks_option,
    wait_option,
)
from hpcckpt.cli.reporting import collect_and_exit
from hpcckpt.errors import InputError
from hpcckpt.workflows.printing import say, show

if TYPE_CHECKING:
    from hpcckpt.workflows.folders import Folder

_TUNING_DEFAULTS = {"checkpoints": 5, "train_step": "100ms"}


@click.command(cls=SettingsCommand)
@settings_options()
@json_option
@skip_checks_option
def run(as_json: bool, skip_checks: bool, **options: Any) -> None:
    """Write job, read job and collect, here and now."""
    from hpcckpt.workflows.rendering import render_run

    request = request_from(options, here=True)
    if not request.site.is_local:
        raise InputError(f"site {request.site.name} has a queue. Use hpcckpt submit --wait.")
    _submit(render_run(request, None, not skip_checks, False), as_json, wait=True)


@click.command(cls=SettingsCommand)
@settings_options()
def render(**options: Any) -> None:
    """Write the run directory and its scripts; submit nothing."""
    from hpcckpt.workflows.rendering import how_to_submit, render_run

    folder = render_run(request_from(options), None, check=False, wait=False)
    click.echo(how_to_submit(folder))


@click.command(cls=SettingsCommand)
@settings_options()
@wait_option
@json_option
@skip_checks_option
def submit(wait: bool, as_json: bool, skip_checks: bool, **options: Any) -> None:
    """Render, then queue the write job and the read job.

    `hpcckpt submit RUN` queues what is still missing of a rendered run, or of a study.
    """
    from hpcckpt.workflows.rendering import check_rendered, render_run

    if (path := rendered_run_in(options)) is not None:
        check_rendered(folder := open_folder(path), not skip_checks)
    else:
        folder = render_run(request_from(options), None, not skip_checks, wait)
    _submit(folder, as_json, wait, is_fresh=path is None)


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
    from hpcckpt.workflows.rendering import render_run

    request = request_from(options)
    unset = {name: value for name, value in _TUNING_DEFAULTS.items() if not request.stated(name)}
    if request.settings.time_budget:
        unset.pop("checkpoints", None)
    if request.settings.restore_from:  # It has no saves to train through.
        unset = {}
    check = not (skip_checks or render_only)
    request = request_from(options | unset)
    if request.maxtext and "train_step" in unset:
        request = request._replace(maxtext=replace(request.maxtext, has_real_step=False))
    folder = render_run(request, sweep, check, wait)
    _submit(folder, as_json, wait, render_only=render_only)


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
    from hpcckpt.workflows.rendering import render_study

    check = not (skip_checks or render_only)
    folder = render_study(lambda flags: request_from(options | flags), vary, check, wait)
    _submit(folder, as_json, wait, render_only=render_only)


def _submit(
    folder: "Folder", as_json: bool, wait: bool, is_fresh: bool = True, render_only: bool = False
) -> NoReturn:
    from hpcckpt.workflows import submitting
    from hpcckpt.workflows.rendering import how_to_submit
    from hpcckpt.workflows.status import status

    if render_only:
        click.echo(how_to_submit(folder))
        sys.exit(0)
    # Where a result follows, stdout is left to that.
    tell = say if as_json or wait or folder.is_local else click.echo
    submitted = submitting.submit(folder, wait, is_fresh, say, tell)
    if submitted.has_ended:
        say("Both phases have run, so nothing was submitted." if submitted.was_complete else "")
        collect_and_exit(folder, as_json, has_no_jobs=not submitted.was_complete)
    if submitted.was_complete:
        code = show(status(folder), as_json)
        tell("Nothing was submitted: both phases have run." if code else "Nothing is missing.")
        sys.exit(code)
    if as_json:
        show(status(folder), as_json)
    if submitted.unfinished:
        raise submitted.unfinished
    tell(f"Follow it:  {folder.command('status')}\nThen:       {folder.command('collect')}")
    sys.exit(1 if submitted.has_refusals else 0)
