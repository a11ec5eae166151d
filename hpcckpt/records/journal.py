"""A launch's steps.jsonl: a line for each step, so that recording one never rewrites the others."""

import os
from pathlib import Path

import msgspec

from hpcckpt.records.metadata import Step
from hpcckpt.records.stored import DamagedRecord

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
    """The steps whose lines are whole. The rest is being written, or was cut short."""
    try:
        # An NFS client, or a disk after a power cut, may show zeros for bytes that it lacks.
        content = path.read_bytes().partition(b"\0")[0]
        return _LINES.decode_lines(content[: content.rfind(b"\n") + 1])
    except FileNotFoundError:
        return []
    except OSError as error:
        raise DamagedRecord(f"{path} cannot be read ({error.strerror}).") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise DamagedRecord(f"{path} is damaged ({error}).") from None
