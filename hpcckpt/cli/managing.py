"""status, cancel and clean, and what job scripts call when their ranks are done."""

import sys

import click

from hpcckpt.cli.options import json_option, open_folder, open_run, run_argument
from hpcckpt.workflows.printing import echo, show


@click.command()
@run_argument
@json_option
def status(run_path: str, as_json: bool) -> None:
    """Tell what each job is doing, and why."""
    from hpcckpt.workflows.status import status as status_of

    sys.exit(show(status_of(open_folder(run_path)), as_json))


@click.command()
@run_argument
def cancel(run_path: str) -> None:
    """Cancel the jobs of a run, or of a study."""
    from hpcckpt.jobs.cancel import cancel as cancel_jobs
    from hpcckpt.workflows.tidying import for_each_run

    sys.exit(for_each_run(open_folder(run_path), cancel_jobs, echo))


@click.command()
@run_argument
def clean(run_path: str) -> None:
    """Remove the checkpoints of a run, or of a study, and nothing else."""
    from hpcckpt.jobs.clean import clean as clean_run
    from hpcckpt.workflows.tidying import for_each_run

    sys.exit(for_each_run(open_folder(run_path), clean_run, echo))


@click.command("clean-after-read", hidden=True)
@run_argument
def clean_after_read(run_path: str) -> None:
    """Remove the checkpoints unless the read is worth repeating."""
    from hpcckpt.workflows import tidying

    echo(tidying.clean_after_read(open_run(run_path)))


@click.command("avoid-writers", hidden=True)
@run_argument
def avoid_writers(run_path: str) -> None:
    """Keep the queued read job off the nodes that have just written."""
    from hpcckpt.jobs.avoid_writers import move_queued_read

    echo(f"hpcckpt: {move_queued_read(open_run(run_path))}")
