"""Results go to stdout, and progress to stderr."""

from typing import TYPE_CHECKING

import click
import msgspec

if TYPE_CHECKING:
    from hpcckpt.workflows.output import Output


def say(message: str) -> None:
    click.echo(message, err=True)


def show(output: "Output", as_json: bool) -> int:
    """Returns the exit code."""
    click.echo(output.as_json() if as_json else output.as_text(), nl=not as_json)
    return output.exit_code


def echo_json(record: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(record)).decode())
