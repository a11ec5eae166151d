"""Reads the JSON files that we add to a tree."""

import errno
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def read_or_empty(file: Path, kind: type[T]) -> T:
    """A tree of stock Orbax's, or of an earlier release, does not have the file."""
    try:
        return msgspec.json.decode(file.read_bytes(), type=kind)
    except FileNotFoundError:
        return kind()
    except ValueError as error:
        raise OSError(errno.EIO, f"is damaged ({error})", str(file)) from None
