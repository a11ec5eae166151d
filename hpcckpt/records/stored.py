"""Encodes records as JSON, and reads them back with a check of their format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from hpcckpt.errors import Failure, InputError
from hpcckpt.plan.plan import FORMAT

T = TypeVar("T")


class DamagedRecord(Failure):
    """A file of a run directory cannot be read or parsed."""


class _Stamp(msgspec.Struct):
    format: int


def encode(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def decode(path: Path, kind: type[T]) -> T:
    with reading(path):
        content = path.read_bytes()
        if (found := msgspec.json.decode(content, type=_Stamp).format) > FORMAT:
            raise InputError(
                f"{path} has format {found}, and this hpcckpt reads up to {FORMAT}. Upgrade it."
            )
        return msgspec.json.decode(content, type=kind)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any failure to read or parse this file into a DamagedRecord."""
    try:
        yield
    except OSError as error:
        raise DamagedRecord(f"{path} cannot be read ({error.strerror}).") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DamagedRecord(f"{path} is damaged ({error}).") from None
