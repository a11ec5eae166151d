"""The run's own folder of checkpoints. Nothing is deleted unless the folder bears the run's id."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hpcckpt import text
from hpcckpt.errors import Failure
from hpcckpt.plan.plan import Plan
from hpcckpt.records.metadata import Checkpoint
from hpcckpt.storage.durable import write_atomically

MARK = "hpcckpt-run-id"


class CheckpointFolder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.path = Path(plan.settings.checkpoint_folder) / f"hpcckpt-{plan.run_id}"
        self.mark = self.path / MARK

    def variant(self, series: str, variant: int) -> Path:
        return self.path / series / f"{variant}-{self._plan.variants[variant].engine}"

    def checkpoint(self, series: str, checkpoint: Checkpoint) -> Path:
        return self.variant(series, checkpoint.variant) / f"step-{checkpoint.number}"

    def read_problem(self, series: str) -> str | None:
        """Why the series cannot be read, if it cannot."""
        if not self.is_ours():
            return f"the checkpoints are not in {self.path}"
        for variant in range(len(self._plan.variants)):
            wanted = [Checkpoint(variant, number) for number in self._plan.kept_checkpoints]
            if missing := self.missing(series, wanted):
                names = [self.checkpoint(series, checkpoint).name for checkpoint in missing]
                return (
                    f"only {len(wanted) - len(missing)} of {len(wanted)} checkpoints are in "
                    f"{self.variant(series, variant)}; missing: {text.some(names)}"
                )
        return None

    def missing(self, series: str, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        present: set[Path] = set()
        for folder in {self.variant(series, each.variant) for each in checkpoints}:
            with contextlib.suppress(FileNotFoundError):
                present.update(folder.iterdir())
        return [each for each in checkpoints if self.checkpoint(series, each) not in present]

    def on_disk(self) -> list[Path]:
        """Every checkpoint of every series, whole or not."""
        return [
            checkpoint
            for series in _real_folders(self.path)
            for variant in _real_folders(series)
            for checkpoint in _real_folders(variant)
        ]

    def is_ours(self) -> bool:
        try:
            marked = self.mark.read_bytes().strip() == self._plan.run_id.encode()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return marked and not self.path.is_symlink()

    def claim(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.path.mkdir()
        except FileExistsError:
            self._check_mark()
            return
        try:
            write_atomically(self.mark, f"{self._plan.run_id}\n".encode())
        except OSError:
            self.path.rmdir()  # Left unmarked, it would block the rerun.
            raise

    def remove_many(self, paths: Iterable[Path]) -> None:
        """Deletes files and folders inside this one, several at once, following no symlink."""
        paths = list(paths)
        if paths:
            self._check_mark()
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(self._remove, paths))

    def _remove(self, path: Path) -> None:
        if not path.parent.resolve().is_relative_to(self.path.resolve()):
            raise Failure(f"{path} leads out of {self.path}, so it is left alone.")
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
        else:
            shutil.rmtree(path, onerror=_raise_unless_gone)

    def remove_all(self) -> bool:
        """False if there was nothing to remove."""
        if not os.path.lexists(self.path):
            return False
        self._check_mark()
        self.remove_many(self.on_disk())
        # The mark goes last, so that an interrupted removal can be repeated.
        self.remove_many(set(self.path.iterdir()) - {self.mark})
        self.mark.unlink()
        self.path.rmdir()
        if self.path.parent == Path(self._plan.settings.run_dir) / "checkpoints":
            with contextlib.suppress(OSError):
                self.path.parent.rmdir()
        return True

    def _check_mark(self) -> None:
        if not self.is_ours():
            raise Failure(
                f"{self.path} does not bear this run's mark ({MARK}), so it is left alone. "
                "Move it away, or render a new run."
            )


def _real_folders(parent: Path) -> list[Path]:
    return [path for path in parent.iterdir() if path.is_dir() and not path.is_symlink()]


def _raise_unless_gone(function: object, path: str, raised: object) -> None:
    """A network file system may still list what another node has just deleted."""
    if not isinstance(sys.exception(), FileNotFoundError):
        raise
