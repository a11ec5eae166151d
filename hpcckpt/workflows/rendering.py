"""Plans a run or a study, checks it, writes its folder, and says what it will need."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from hpcckpt import text
from hpcckpt.jobs.render import render
from hpcckpt.jobs.submit import Say, lines_to_type
from hpcckpt.parsing.keys import Table
from hpcckpt.plan import estimates
from hpcckpt.plan.build import build_plan, queue_with_wait
from hpcckpt.plan.cautions import cautions_for
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.request import Request
from hpcckpt.plan.study import Member, plan_study
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.study import BY_HAND_SCRIPT
from hpcckpt.workflows.folders import Folder


def render_run(
    request: Request, sweep: Sequence[str] | None, check: bool, wait: bool, say: Say
) -> Folder:
    plan = build_plan(request, sweep, wait=wait)
    settings = plan.settings
    if check:
        _check_run(RunDir(Path(settings.run_dir), plan), say)
    rendered = render(plan)
    say(f"Run {plan.run_id}: {plan.description()}")
    if len(plan.variants) > 1:
        say(f"{len(plan.variants)} variants: {'; '.join(v.name for v in plan.variants)}")
    needs = f"Needs up to {text.size(estimates.disk(plan))} in {settings.checkpoint_folder}"
    needs = f"Only reads {settings.checkpoint_folder}" if plan.source else needs
    if not plan.site.is_local:
        needs += f"; walltime {text.clock(settings.walltime)}"
        needs += f" in queue {settings.queue}" if settings.queue else ""
    elif plan.tuning:
        needs += f", and at worst {text.duration(estimates.job_seconds(plan))} a job"
    say(needs)
    if preferred := queue_with_wait(plan, request):
        say(f"Note: with --wait it would go to queue {preferred}, which takes one job at a time.")
    _say_notes([plan], say)
    return Folder.of(rendered)


def render_study(
    request_with: Callable[[Table], Request], vary: Sequence[str], check: bool, wait: bool, say: Say
) -> Folder:
    from hpcckpt.jobs import study as jobs

    plan, plans = plan_study(request_with, vary, wait=wait)
    if check:
        _check_study(plan.runs, plans, say)
    rendered = jobs.render_study(plan, plans)
    say(f"A study of {text.count(len(plans), 'run')}, in {rendered.path}:")
    say(
        text.table(
            [[f"  {m.name}", p.description()] for m, p in zip(plan.runs, plans, strict=True)]
        )
    )
    say(jobs.needs(plans))
    _say_notes(plans, say)
    return Folder.of(rendered)


def check_rendered(folder: Folder, check: bool, say: Say) -> None:
    """Before what is missing of it is queued. Only runs that have not started are checked."""
    from hpcckpt.jobs.study_queue import check_may_go_alone

    if folder.study:
        fresh = [(member, run.plan) for member, run in folder.study.runs if not run.launches()]
        if check:
            _check_study([member for member, _ in fresh], [plan for _, plan in fresh], say)
        return
    [run] = folder.runs
    check_may_go_alone(run)
    if check and not run.launches():
        _check_run(run, say)
    for caution in cautions_for(run.plan):
        say(f"Warning: {caution}")


def how_to_submit(folder: Folder) -> str:
    plans = [run.plan for run in folder.runs]
    queues = [p.queue for p in plans if p.queue and p.has_two_jobs and not p.queue.takes_two]
    if folder.study:
        by_hand = [f"bash {shlex.quote(str(folder.path / BY_HAND_SCRIPT))}"]
        instead = "by hand, submit each script once the last has ended."
    else:
        by_hand = lines_to_type(folder.runs[0])
        instead = "submit read.sh once the write has ended, with no dependency."
    lines = [f"Rendered {folder.path}. To run it, type hpcckpt submit {folder.quoted}, or:"]
    lines += [f"  {line}" for line in by_hand]
    lines += [f"Queue {queue.target} refuses a second job: {instead}" for queue in queues[:1]]
    return "\n".join([*lines, f"Then: hpcckpt collect {folder.quoted}"])


def _say_notes(plans: Sequence[Plan], say: Say) -> None:
    for note in dict.fromkeys(note for plan in plans for note in plan.notes):
        say(f"Note: {note}")
    for caution in dict.fromkeys(caution for plan in plans for caution in cautions_for(plan)):
        say(f"Warning: {caution}")


def _check_run(run: RunDir, say: Say) -> None:
    from hpcckpt.jobs import preflight

    for warning in preflight.Checks(run).before_submitting():
        say(f"Warning: {warning}")


def _check_study(members: Sequence[Member], plans: Sequence[Plan], say: Say) -> None:
    from hpcckpt.jobs.study import check_all

    for warning, names in check_all(members, plans).items():
        which = "" if len(names) == len(members) else f"{'; '.join(names)}: "
        say(f"Warning: {which}{warning}")
