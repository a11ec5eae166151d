"""status: what the jobs of a run or a study are doing, and what to do next."""

from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.jobs.poll import Snapshot, poll_all
from hpcckpt.plan.plan import FORMAT
from hpcckpt.records.next_step import Action, next_step, next_step_of_study, stuck_message
from hpcckpt.records.rundir import RunDir, command_for
from hpcckpt.workflows.folders import Folder
from hpcckpt.workflows.printing import echo, echo_json


class _Verdict(NamedTuple):
    """The part of a verdict that `status` shows. The defaults are those of a run not yet begun."""

    validity: str = "NOT FINISHED"
    headline: str = "UNFINISHED"
    exit_code: int = 3
    first_error: str = ""


def status(folder: Folder, as_json: bool) -> int:
    """Returns the exit code that `collect` would give."""
    snapshots = poll_all(folder.runs)
    whole, *verdicts = _verdicts(folder, snapshots)
    runs = list(map(_fields, snapshots, verdicts))
    if as_json and folder.study:
        runs = [run | {"varied": m.varied} for run, m in zip(runs, folder.members, strict=True)]
        fields = {"run_dir": str(folder.path), "runs": runs, "verdict": whole.validity}
        echo_json({"format": FORMAT, **fields})
    elif as_json:
        echo_json({"format": FORMAT, **runs[0]})
    elif folder.study:
        echo("\n".join(_lines_of_study(folder, snapshots, verdicts)))
    else:
        echo("\n".join(_lines_of_run(snapshots[0], whole)))
    return whole.exit_code


def _verdicts(folder: Folder, snapshots: Sequence[Snapshot]) -> list[_Verdict]:
    """The verdict on the whole folder, and then one on each of its runs."""
    has_begun = any(
        each.records.launches
        or each.records.damaged
        or each.records.foreign
        or each.status.finished
        for each in snapshots
    )
    if not (has_begun or folder.lost):
        return [_Verdict()] * (1 + len(snapshots))
    # These are slow to import, and status is typed often while jobs are queued.
    from hpcckpt.results.compared.study import verdict_on_study
    from hpcckpt.results.judged.run import headline
    from hpcckpt.workflows.collecting import judge

    runs = judge(snapshots)
    if folder.study:
        whole = verdict_on_study(list(zip(folder.members, runs, strict=True)), folder.lost)
    else:
        whole = runs[0].verdict
    return [
        _Verdict(v.validity, headline(v, of), v.exit_code, v.errors[0].message if v.errors else "")
        for v, of in ((whole, runs), *((run.verdict, [run]) for run in runs))
    ]


def _fields(snapshot: Snapshot, verdict: _Verdict) -> dict[str, object]:
    jobs = [
        {
            "phase": each.phase,
            "job_id": each.job_id,
            "state": each.state,
            "detail": each.detail,
            "log": str(each.log or ""),
        }
        for each in snapshot.status
    ]
    return {"run_dir": str(snapshot.run.path), "jobs": jobs, "verdict": verdict.validity}


def _lines_of_run(snapshot: Snapshot, verdict: _Verdict) -> list[str]:
    run, phases = snapshot.run, snapshot.status
    rows = [[p.phase, p.job_id or "-", p.state, p.detail] for p in phases]
    lines = [text.table([["phase", "job", "state", ""], *rows])]
    lines += [f"Log of the {p.phase}: {p.log}" for p in phases if p.log and not p.done]
    if phases.read.done:
        lines.append(
            verdict.headline + (f": {verdict.first_error}" if verdict.first_error else ".")
        )
    if phases.finished and (left := _left_on_disk(run)):
        lines.append(left)
    step = next_step(snapshot.records, phases)
    if phases.stuck_phase:
        lines.append(f"The {stuck_message(phases.stuck_phase, run.path)}")
    elif step.command or step.advice:
        lines.append(step.advice or f"Next: {step.command}")
    return lines


def _lines_of_study(
    folder: Folder, snapshots: Sequence[Snapshot], verdicts: Sequence[_Verdict]
) -> list[str]:
    rows, steps, hopeless = [["run", "write", "read", "outcome", ""]], [], []
    for name, snapshot, verdict in zip(folder.names, snapshots, verdicts, strict=True):
        write, read = snapshot.status
        rows.append([name, write.state, read.state, verdict.headline, write.detail or read.detail])
        steps.append(step := next_step(snapshot.records, snapshot.status))
        if step.action is Action.NEW_RUN:
            instead = step.command and f" In its place: {step.command}"
            hopeless.append(f"{name} cannot become valid.{instead}")
    lines = [text.table(rows), *folder.lost, *hopeless]
    if command := next_step_of_study(folder.path, steps).command:
        lines.append(f"Next: {command}")
    return lines


def _left_on_disk(run: RunDir) -> str | None:
    folder = run.checkpoints
    paths = folder.on_disk() if run.owns_checkpoints and folder.is_ours() else []
    if not paths:
        return None
    count = text.count(len(paths), "checkpoint")
    if incomplete := sum(bool(path.suffix) for path in paths):  # A commit removes the suffix.
        count += f" ({incomplete} incomplete)"
    return (
        f"Left on disk: {count}, up to {text.size(len(paths) * run.plan.write.padded_bytes)}, in "
        f"{folder.path}. To remove that: {command_for('clean', run.path)}"
    )
