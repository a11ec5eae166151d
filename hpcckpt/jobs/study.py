"""Checks and renders the runs of a study."""

from collections.abc import Sequence
from pathlib import Path

from hpcckpt import text
from hpcckpt.errors import InputError
from hpcckpt.jobs import preflight
from hpcckpt.jobs.interpreter import Probe
from hpcckpt.jobs.render import check_is_new, discard, render
from hpcckpt.parsing.keys import located
from hpcckpt.plan import estimates
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.study import Member, StudyPlan
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.stored import encode
from hpcckpt.records.study import BY_HAND_SCRIPT, STUDY_FILE, Study
from hpcckpt.storage.durable import write_atomically
from hpcckpt.storage.filesystems.mounts import mount_of, nearest_existing
from hpcckpt.storage.filesystems.room import free_room


def check_all(members: Sequence[Member], plans: Sequence[Plan]) -> dict[str, list[str]]:
    """Refuses the study, or returns each warning with the names of the runs that it concerns."""
    probes: dict[object, Probe | None] = {}
    concerned: dict[str, list[str]] = {}
    for member, plan in zip(members, plans, strict=True):
        key = (plan.settings.python, *plan.packages, *plan.site.setup)
        checks = preflight.Checks(RunDir(Path(plan.settings.run_dir), plan), probe=probes.get(key))
        with located(member.name):
            for warning in checks.before_submitting():
                concerned.setdefault(warning, []).append(member.name)
        probes[key] = checks.probe
    _check_room_for_kept(plans)
    return concerned


def _check_room_for_kept(plans: Sequence[Plan]) -> None:
    needed: dict[str, int] = {}
    for plan in plans:
        if plan.settings.keep and not plan.site.mount:
            folder = nearest_existing(Path(plan.settings.checkpoint_folder))
            point, room = mount_of(folder).point, free_room(folder).bytes
            needed[point] = needed.get(point, 0) + estimates.disk(plan)
            if room is not None and needed[point] > room:
                raise InputError(
                    f"with --keep, the runs together need over {text.size(needed[point])}, and "
                    f"{folder} has room for {text.size(room)}. Leave out --keep, or make room."
                )


def needs(plans: Sequence[Plan]) -> str:
    """The node-hours and the disk."""
    kept = sum(estimates.disk(plan) for plan in plans if plan.settings.keep)
    passing = max((estimates.disk(plan) for plan in plans if not plan.settings.keep), default=0)
    folders = {plan.settings.checkpoint_folder.replace(plan.settings.run_dir, "") for plan in plans}
    where = text.some(sorted(folders)) if "/checkpoints" not in folders else "the study's folder"
    estimated = sum(estimates.job_seconds(plan) * _nodes_held(plan) for plan in plans) / 3600
    limit = sum(plan.settings.walltime * _nodes_held(plan) for plan in plans) / 3600
    hours = f"{text.figure(estimated)} node-hours on slow storage"
    if not plans[0].site.is_local:
        hours += f" (the walltimes allow {text.figure(limit)})"
    if all(plan.source for plan in plans):
        return f"Needs about {hours}, and writes no checkpoints"
    return f"Needs about {hours}, and up to {text.size(kept + passing)} in {where}"


def _nodes_held(plan: Plan) -> int:
    nodes = [each.nodes for each in plan.job_layouts]
    return max(nodes) if plan.settings.one_job else sum(nodes)


def render_study(plan: StudyPlan, plans: Sequence[Plan]) -> Study:
    """Bad input, or a full disk, leaves nothing behind."""
    folder = Path(plan.folder)
    check_is_new(folder)
    runs: list[RunDir] = []
    try:
        for member, each in zip(plan.runs, plans, strict=True):
            with located(member.name):
                runs.append(render(each))
        write_atomically(folder / BY_HAND_SCRIPT, _by_hand_script(runs).encode())
        write_atomically(folder / STUDY_FILE, encode(plan))
    except BaseException:
        for run in runs:
            discard(run)
        if runs:
            (folder / BY_HAND_SCRIPT).unlink(missing_ok=True)
            folder.rmdir()
        raise
    return Study.open(folder)


def _by_hand_script(runs: Sequence[RunDir]) -> str:
    head = ["#!/usr/bin/env bash", "# Starts the study's runs, one after another."]
    lines = runs[0].scheduler.in_turn([run.scripts_to_type() for run in runs])
    return "\n".join([*head, *lines, ""])
