"""Errors that users see as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class Failure(Exception):
    """Something went wrong after work began."""

    exit_code = 1


class InputError(Failure):
    """Bad usage or input; nothing was submitted."""

    exit_code = 2


def needs_extra(what: str, extra: str) -> InputError:
    return InputError(
        f'{what} needs the extra `{extra}`. In a clone, type: pip install ".[{extra}]"'
    )


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    names = sorted(known)
    message = f"unknown {kind} {name!r}."
    for nearest in difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.7):
        message += f" Did you mean {nearest!r}?"
    if len(names) <= 16:
        message += f" Known: {', '.join(names)}."
    return InputError(message)
