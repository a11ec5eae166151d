"""A study's folder: study.json, and an ordinary run directory for each of its runs."""

import os
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hpcckpt.config.settings import KEYS
from hpcckpt.errors import Failure
from hpcckpt.plan.study import Member, StudyPlan, masked
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.stored import DamagedRecord, decode

STUDY_FILE = "study.json"
BY_HAND_SCRIPT = "queue.sh"


class Study(NamedTuple):
    path: Path
    runs: list[tuple[Member, RunDir]]
    lost: list[str]  # A message for each run that cannot be opened. The others go on without it.

    @classmethod
    def open(cls, path: str | Path) -> "Study":
        study = cls(Path(os.path.abspath(path)), [], [])
        plan = decode(study.path / STUDY_FILE, StudyPlan)
        if not plan.runs or not all(map(_is_consistent, plan.runs)):
            raise DamagedRecord(f"{study.path / STUDY_FILE} is damaged, or from a newer hpcckpt.")
        for stored, varied in zip(plan.runs, masked([m.varied for m in plan.runs]), strict=True):
            member = replace(stored, varied=varied)
            try:
                study.runs.append((member, _open_run(study.path, plan, member)))
            except Failure as error:
                study.lost.append(f"{member.name}: {error}")
        return study


def _open_run(folder: Path, plan: StudyPlan, member: Member) -> RunDir:
    run = RunDir.open(folder / member.folder)
    rendered_in = run.plan.settings.run_dir
    if (
        member.run_id not in ("", run.plan.run_id)
        or rendered_in != f"{plan.folder}/{member.folder}"
    ):
        raise Failure(
            f"{run.path} is not this study's run: it holds run {run.plan.run_id}, which was "
            f"rendered in {rendered_in}. Put the study's own run back."
        )
    return run


def is_study(path: str | Path) -> bool:
    return os.path.exists(os.path.join(path, STUDY_FILE))


def _is_consistent(member: Member) -> bool:
    stays_inside = member.folder[:1].isdigit() and "/" not in member.folder
    return stays_inside and bool(member.varied) and member.varied.keys() <= KEYS.keys()
