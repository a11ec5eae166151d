"""Schedulers and launchers.

A scheduler is a module here that defines `SCHEDULER`, plus a template of the same name with the
head of its scripts. It needs no registration: it is found by those two files.
"""

import importlib
from pathlib import Path

from hpcckpt import data_folder
from hpcckpt.schedulers.base import Scheduler

_MODULES = {path.stem for path in Path(__file__).parent.glob("*.py")}
SCHEDULERS = sorted(_MODULES & {path.stem for path in data_folder("templates").glob("*.j2")})


def scheduler_class(name: str) -> type[Scheduler]:
    found: type[Scheduler] = importlib.import_module(f"{__name__}.{name}").SCHEDULER
    return found
