"""A run's folder of checkpoints. Only what the run itself wrote is ever deleted from it.

A marker file holds the run's id. A checkpoint is recognised by its name, and its files by a list
that lies beside it. A checkpoint whose save was cut short has no list, and is deleted whole.
"""

import contextlib
import errno
import functools
import os
import re
import stat
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hpcckpt import text
from hpcckpt.errors import Failure
from hpcckpt.plan.plan import Plan, Source
from hpcckpt.records.metadata import Checkpoint
from hpcckpt.storage import permissions
from hpcckpt.storage.durable import write_atomically
from hpcckpt.workload.orbax_checkpoints import TREE_METADATA

MARK = "hpcckpt-run-id"
_SERIES = re.compile(r"\d+-write")
# The engines give a checkpoint one of these suffixes until they commit it.
_CHECKPOINT = re.compile(r"step-(\d+)(\.incomplete|\.orbax-checkpoint-tmp[-\d]*)?")
_FILE_LIST = re.compile(r"\.step-(\d+)\.files")
_NUMBER = re.compile(r"[0-9a-f]{32}|\d+")


def name_pattern(path: str | Path, checkpoint: Path) -> str:
    """A file's path in its checkpoint, with # for each number, which keeps a list of them short."""
    return _NUMBER.sub("#", str(path)[len(str(checkpoint)) + 1 :])


class CheckpointFolder:
    def __init__(self, plan: Plan, run_dir: Path | None = None) -> None:
        """Give `run_dir` if the run directory was moved, since checkpoints in it moved too."""
        self._plan = plan
        parent, rendered_in = Path(plan.settings.checkpoint_folder), Path(plan.settings.run_dir)
        self._has_default_parent = parent == rendered_in / "checkpoints"
        if run_dir and parent.is_relative_to(rendered_in):
            parent = run_dir / parent.relative_to(rendered_in)
        self.path = parent / f"hpcckpt-{plan.run_id}"
        self.mark = self.path / MARK

    def variant(self, series: str, variant: int) -> Path:
        return _variant_folder(self.path / series, variant, self._plan.variants[variant].engine)

    def checkpoint(self, series: str, checkpoint: Checkpoint) -> Path:
        return _step_folder(self.variant(series, checkpoint.variant), checkpoint.number)

    def read_problem(self, series: str, numbers: range) -> str | None:
        """Why these checkpoints of the series cannot be read, if they cannot."""
        if not self.is_ours():
            return f"the checkpoints are not in {self.path}"
        for variant in range(len(self._plan.variants)):
            wanted = [Checkpoint(variant, number) for number in numbers]
            if missing := self.missing(series, wanted):
                names = [self.checkpoint(series, checkpoint).name for checkpoint in missing]
                return (
                    f"only {len(wanted) - len(missing)} of {len(wanted)} checkpoints are in "
                    f"{self.variant(series, variant)}; missing: {text.some(names)}"
                )
        return None

    def missing(self, series: str, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        present = _entries_of({self.variant(series, each.variant) for each in checkpoints})
        return [each for each in checkpoints if self.checkpoint(series, each) not in present]

    def on_disk(self, series: str | None = None) -> list[Path]:
        """The run's checkpoints, whole or not: those of one series, or else all."""
        highest = {folder: self._highest_number(folder) for folder in self._variant_folders(series)}
        return [
            checkpoint
            for variant in highest
            for checkpoint in _real_folders(variant)
            if (named := _CHECKPOINT.fullmatch(checkpoint.name))
            and int(named[1]) <= highest[variant]
        ]

    def _highest_number(self, variant: Path) -> int:
        """The highest checkpoint number that the run can have written."""
        if not self._plan.settings.time_budget:
            return self._plan.settings.checkpoints
        # The checkpoint after the last one with a list may have been cut short.
        lists = filter(None, map(_FILE_LIST.fullmatch, os.listdir(variant)))
        return 1 + max((int(named[1]) for named in lists), default=0)

    def _series_folders(self, series: str | None) -> list[Path]:
        found = [path for path in _real_folders(self.path) if _SERIES.fullmatch(path.name)]
        return [path for path in found if series in (None, path.name)]

    def _variant_folders(self, series: str | None) -> list[Path]:
        return [
            path
            for folder in self._series_folders(series)
            for path in _real_folders(folder)
            if any(path == self.variant(folder.name, n) for n in range(len(self._plan.variants)))
        ]

    def list_files(self, checkpoint: Path, patterns: Iterable[str]) -> None:
        """Notes what a save has written, so that files which are put there later are spared."""
        write_atomically(_file_list(checkpoint), "\n".join(sorted(patterns)).encode())

    def is_ours(self) -> bool:
        return _has_run_id(self.mark, self._plan.run_id) and not self.path.is_symlink()

    def claim(self) -> None:
        """Makes the folder and its marker, or checks the marker of one that exists."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.path.mkdir(0o755)
        except FileExistsError:
            self._check_mark()
            return
        with contextlib.suppress(OSError):  # An inherited default ACL would override the umask.
            os.removexattr(self.path, "system.posix_acl_default")
            self.path.chmod(self.path.stat().st_mode & ~permissions.umask())
        try:
            write_atomically(self.mark, f"{self._plan.run_id}\n".encode())
        except OSError:
            self.path.rmdir()  # Left unmarked, it would block the rerun.
            raise

    def remove_many(self, paths: Iterable[Path]) -> None:
        """Deletes checkpoints, or parts of them, several at once. It follows no symlink."""
        paths = list(paths)
        if paths:
            self._check_mark()
            patterns_of = functools.cache(_listed_patterns)
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda path: self._remove(path, patterns_of), paths))

    def _remove(self, path: Path, patterns_of: Callable[[Path], set[str] | None]) -> None:
        if not path.parent.resolve().is_relative_to(self.path.resolve()):
            raise Failure(f"{path} leads out of {self.path}, so it is left alone.")
        checkpoint = self.path.joinpath(*path.relative_to(self.path).parts[:3])
        patterns = patterns_of(checkpoint)
        _remove_files(
            str(path), lambda file: patterns is None or name_pattern(file, checkpoint) in patterns
        )
        if path == checkpoint and not os.path.lexists(path):
            _file_list(checkpoint).unlink(missing_ok=True)

    def remove_empty_folders(self, series: str | None = None) -> None:
        variants = self._variant_folders(series)
        for file_list in [path for folder in variants for path in folder.glob(".step-*.files")]:
            if not os.path.lexists(file_list.with_name(file_list.stem[1:])):  # Removed by hand.
                file_list.unlink()
        for folder in variants + self._series_folders(series):
            _remove_if_empty(folder)

    def remove_all(self) -> list[Path]:
        """Removes all that the run wrote. Returns the paths that are left, which others wrote."""
        self._check_mark()
        self.remove_many(self.on_disk())
        self.remove_empty_folders()
        if left := self._what_is_left():
            return left
        # The mark goes last, so that an interrupted removal can be repeated.
        self.mark.unlink()
        _remove_if_empty(self.path)
        if self._has_default_parent:
            with contextlib.suppress(OSError):
                self.path.parent.rmdir()
        return []

    def _what_is_left(self) -> list[Path]:
        checkpoints = self.on_disk()
        folders = [self.path, *self._series_folders(None), *self._variant_folders(None)]
        folders += checkpoints
        own = {self.mark, *folders, *map(_file_list, checkpoints)}
        return sorted(path for folder in folders for path in folder.iterdir() if path not in own)

    def _check_mark(self) -> None:
        if not self.is_ours():
            raise Failure(
                f"{self.path} has no {MARK} with this run's id, so it is left alone. "
                "Move it away, or render a new run."
            )


class SourceFolder:
    """The checkpoints that --restore-from reads. This class has no way to write or delete."""

    def __init__(self, plan: Plan, source: Source) -> None:
        self._plan, self._source, self.path = plan, source, Path(source.path)
        # A small file that is known to be there.
        self.mark = self.path / (f"{source.trees[0]}/{TREE_METADATA}" if source.trees else MARK)

    def checkpoint(self, series: str, checkpoint: Checkpoint) -> Path:
        if self._source.trees:
            return self.path
        number = self._source.variants[checkpoint.variant]
        engine = self._plan.variants[checkpoint.variant].engine
        return _step_folder(_variant_folder(self.path / series, number, engine), checkpoint.number)

    def is_ours(self) -> bool:
        """Whether the folder is here, and is the one that the plan names."""
        if self._source.trees:
            return self.mark.exists()
        return _has_run_id(self.mark, self._source.run_id)

    def read_problem(self, series: str, numbers: range) -> str | None:
        """It looks into no checkpoint, since that would warm the metadata cache for the restore."""
        variants = range(len(self._plan.variants))
        paths = {self.checkpoint(series, Checkpoint(v, n)) for v in variants for n in numbers}
        gone = {self.path} if not self.is_ours() else set()
        if not (gone or self._source.trees):
            gone = paths - _entries_of({path.parent for path in paths})
        return f"{min(gone)} is gone, or is not seen on this machine" if gone else None


def folder_to_read(plan: Plan) -> CheckpointFolder | SourceFolder:
    return SourceFolder(plan, plan.source) if plan.source else CheckpointFolder(plan)


def _variant_folder(series: Path, variant: int, engine: str) -> Path:
    return series / f"{variant}-{engine}"


def _step_folder(variant: Path, number: int) -> Path:
    return variant / f"step-{number}"


def _has_run_id(mark: Path, run_id: str) -> bool:
    try:
        return mark.read_bytes().strip() == run_id.encode()
    except (FileNotFoundError, NotADirectoryError):
        return False


def _entries_of(folders: Iterable[Path]) -> set[Path]:
    entries: set[Path] = set()
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            entries.update(folder.iterdir())
    return entries


def _real_folders(parent: Path) -> list[Path]:
    return [path for path in parent.iterdir() if path.is_dir() and not path.is_symlink()]


def _file_list(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.files")


def _listed_patterns(checkpoint: Path) -> set[str] | None:
    try:
        return set(_file_list(checkpoint).read_text(errors="replace").splitlines())
    except FileNotFoundError:
        return None


def _remove_files(path: str, is_own: Callable[[str], bool]) -> None:
    """Removes the run's own files there, and the folders that this leaves empty."""
    # A network file system may still list what another node has just deleted.
    with contextlib.suppress(FileNotFoundError):
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode):
            for name in os.listdir(path):
                _remove_files(f"{path}/{name}", is_own)
            _remove_if_empty(Path(path))
        elif stat.S_ISREG(mode) and is_own(path):  # No engine makes a symlink.
            os.unlink(path)


def _remove_if_empty(folder: Path) -> None:
    try:
        folder.rmdir()
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
            raise
