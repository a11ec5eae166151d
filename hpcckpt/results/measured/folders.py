"""Finds every run below a folder, and what is left of those that cannot be opened."""

import contextlib
import os
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from hpcckpt.errors import Failure, InputError
from hpcckpt.records.checkpoint_folder import MARK
from hpcckpt.records.launch import Launch
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.study import STUDY_FILE, Study, is_study

# Two of these make a folder a run, also one that has lost its plan.
_PARTS_OF_A_RUN = {"plan.json", "record.sh", "logs", "invocations"}


class Unreadable(NamedTuple):
    """A run, a study, or a folder that may hold either."""

    path: str
    problem: str
    last_start: datetime | None  # Of the launches whose records are left.
    changed_at: float


def unreadable(path: Path, problem: str) -> Unreadable:
    starts = []
    with contextlib.suppress(OSError, Failure):
        launches = [*path.glob("invocations/*"), *path.glob("*/invocations/*")]
        starts = [Launch(each).load().invocation_start_time for each in launches]
    return Unreadable(str(path), problem, max(starts, default=None), path.stat().st_mtime)


def runs_below(top: Path) -> tuple[list[RunDir], list[Unreadable]]:
    """A link to a run or a study counts, once. Other links may lead anywhere, so they do not."""
    runs, problems, seen = [], {}, set()

    def note(error: OSError) -> None:
        if os.path.basename(error.filename) != "lost+found":
            problems[error.filename] = f"{error.filename}: {error.strerror}."

    for name, below, files in os.walk(top, onerror=note, followlinks=True):
        if (real := os.path.realpath(name)) in seen:
            below.clear()
            continue
        seen.add(real)
        try:
            if len(_PARTS_OF_A_RUN & {*files, *below}) > 1:
                below.clear()
                runs.append(RunDir.open(name))
            elif MARK in files:  # Checkpoints, which may be millions of files.
                below.clear()
            elif os.path.islink(name) and name != str(top) and not is_study(name):
                below.clear()
                seen.remove(real)  # It may still be reached by its own name.
            elif STUDY_FILE in files and (lost := Study.open(name).lost):
                problems[name] = " ".join(lost)
        except Failure as error:
            problems[name] = str(error)
        below.sort(key=lambda each: Path(name, each).is_symlink())  # A run keeps its own name.
    if not (runs or problems):
        raise InputError(f"{top} holds no run. Give a folder that has run directories below it.")
    return runs, [unreadable(Path(name), problem) for name, problem in problems.items()]
