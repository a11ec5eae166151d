"""Schedulers and launchers.

A scheduler is a module here with a class `SCHEDULER`, and a template of the same name for the
head of its scripts. Nothing lists them.
"""

import importlib
from pathlib import Path

from hpcckpt.schedulers.base import Scheduler

_NOT_SCHEDULERS = {"__init__", "base", "launchers", "slurm_variables"}
SCHEDULERS = sorted({path.stem for path in Path(__file__).parent.glob("*.py")} - _NOT_SCHEDULERS)


def scheduler_class(name: str) -> type[Scheduler]:
    found: type[Scheduler] = importlib.import_module(f"{__name__}.{name}").SCHEDULER
    return found
