"""Finds the invocations below a folder, and sorts them into runs: a write and its read."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from hpcckpt.errors import InputError
from hpcckpt.results.measured.mlperf import files
from hpcckpt.results.measured.mlperf.invocation import Invocation, read_invocation

# What else a submitter's folder holds.
_NOT_CHECKPOINTING = ("training", "vector_database", "kv_cache", "code", "code-*", ".git")


@dataclass
class Run:
    folder: Path  # It holds the invocations' folders, and perhaps those of other runs.
    invocations: list[Invocation] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)

    @property
    def has_read(self) -> bool:
        return any(each.launch.reads for each in self.invocations)


def find_runs(top: Path) -> list[Run]:
    if (top / "plan.json").exists():
        raise InputError(f"{top} is a run of hpcckpt. Use hpcckpt collect.")
    by_parent: dict[Path, list[Path]] = {}
    for folder in sorted(_invocation_folders(top)):
        by_parent.setdefault(folder if folder == top else folder.parent, []).append(folder)
    if not by_parent:
        raise InputError(
            f"{top} holds no MLPerf results of checkpointing. Give a submitter's folder, or one "
            "below it such as .../checkpointing/llama3-8b."
        )
    return [run for parent, folders in by_parent.items() for run in _runs_in(parent, folders)]


def _invocation_folders(top: Path) -> Iterator[Path]:
    for name, below, file_names in os.walk(top, onerror=_refuse):
        folder = Path(name)
        if "plan.json" in file_names:  # A run of hpcckpt, which has metadata files too.
            below.clear()
            continue
        below[:] = [each for each in below if not any(map(Path(each).match, _NOT_CHECKPOINTING))]
        has_records = files.SUMMARY in file_names or any(folder.glob(files.METADATA))
        if has_records and not files.is_other_work(folder):
            yield folder


def _refuse(error: OSError) -> NoReturn:
    """A verdict on the rest would pass for one on the whole."""
    raise InputError(
        f"{error.filename} cannot be listed: {error.strerror}. Give a folder that you can read."
    )


def _runs_in(parent: Path, folders: list[Path]) -> list[Run]:
    invocations, damaged = [], []
    for folder in folders:
        try:
            invocations.append(read_invocation(folder))
        except files.DamagedFileError as error:
            damaged.append(f"{error}.")
    runs: list[Run] = []
    for invocation in _in_time_order(invocations):
        if not (run := _run_continued_by(invocation, runs)):
            runs.append(run := Run(parent))
        run.invocations.append(invocation)
    if damaged:
        if len(runs) != 1:  # Nothing says whose they are, so they are shown apart.
            runs.append(Run(parent))
        runs[-1].damaged = damaged
    return runs


def _in_time_order(invocations: list[Invocation]) -> list[Invocation]:
    """Folders are named by their time, but submitters rename them."""
    starts = {each: start for each in invocations if (start := each.launch.start_time)}
    if len(starts) < len(invocations):
        return invocations
    return sorted(invocations, key=starts.__getitem__)


def _run_continued_by(invocation: Invocation, runs: list[Run]) -> Run | None:
    """A write after a read begins a new run; a read belongs to the last write of its files."""
    same = [run for run in runs if run.invocations[0].checkpoints == invocation.checkpoints]
    if invocation.launch.writes:
        return same[-1] if same and not same[-1].has_read else None
    if same:
        return same[-1]
    # It read files that nothing here wrote, in place of those of a write that waits for a read.
    return runs[-1] if runs and not runs[-1].has_read else None
