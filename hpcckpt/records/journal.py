"""A launch's steps.jsonl: a line for each step, so that recording one never rewrites the others."""

import contextlib
import os
from pathlib import Path

import msgspec

from hpcckpt.records.metadata import Step
from hpcckpt.records.stored import reading

_LINES = msgspec.json.Decoder(Step)


def append(path: Path, step: Step) -> None:
    try:
        with path.open("ab") as file:
            file.write(msgspec.json.encode(step) + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def read(path: Path) -> list[Step]:
    """The steps whose lines are whole. A partial last line is being written, or was cut short."""
    with reading(path), contextlib.suppress(FileNotFoundError):
        # An NFS client, or a disk after a power cut, may show zeros for bytes that it lacks.
        content = path.read_bytes().partition(b"\0")[0]
        return _LINES.decode_lines(content[: content.rfind(b"\n") + 1])
    return []
