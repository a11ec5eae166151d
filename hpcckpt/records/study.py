"""A study's folder: study.json, and an ordinary run directory for each of its runs."""

import os
from pathlib import Path
from typing import NamedTuple

from hpcckpt.config.settings import KEYS
from hpcckpt.errors import Failure
from hpcckpt.plan.study import Member, StudyPlan
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.stored import DamagedRecord, decode

STUDY_FILE = "study.json"
BY_HAND_SCRIPT = "queue.sh"


class Study(NamedTuple):
    path: Path
    runs: list[tuple[Member, RunDir]]
    lost: list[str]  # Why a run cannot be opened. The others go on without it.

    @classmethod
    def open(cls, path: str | Path) -> "Study":
        study = cls(Path(os.path.abspath(path)), [], [])
        plan = decode(study.path / STUDY_FILE, StudyPlan)
        if not plan.runs or not all(map(_is_coherent, plan.runs)):
            raise DamagedRecord(f"{study.path / STUDY_FILE} is damaged, or from a newer hpcckpt.")
        for member in plan.runs:
            try:
                study.runs.append((member, RunDir.open(study.path / member.folder)))
            except Failure as error:
                study.lost.append(f"{member.name}: {error}")
        return study


def is_study(path: str | Path) -> bool:
    return os.path.exists(os.path.join(path, STUDY_FILE))


def _is_coherent(member: Member) -> bool:
    stays_inside = member.folder[:1].isdigit() and "/" not in member.folder
    return stays_inside and bool(member.varied) and member.varied.keys() <= KEYS.keys()
