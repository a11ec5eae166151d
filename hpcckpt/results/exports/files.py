"""Writes reports and pages under their usual names, and never over a file of the user's."""

import errno
import re
from pathlib import Path

from hpcckpt import text
from hpcckpt.storage.durable import write_atomically

_START_BYTES = 1024
# How each kind of file begins when hpcckpt has written it.
_OWN_START = {
    ".csv": rb"\Arun_id,valid,engine,variant,",
    ".html": rb"\A<!doctype html>.*<title>hpcckpt ",
    ".json": rb'\A\{\n  ("format": \d+,\n  )?"valid": (true|false),\n  "finished": ',
    ".md": rb"\A# hpcckpt: ",
    ".svg": rb"<dc:title>hpcckpt</dc:title>",
}


def write_report(path: Path, content: str | bytes, is_named: bool = False) -> None:
    """`is_named` says that the user has named the file, which may then be anything."""
    content = text.printable(content).encode() if isinstance(content, str) else content
    if is_named and path.exists() and not path.is_file():  # Such as /dev/null.
        path.write_bytes(content)
        return
    if not is_named and path.exists():
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
        if start and not re.search(_OWN_START[path.suffix], start, re.DOTALL):
            raise OSError(errno.EEXIST, "hpcckpt did not write the file of that name", str(path))
    write_atomically(path, content)


def write_reports(files: dict[Path, str], are_named: bool = False) -> list[str]:
    """Writes all that it can, and returns a sentence for each that it cannot."""
    problems = []
    for path, content in files.items():
        try:
            write_report(path, content, are_named)
        except OSError as error:
            problems.append(f"{path} was not written: {error.strerror}.")
    return problems
