"""Reads the JSON files that we add to a tree."""

import errno
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def read_or_empty(file: Path, kind: type[T]) -> T:
    """Gives an empty value for a tree without the file, as stock Orbax's and older ones are."""
    try:
        return msgspec.json.decode(file.read_bytes(), type=kind)
    except FileNotFoundError:
        return kind()
    except ValueError as error:
        raise OSError(errno.EIO, f"is damaged ({error})", str(file)) from None
