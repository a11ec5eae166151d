"""The commands that render, queue, follow and cancel jobs."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import click
from msgspec.structs import replace

from hpcckpt.cli.help import SettingsCommand
from hpcckpt.cli.options import (
    json_option,
    open_folder,
    open_run,
    rendered_run_in,
    request_from,
    run_argument,
    settings_options,
)
from hpcckpt.errors import InputError
from hpcckpt.workflows.printing import echo, say

if TYPE_CHECKING:
    from hpcckpt.workflows.folders import Folder

_TUNING_DEFAULTS = {"checkpoints": 5, "train_step": "100ms"}
_wait = click.option("--wait", is_flag=True, help="Wait for the jobs to end, then collect.")
_skip_checks = click.option("--skip-checks", is_flag=True, help="Skip the checks of this machine.")
_render_only = click.option("--render-only", is_flag=True, help="Write the scripts; queue nothing.")


@click.command(cls=SettingsCommand)
@settings_options()
@json_option
@_skip_checks
def run(as_json: bool, skip_checks: bool, **options: Any) -> None:
    """Write and read checkpoints on this machine, and report."""
    from hpcckpt.workflows import rendering, submitting

    request = request_from(options, here=True)
    if not request.site.is_local:
        raise InputError(f"site {request.site.name} has a queue. Use hpcckpt submit --wait.")
    folder = rendering.render_run(request, sweep=None, check=not skip_checks, wait=False)
    sys.exit(submitting.submit(folder, as_json, wait=True))


@click.command(cls=SettingsCommand)
@settings_options()
def render(**options: Any) -> None:
    """Write a run directory with its job scripts, and queue nothing."""
    from hpcckpt.workflows import rendering

    folder = rendering.render_run(request_from(options), sweep=None, check=False, wait=False)
    echo(rendering.how_to_submit(folder))


@click.command(cls=SettingsCommand)
@settings_options()
@_wait
@json_option
@_skip_checks
def submit(wait: bool, as_json: bool, skip_checks: bool, **options: Any) -> None:
    """Queue a write job and a read job.

    `hpcckpt submit RUN` queues what is still missing of a rendered run, or of a study.
    """
    from hpcckpt.workflows import rendering, submitting

    if (path := rendered_run_in(options)) is not None:
        rendering.check_rendered(folder := open_folder(path), not skip_checks)
    else:
        folder = rendering.render_run(request_from(options), None, not skip_checks, wait)
    sys.exit(submitting.submit(folder, as_json, wait, is_new=path is None))


@click.command(cls=SettingsCommand)
@click.option(
    "--sweep",
    multiple=True,
    metavar="KEY=A,B",
    help="Values to try; repeat it to try every combination. By default, one change at a time.",
)
@settings_options()
@_render_only
@_wait
@json_option
@_skip_checks
def tune(sweep: Sequence[str], **options: Any) -> None:
    """Rank Orbax's settings by the training time that they lose."""
    from hpcckpt.workflows.rendering import render_run

    request = request_from(options)
    unset = {name: value for name, value in _TUNING_DEFAULTS.items() if not request.stated(name)}
    if request.settings.time_budget:
        unset.pop("checkpoints", None)
    if request.settings.restore_from:  # It has no saves to train through.
        unset = {}
    request = request_from(options | unset)
    if request.maxtext and "train_step" in unset:
        request = request._replace(maxtext=replace(request.maxtext, has_real_step=False))
    _render_and_submit(partial(render_run, request, sweep), **options)


@click.command(cls=SettingsCommand)
@click.option(
    "--vary",
    multiple=True,
    required=True,
    metavar="KEY=A,B",
    help="Values to try, such as nodes=1,2,4,8; repeat it to try every combination.",
)
@settings_options()
@_render_only
@_wait
@json_option
@_skip_checks
def study(vary: Sequence[str], **options: Any) -> None:
    """Queue a run for each value of a setting, such as nodes."""
    from hpcckpt.workflows.rendering import render_study

    render = partial(render_study, lambda flags: request_from(options | flags), vary)
    _render_and_submit(render, **options)


def _render_and_submit(
    render: Callable[..., "Folder"],
    render_only: bool,
    skip_checks: bool,
    wait: bool,
    as_json: bool,
    **_: Any,
) -> NoReturn:
    from hpcckpt.workflows import rendering, status, submitting

    folder = render(check=not (skip_checks or render_only), wait=wait)
    if not render_only:
        sys.exit(submitting.submit(folder, as_json, wait))
    if as_json:
        say(rendering.how_to_submit(folder))
        status.status(folder, as_json)
    else:
        echo(rendering.how_to_submit(folder))
    sys.exit(0)


@click.command()
@run_argument
@json_option
def status(run_path: str, as_json: bool) -> None:
    """Show what each job is doing, and what to do next."""
    from hpcckpt.workflows.status import status as show_status

    sys.exit(show_status(open_folder(run_path), as_json))


@click.command()
@run_argument
def cancel(run_path: str) -> None:
    """Cancel the jobs of a run or a study."""
    from hpcckpt.jobs.cancel import cancel as cancel_run
    from hpcckpt.workflows.cancel_and_clean import for_each_run

    sys.exit(for_each_run(open_folder(run_path), cancel_run))


@click.command()
@run_argument
def clean(run_path: str) -> None:
    """Remove the checkpoints of a run or a study, and nothing else."""
    from hpcckpt.jobs.clean import clean as clean_run
    from hpcckpt.workflows.cancel_and_clean import for_each_run

    sys.exit(for_each_run(open_folder(run_path), clean_run))


# Job scripts call the next two, also those of earlier releases. So their names must not change.


@click.command("clean-after-read", hidden=True)
@run_argument
def clean_after_read(run_path: str) -> None:
    """Remove the checkpoints unless the read is worth repeating."""
    from hpcckpt.workflows import cancel_and_clean

    cancel_and_clean.clean_after_read(open_run(run_path))


@click.command("avoid-writers", hidden=True)
@run_argument
def avoid_writers(run_path: str) -> None:
    """Keep the queued read job off the nodes that have just written."""
    from hpcckpt.jobs.avoid_writers import move_queued_read

    echo(f"hpcckpt: {move_queued_read(open_run(run_path))}")


COMMANDS = (
    run,
    render,
    submit,
    tune,
    study,
    status,
    cancel,
    clean,
    clean_after_read,
    avoid_writers,
)
