"""The run directory, and the names of its files."""

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from hpcckpt.errors import InputError
from hpcckpt.plan.plan import SCRIPTS, Phase, Plan, Script
from hpcckpt.records.checkpoint_folder import CheckpointFolder
from hpcckpt.records.launch import Launch
from hpcckpt.records.metadata import Metadata, now
from hpcckpt.records.stored import DamagedRecord, decode
from hpcckpt.schedulers.base import Scheduler

SUBMIT_LOCK = ".submit.lock"


def command_for(verb: str, folder: Path) -> str:
    """A command for the user to type, such as `hpcckpt submit RUN`."""
    return f"hpcckpt {verb} {shlex.quote(str(folder))}"


class RunDir(NamedTuple):
    path: Path
    plan: Plan

    @classmethod
    def planned(cls, plan: Plan) -> "RunDir":
        """The directory that the plan names. It need not exist yet."""
        return cls(Path(plan.settings.run_dir), plan)

    @classmethod
    def open(cls, path: str | Path) -> "RunDir":
        folder = Path(os.path.abspath(path))
        if not (folder / "plan.json").exists():
            raise InputError(
                f"{folder} is not a run directory: it has no plan.json. "
                "Give the folder that run, render or submit printed."
            )
        plan = decode(folder / "plan.json", Plan)
        if not plan.is_consistent():
            raise DamagedRecord(f"{folder}/plan.json is damaged, or from a newer hpcckpt.")
        return cls(folder, plan)

    @property
    def is_elsewhere(self) -> bool:
        """Whether it was copied or moved, so that its scripts and its plan point elsewhere."""
        return self.path.resolve() != Path(self.plan.settings.run_dir).resolve()

    @property
    def owns_checkpoints(self) -> bool:
        """Whether it is the directory that was rendered, even if moved, and not a copy of that."""
        return not self.is_elsewhere or self.path.stat().st_ino == self.plan.run_dir_inode

    @property
    def umask(self) -> int:
        """The umask that gives new files the permissions of plan.json. record.sh does the same."""
        plan_mode, folder_mode = (self.path / "plan.json").stat().st_mode, self.path.stat().st_mode
        umask = 0
        for shift in (3, 0):  # The group, and all others.
            may_read = (plan_mode >> shift) & 0o4 and (folder_mode >> shift) & 0o5 == 0o5
            may_write = may_read and (plan_mode >> shift) & 0o2
            umask |= (0 if may_write else 0o2 if may_read else 0o7) << shift
        return umask

    @property
    def checkpoints(self) -> CheckpointFolder:
        return CheckpointFolder(self.plan, self.path if self.is_elsewhere else None)

    @property
    def scheduler(self) -> Scheduler:
        site = self.plan.site
        return site.traits(self.path, self.plan.settings.walltime, site.directives)

    @property
    def launch_lock(self) -> Path:
        """Held by running ranks, and by whoever removes the checkpoints."""
        return self.path / ".launch.lock"

    def script(self, script: Script) -> Path:
        return self.path / f"{script}.sh"

    def quoted_scripts(self) -> tuple[str, str | None]:
        """The quoted paths of the first script, and of the one that follows it, if one does."""
        first = shlex.quote(str(self.script(self.plan.script_of("write"))))
        return first, shlex.quote(str(self.script("read"))) if self.plan.has_two_jobs else None

    def lines_to_queue(self) -> list[str]:
        """The shell lines that queue the run by hand."""
        return self.scheduler.lines_to_queue(*self.quoted_scripts())

    def scheduler_log(self, script: Script) -> Path:
        return self.path / "logs" / f"{script}.out"

    def job_name(self, script: Script) -> str:
        return f"hpcckpt-{self.plan.run_id}-{script}"

    @property
    def job_names(self) -> set[str]:
        return {self.job_name(script) for script in SCRIPTS}

    def launches(self) -> list[Launch]:
        found = (self.path / "invocations").glob("*")
        launches = [Launch(path) for path in found if re.fullmatch(r"\d+-(write|read)", path.name)]
        return sorted(launches, key=lambda launch: (launch.number, launch.name))

    @property
    def last_launch_number(self) -> int:
        return max((launch.number for launch in self.launches()), default=0)

    def new_launch(self, phase: Phase) -> Launch:
        """Opens a record for ranks that were started by hand. In a job, record.sh does this."""
        launch = Launch(self.path / "invocations" / f"{self.last_launch_number + 1:03d}-{phase}")
        launch.path.mkdir(parents=True)
        launch.save(
            Metadata(
                phase=phase,
                run_id=self.plan.run_id,
                invocation_start_time=now(),
                time_limit_seconds=self.plan.settings.walltime,
                args={**self.plan.mlperf_args(phase)},
            )
        )
        return launch
