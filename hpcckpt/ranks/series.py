"""Rank 0's look at the checkpoint folder before any timing.

Each write launch that starts afresh begins a series of checkpoints under its own name, so no
file name is ever used twice and no node can hold a stale copy.
"""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.config.engines import ENGINES
from hpcckpt.errors import Failure
from hpcckpt.plan import estimates
from hpcckpt.plan.plan import Plan
from hpcckpt.records.folder import CheckpointFolder
from hpcckpt.records.metadata import Checkpoint, Metadata
from hpcckpt.records.rundir import Launch, RunDir
from hpcckpt.storage.mounts import Mount, lock_problem, mount_of


class Series(NamedTuple):
    name: str
    done: frozenset[tuple[str, int, int]] = frozenset()
    striping: str = ""
    superseded: frozenset[str] = frozenset()

    def kept(self, plan: Plan, variant: int) -> list[int]:
        """The checkpoints that should be on disk so far."""
        saved = sorted(number for kind, v, number in self.done if (kind, v) == ("save", variant))
        return saved[-len(plan.kept_checkpoints) :]


def open_for_writing(run: RunDir, launch: Launch, folder: CheckpointFolder) -> Series:
    plan = run.plan
    check_filesystem(plan, folder)
    folder.claim()
    if any(ENGINES[v.engine].uses_jax for v in plan.variants) and (
        problem := lock_problem(folder.path)
    ):
        raise Failure(problem)

    writes = [r for _, r in run.readable_records() if r.phase == "write" and r.series]
    resumed = _resumable(plan, folder, writes)
    series = resumed or Series(launch.name)
    superseded = set() if plan.settings.keep else {r.series for r in writes} - {series.name}
    free, needed = shutil.disk_usage(folder.path).free, estimates.disk(plan)
    if not resumed and free < needed:
        free += sum(_bytes_below(folder.path / name) for name in superseded)
        if free < needed:
            raise Failure(
                f"{folder.path.parent} has room for {text.size(free)}, and the checkpoints need "
                f"{text.size(needed)}. Make room, or use --keep-last or a smaller --size."
            )
    return series._replace(striping=_stripe(plan, folder), superseded=frozenset(superseded))


def clear_for_writing(plan: Plan, folder: CheckpointFolder, series: Series) -> None:
    """Deletes, so it comes after every refusal, and after the series is on record."""
    for name in series.superseded:
        folder.remove(folder.path / name)
    for variant in range(len(plan.variants)):
        wanted = {folder.checkpoint(series.name, variant, n) for n in series.kept(plan, variant)}
        folder.variant(series.name, variant).mkdir(parents=True, exist_ok=True)
        # A checkpoint that was cut short, or that has no timing on record, is written again.
        for leftover in set(folder.variant(series.name, variant).iterdir()) - wanted:
            folder.remove(leftover)


def first_lost(plan: Plan, folder: CheckpointFolder, series: Series) -> Checkpoint | None:
    """A checkpoint that an earlier launch committed, and that is no longer there."""
    for variant in range(len(plan.variants)):
        for number in series.kept(plan, variant):
            if folder.missing(series.name, variant, [number]):
                return Checkpoint(variant, number)
    return None


def _resumable(plan: Plan, folder: CheckpointFolder, writes: list[Metadata]) -> Series | None:
    if not writes or writes[-1].status != "stopped":
        return None
    name = writes[-1].series
    steps = (step for record in writes if record.series == name for step in record.steps)
    series = Series(name, frozenset((step.kind, step.variant, step.checkpoint) for step in steps))
    if not (folder.path / name).exists():  # `hpcckpt clean` has removed it.
        return None
    return series


def _bytes_below(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def open_for_reading(run: RunDir, folder: CheckpointFolder) -> Series:
    _, last = run.last_write() or (None, None)
    if last is None or last.status != "ok":
        state = "has left no readable record" if last is None else f"has status {last.status!r}"
        raise Failure(f"the write job did not finish (it {state}), so there is nothing to read.")
    if last.run_id != run.plan.run_id:
        raise Failure(f"the write record belongs to run {last.run_id}, not to this one.")
    check_filesystem(run.plan, folder)
    if problem := folder.read_problem(last.series):
        raise Failure(
            f"{problem}. A good read removes them unless the run has --keep; otherwise, is the "
            "folder shared between nodes? Run write.sh again."
        )
    return Series(last.series)


def check_filesystem(plan: Plan, folder: CheckpointFolder) -> Mount:
    mount, expected = mount_of(folder.path), plan.settings.expect_filesystem
    if expected and not mount.is_a(expected):
        raise Failure(
            f"{folder.path.parent} is on {mount.type} on {os.uname().nodename}, not on {expected}, "
            "so the run would measure the wrong storage. Did a mount fail?"
        )
    return mount


def _stripe(plan: Plan, folder: CheckpointFolder) -> str:
    """Sets the Lustre layout if asked to, and returns the layout in force."""
    count, size = plan.settings.stripe_count, plan.settings.stripe_size
    options = [*(["-c", str(count)] if count else []), *(["-S", str(size)] if size else [])]
    if not options and not mount_of(folder.path).is_a("lustre"):
        return ""
    try:
        if options:
            _lfs("setstripe", *options, str(folder.path))
        return " ".join(_lfs("getstripe", "-d", str(folder.path)).split())
    except (OSError, subprocess.CalledProcessError) as error:
        if not options:
            return ""
        reason = getattr(error, "stderr", None) or error
        raise Failure(f"lfs cannot stripe {folder.path}: {reason}. Is it on Lustre?") from None


def _lfs(*args: str) -> str:
    return subprocess.run(["lfs", *args], capture_output=True, text=True, check=True).stdout
