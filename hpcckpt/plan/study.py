"""Plans a study: a run for each combination of the values that are varied."""

import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from hpcckpt.config.axes import parse_axes, with_defaults
from hpcckpt.config.settings import flag, typed_form
from hpcckpt.errors import InputError
from hpcckpt.masking import mask_commands
from hpcckpt.parsing import hosts
from hpcckpt.parsing.keys import Table, located
from hpcckpt.plan.build import build_plan
from hpcckpt.plan.paths import new_folder
from hpcckpt.plan.plan import FORMAT, Plan
from hpcckpt.plan.request import Request

MAX_RUNS = 256
_FIXED = ("site", "run_dir")  # One scheduler must put the runs in order, in one folder.


class Member(msgspec.Struct, frozen=True):
    """One run of a study."""

    folder: str  # Below the study's.
    varied: dict[str, object]
    run_id: str = ""  # Empty if it is not known.

    @property
    def name(self) -> str:
        return describe(self.varied)


class StudyPlan(msgspec.Struct, frozen=True, kw_only=True):
    """study.json."""

    format: int = FORMAT
    folder: str  # Where it was rendered.
    runs: tuple[Member, ...]  # In the order in which they are to run.


def describe(varied: Mapping[str, object]) -> str:
    return " ".join(f"{key}={typed_form(key, value)}" for key, value in varied.items())


def plan_study(
    request_with: Callable[[Table], Request], axes: Sequence[str], wait: bool
) -> tuple[StudyPlan, list[Plan]]:
    """`request_with` adds flags to what was asked for. If one run is refused, the study is."""
    base = request_with({})
    choices = parse_axes("--vary", axes, MAX_RUNS)
    for key in choices:
        if key in _FIXED:
            raise InputError(f"--vary {key}: all runs of a study have one {flag(key)}.")
        if base.is_on_command_line(key):
            raise InputError(f"{key} is both varied and set. Leave out {flag(key)}.")
    folder = new_folder(base, os.urandom(2).hex())
    combinations = [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]
    shown = masked([with_defaults(each, base.site_defaults) for each in combinations])
    # A varied --nodelist is used whole, unless the number of nodes is varied with it.
    shares_nodelist = "nodelist" not in choices or choices.keys() & {"nodes", "read_nodes"}
    members, plans = [], []
    for number, (values, varied) in enumerate(zip(combinations, shown, strict=True), 1):
        words = re.sub(r"[^A-Za-z0-9.]+", "-", describe(varied))[:60].strip("-.")
        name = f"{number:02d}-{words}"
        flags = {key: typed_form(key, value) for key, value in values.items()}
        with located(describe(varied)):
            request = request_with(flags | {"run_dir": f"{folder}/{name}"})
            request = _with_its_nodes(request) if shares_nodelist else request
            plans.append(build_plan(request, wait=wait))
        members.append(Member(name, varied, plans[-1].run_id))
    return StudyPlan(folder=folder, runs=tuple(members)), plans


def masked(varied: Sequence[Table]) -> list[Table]:
    """Hides any secret in a varied --python, since varied values name folders and report rows."""
    pythons = mask_commands([str(each.get("python", "")) for each in varied])
    return [
        each | {"python": python} if "python" in each else each
        for each, python in zip(varied, pythons, strict=True)
    ]


def _with_its_nodes(request: Request) -> Request:
    """One --nodelist serves the whole study, so a smaller run takes the start of it."""
    settings = request.settings
    jobs = (settings.nodes, settings.read_nodes or settings.nodes)
    named = hosts.expand(settings.nodelist)[: sum(jobs) if settings.avoid_writers else max(jobs)]
    origins = request.origins
    if named and not request.chosen("nodelist"):  # The run's part is no longer the profile's list.
        origins = origins | {"nodelist": "the study"}
    return request._replace(settings=replace(settings, nodelist=",".join(named)), origins=origins)
