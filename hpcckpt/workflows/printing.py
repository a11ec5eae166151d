"""Results go to stdout, and progress to stderr."""

from typing import TYPE_CHECKING

import click
import msgspec

from hpcckpt import text

if TYPE_CHECKING:
    from hpcckpt.workflows.output import Output


def say(message: str) -> None:
    click.echo(text.printable(message), err=True)


def echo(message: str) -> None:
    click.echo(text.printable(message))


def show(output: "Output", as_json: bool) -> int:
    """Returns the exit code."""
    echo(output.as_json().rstrip() if as_json else output.as_text())
    return output.exit_code


def echo_json(record: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(record)).decode())
