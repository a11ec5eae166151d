"""Plans a study: a run for each combination of the values that are varied."""

import itertools
import math
import re
import secrets
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from hpcckpt.config.settings import KEYS, flag, typed_form
from hpcckpt.config.sources import Request
from hpcckpt.errors import InputError
from hpcckpt.masking import mask_commands
from hpcckpt.parsing import hosts
from hpcckpt.parsing.keys import Table, located, parse_table
from hpcckpt.plan.build import build_plan
from hpcckpt.plan.paths import new_folder
from hpcckpt.plan.plan import FORMAT, Plan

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


def describe(varied: Table) -> str:
    return " ".join(f"{key}={typed_form(key, value)}" for key, value in varied.items())


def plan_study(
    request_with: Callable[[Table], Request], axes: Sequence[str], attended: bool
) -> tuple[StudyPlan, list[Plan]]:
    """`request_with` gives what was asked for, with some more flags. Any refusal is of them all."""
    base = request_with({})
    choices = _parse_axes(axes)
    for key in choices:
        if base.origins.get(key) in (flag(key), "KEY=VALUE"):
            raise InputError(f"{key} is both varied and set. Leave out {flag(key)}.")
    folder = new_folder(base, secrets.token_hex(2))
    combinations = [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]
    parsed = [{key: KEYS[key].parse(value) for key, value in each.items()} for each in combinations]
    members, plans = [], []
    for number, (typed, varied) in enumerate(zip(combinations, masked(parsed), strict=True), 1):
        words = re.sub(r"[^A-Za-z0-9.]+", "-", describe(varied))[:60].strip("-.")
        name = f"{number:02d}-{words}"
        with located(describe(varied)):
            request = request_with(typed | {"run_dir": f"{folder}/{name}"})
            plans.append(build_plan(_with_its_nodes(request), attended=attended))
        members.append(Member(name, varied, plans[-1].run_id))
    return StudyPlan(folder=folder, runs=tuple(members)), plans


def masked(varied: Sequence[Table]) -> list[Table]:
    """What is varied names a run in its folder and in reports, and --python may hold a secret."""
    pythons = mask_commands([str(each.get("python", "")) for each in varied])
    return [
        each | {"python": python} if "python" in each else each
        for each, python in zip(varied, pythons, strict=True)
    ]


def _parse_axes(axes: Sequence[str]) -> dict[str, list[str]]:
    """For each setting, its distinct values as they were typed."""
    choices: dict[str, list[str]] = {}
    for axis in axes:
        with located(f"--vary {axis}"):
            typed_key, _, typed_values = axis.partition("=")
            values = [value.strip() for value in typed_values.split(",") if value.strip()]
            if not values:
                raise InputError("write KEY=A,B such as nodes=1,2,4.")
            tables = [parse_table(KEYS, {typed_key: value}) for value in values]
            [key] = tables[0]
            if key in _FIXED:
                raise InputError(f"all runs of a study have one {flag(key)}.")
            if key in choices:
                raise InputError(f"{key} is varied twice. Give all its values in one list.")
            choices[key] = list(dict.fromkeys(typed_form(key, table[key]) for table in tables))
    if (count := math.prod(map(len, choices.values()))) > MAX_RUNS:
        raise InputError(f"the study has {count:,} runs; the limit is {MAX_RUNS}.")
    return choices


def _with_its_nodes(request: Request) -> Request:
    """One --nodelist serves the whole study, so a smaller run takes the start of it."""
    settings = request.settings
    jobs = (settings.nodes, settings.read_nodes or settings.nodes)
    named = hosts.expand(settings.nodelist)[: sum(jobs) if settings.avoid_writers else max(jobs)]
    return request._replace(settings=replace(settings, nodelist=",".join(named)))
