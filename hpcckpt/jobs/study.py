"""Renders a study, and queues its runs so that each starts only when the others have ended."""

import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from hpcckpt import text
from hpcckpt.errors import Failure, InputError
from hpcckpt.jobs import preflight
from hpcckpt.jobs.asker import Asker
from hpcckpt.jobs.render import check_is_new, discard, render
from hpcckpt.jobs.submit import (
    MOST_FAILED_POLLS,
    SLOWEST_POLL,
    Say,
    StillEnding,
    Unfinished,
    cannot_start,
    sleep_until_records_change,
    submit_missing,
)
from hpcckpt.jobs.survey import survey
from hpcckpt.parsing.keys import located
from hpcckpt.plan import estimates
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.study import Member, StudyPlan
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.standing import Standings
from hpcckpt.records.stored import encode
from hpcckpt.records.study import BY_HAND_SCRIPT, STUDY_FILE, Study, is_study
from hpcckpt.schedulers.base import Refused
from hpcckpt.storage.durable import write_atomically
from hpcckpt.storage.filesystems.mounts import mount_of, nearest_existing
from hpcckpt.storage.filesystems.room import free_room
from hpcckpt.storage.locks import exclusively


def check_all(members: Sequence[Member], plans: Sequence[Plan]) -> None:
    probed = set()  # Asking an interpreter takes seconds, and its answer depends only on these.
    for member, plan in zip(members, plans, strict=True):
        checks = preflight.checks(plan)
        if (interpreter := (plan.settings.python, *plan.packages)) in probed:
            del checks["python"]
        probed.add(interpreter)
        with located(member.name):
            for check in checks.values():
                check()
    _check_room_for_kept(plans)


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
    return f"Needs about {hours}, and up to {text.size(kept + passing)} in {where}"


def _nodes_held(plan: Plan) -> int:
    nodes = (plan.write.nodes, plan.read.nodes)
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


class Submitter:
    """Queues what a study lacks. A run that has failed gets one more try, after the others."""

    def __init__(self, study: Study, say: Say) -> None:
        self._study, self._say = study, say
        self._standings: dict[Path, Standings] = {}
        self._live_jobs: dict[Path, list[str]] = {}
        self._tried: set[Path] = set()
        self.refusals: dict[Path, str] = {}

    @property
    def has_live_jobs(self) -> bool:
        return any(self._live_jobs.values())

    def advance(self) -> None:
        """Raises Unfinished where a run must wait for the queue, and so those after it too."""
        with exclusively(self._study.path / ".submit.lock") as free:
            if not free:
                raise Unfinished(f"another hpcckpt is submitting {self._study.path} right now.")
            for _, run in self._study.runs:
                self._look_at(run)
            lacking = [(member, run) for member, run in self._study.runs if self._lacks_jobs(run)]
            for member, run in sorted(lacking, key=lambda each: self._has_failed(each[1])):
                self._submit(member, run)

    def wait(self) -> None:
        """Returns when nothing more will happen."""
        pause, idle_polls, last_seen = 1.0, 0, ""
        while True:
            try:
                self.advance()
                obstacle = None
            except Unfinished as error:
                obstacle = error
            live = [(m, run) for m, run in self._study.runs if self._live_jobs.get(run.path)]
            standings = [each for pair in self._standings.values() for each in pair]
            if not (live or obstacle or any(each.live for each in standings)):
                return
            is_silent = any(each.in_doubt for each in standings)
            idle_polls = idle_polls + 1 if is_silent or not live else 0
            if idle_polls > MOST_FAILED_POLLS:
                raise obstacle or Unfinished("the scheduler does not answer. Try again later.")
            if not live:
                time.sleep(pause)
            else:
                last_seen = self._follow(*live[0], last_seen)
                sleep_until_records_change(live[0][1], pause)
            pause = min(pause * 1.5, SLOWEST_POLL if self._is_all_queued() else 10)

    def _is_all_queued(self) -> bool:
        return all(each.read.live or each.finished for each in self._standings.values())

    def _follow(self, member: Member, run: RunDir, last_seen: str) -> str:
        standings = self._standings[run.path]
        seen = f"{member.name}: {standings.summary}"
        if seen != last_seen:
            self._say(f"{time.strftime('%H:%M:%S')}  {seen}")
        elif stuck := next((each for each in standings if each.cannot_start), None):
            raise Unfinished(cannot_start(self._study.path, stuck))
        return seen

    def _look_at(self, run: RunDir) -> None:
        known = self._standings.get(run.path)
        if known and known.read.done and not self._live_jobs[run.path]:
            return
        standings = self._standings[run.path] = survey(run).standings
        live = [each.job_id for each in standings if each.live and each.job_id]
        # A read job goes on after its phase is complete, to remove the checkpoints.
        if standings.read.done and (last := standings.read.job_id):
            live += [last] if Asker(run).job(last).state.state == "running" else []
        self._live_jobs[run.path] = list(dict.fromkeys(live))

    def _has_failed(self, run: RunDir) -> bool:
        return any(each.failed for each in self._standings[run.path])

    def _lacks_jobs(self, run: RunDir) -> bool:
        write, read = self._standings[run.path]
        if read.done or run.path in self.refusals:
            return False
        if self._has_failed(run):
            return run.path not in self._tried
        self._tried.add(run.path)  # Should it fail from here on, that was its try.
        return not (read.live and (write.live or write.done))

    def _submit(self, member: Member, run: RunDir) -> None:
        if any(each.in_doubt for pair in self._standings.values() for each in pair):
            raise Unfinished("the scheduler does not say whether the study's jobs live.")
        behind = [job for path, jobs in self._live_jobs.items() if path != run.path for job in jobs]
        queue = run.plan.queue
        if behind and (run.plan.site.is_local or (queue and not queue.takes_two)):
            reason = (
                f"queue {queue.target} takes one job at a time" if queue else "a run is at work"
            )
            raise Unfinished(f"{member.name} is not queued yet: {reason}.")
        if run.plan.site.is_local:
            self._say(f"== {member.name}")
        try:
            submit_missing(run, self._saying(member), behind=behind)
        except Refused as refusal:
            if behind or refusal.may_have_queued:  # Perhaps only for the jobs that are queued.
                raise Unfinished(f"{member.name} is not queued yet: {refusal}.") from None
            self._give_up(member, run, f"the scheduler refused it: {refusal}")
        except (Unfinished, StillEnding) as error:
            self._look_at(run)
            if self._standings[run.path].write.live:
                self._tried.add(run.path)
            raise Unfinished(f"{member.name}: {str(error).splitlines()[0]}") from None
        except Failure as error:
            self._give_up(member, run, str(error))
        self._tried.add(run.path)
        self._look_at(run)

    def _saying(self, member: Member) -> Callable[[str], None]:
        return lambda line: self._say(f"{member.name}: {line}")

    def _give_up(self, member: Member, run: RunDir, reason: str) -> None:
        self.refusals[run.path] = f"{member.name}: {reason}"
        self._say(self.refusals[run.path])


def check_may_go_alone(run: RunDir) -> None:
    """A run of a study that is submitted by itself would not wait for the others."""
    if not is_study(run.path.parent):
        return
    write, read = survey(run).standings
    if read.done or (read.live and not write.failed):
        return
    study = Study.open(run.path.parent)
    for member, other in study.runs:
        if other.path != run.path and any(each.live for each in survey(other).standings):
            raise InputError(
                f"nothing was submitted: this run would overlap {member.name} of its study. To "
                f"queue it after the others: hpcckpt submit {shlex.quote(str(study.path))}"
            )


def how_to_go_on(study: Study) -> str:
    return (
        "When the queue has room, type this (with --wait, it can be typed now):\n"
        f"  hpcckpt submit {shlex.quote(str(study.path))}"
    )
