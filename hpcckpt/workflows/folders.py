"""The folder that a command is given."""

from pathlib import Path
from typing import NamedTuple

from hpcckpt.plan.study import Member
from hpcckpt.records.rundir import RunDir, command_for
from hpcckpt.records.study import Study, is_study


class Folder(NamedTuple):
    """A run directory or a study, so that a command can treat both as a list of runs."""

    path: Path
    runs: list[RunDir]
    study: Study | None = None

    @classmethod
    def open(cls, path: str | Path) -> "Folder":
        return cls.of(Study.open(path) if is_study(path) else RunDir.open(path))

    @classmethod
    def of(cls, opened: RunDir | Study) -> "Folder":
        if isinstance(opened, RunDir):
            return cls(opened.path, [opened])
        return cls(opened.path, [run for _, run in opened.runs], opened)

    @property
    def members(self) -> list[Member]:
        """What the study varied in each of its runs."""
        return [member for member, _ in self.study.runs] if self.study else []

    @property
    def names(self) -> list[str]:
        """The name of each run in its study. It is empty for a run on its own."""
        return [member.name for member in self.members] if self.study else [""]

    @property
    def lost(self) -> list[str]:
        """Why some of a study's runs cannot be opened."""
        return self.study.lost if self.study else []

    @property
    def is_local(self) -> bool:
        return all(run.plan.site.is_local for run in self.runs)

    def command(self, verb: str) -> str:
        return command_for(verb, self.path)
