"""The terminal. Results go to stdout, and progress and warnings to stderr."""

import json

import click
import msgspec

from hpcckpt import text


def say(message: str) -> None:
    click.echo(text.printable(message), err=True)


def echo(message: str) -> None:
    click.echo(text.printable(message))


def echo_json(record: object) -> None:
    """msgspec's own encoder would refuse a path that is not UTF-8."""
    click.echo(json.dumps(msgspec.to_builtins(record), indent=2))
