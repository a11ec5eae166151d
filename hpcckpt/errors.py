"""Errors that users see as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class Failure(Exception):
    """Something went wrong after work began."""

    exit_code = 1


class InputError(Failure):
    """Bad usage or input; nothing was submitted."""

    exit_code = 2


class Unfinished(Failure):
    """The work cannot go on yet, such as while a queue is full. Trying again later may succeed."""

    exit_code = 3


class NotChecked(Exception):
    """A check could not be made on this machine. It has neither passed nor failed."""


def needs_extra(what: str, extra: str) -> InputError:
    return InputError(
        f'{what} needs the extra `{extra}`. In a clone, type: pip install ".[{extra}]"'
    )


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is none of the known ones. It suggests the nearest."""
    names = sorted(known)
    message = f"unknown {kind} {name!r}."
    for nearest in difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.7):
        message += f" Did you mean {nearest!r}?"
    if len(names) <= 16:
        message += f" Known: {', '.join(names)}."
    return InputError(message)
