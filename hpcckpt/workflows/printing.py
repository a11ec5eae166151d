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
    click.echo(json.dumps(msgspec.to_builtins(record), indent=2))
