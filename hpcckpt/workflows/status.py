"""status: what the jobs of a run or a study are doing, and what to do next."""

import json
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.jobs.poll import Snapshot, poll_all
from hpcckpt.plan.plan import FORMAT
from hpcckpt.records.next_step import (
    Action,
    next_step,
    next_step_of_study,
    stuck_message,
)
from hpcckpt.records.rundir import RunDir
from hpcckpt.workflows.folders import Folder
from hpcckpt.workflows.output import Output


class _Verdict(NamedTuple):
    word: str = "NOT FINISHED"
    outcome: str = "UNFINISHED"
    exit_code: int = 3
    first_error: str = ""


def status(folder: Folder) -> Output:
    """Its exit code is the one that `collect` would give."""
    snapshots = poll_all(folder.runs)
    whole, verdicts = _verdicts(folder, snapshots)
    runs = [_as_json(*each) for each in zip(snapshots, verdicts, strict=True)]
    record: dict[str, object]
    if folder.study:
        for entry, (member, _) in zip(runs, folder.study.runs, strict=True):
            entry["varied"] = member.varied
        record = {"run_dir": str(folder.path), "runs": runs, "verdict": whole.word}
        lines = _lines_of_study(folder, snapshots, verdicts)
    else:
        record, lines = runs[0], _lines_of_run(snapshots[0], whole)
    return Output(
        lambda: json.dumps({"format": FORMAT, **record}, indent=2) + "\n",
        lambda: "\n".join(lines),
        whole.exit_code,
    )


def _verdicts(folder: Folder, snapshots: Sequence[Snapshot]) -> tuple[_Verdict, list[_Verdict]]:
    """On the whole folder, and on each of its runs."""
    has_records = any(h.launches or h.damaged or h.foreign or s.finished for h, s, *_ in snapshots)
    if not (has_records or folder.lost):
        return _Verdict(), [_Verdict()] * len(snapshots)
    # These are slow to import, and status is typed often while jobs are queued.
    from hpcckpt.results.compared.study import verdict_on_study
    from hpcckpt.workflows.reports import judge_snapshots, members_of

    runs = judge_snapshots(snapshots)
    whole = (
        verdict_on_study(members_of(folder, runs), folder.lost) if folder.study else runs[0].verdict
    )
    first, *others = (
        _Verdict(
            v.validity, v.outcome.heading, v.exit_code, v.errors[0].message if v.errors else ""
        )
        for v in (whole, *(run.verdict for run in runs))
    )
    return first, others


def _as_json(seen: Snapshot, verdict: _Verdict) -> dict[str, object]:
    jobs = [
        {
            "phase": phase_status.phase,
            "job_id": phase_status.job_id,
            "state": phase_status.state,
            "detail": phase_status.detail,
            "log": str(phase_status.log or ""),
        }
        for phase_status in seen.status
    ]
    return {"run_dir": str(seen.records.run.path), "jobs": jobs, "verdict": verdict.word}


def _lines_of_run(seen: Snapshot, verdict: _Verdict) -> list[str]:
    run, status = seen.records.run, seen.status
    rows = [[s.phase, s.job_id or "-", s.state, s.detail] for s in status]
    lines = [text.table([["phase", "job", "state", ""], *rows])]
    lines += [f"Log of the {s.phase}: {s.log}" for s in status if s.log and not s.done]
    if status.read.done:
        ending = f": {verdict.first_error}" if verdict.first_error else "."
        lines.append(f"{verdict.outcome}{ending}")
    if status.finished and (left := _left_on_disk(run)):
        lines.append(left)
    if stuck := status.stuck_phase:
        lines.append(f"The {stuck_message(stuck, run.path)}")
    elif command := next_step(seen.records, status).command:
        lines.append(f"Next: {command}")
    return lines


def _lines_of_study(
    folder: Folder, snapshots: Sequence[Snapshot], verdicts: Sequence[_Verdict]
) -> list[str]:
    rows = [["run", "write", "read", "outcome", ""]]
    for name, seen, verdict in zip(folder.names, snapshots, verdicts, strict=True):
        detail = next((each.detail for each in seen.status if each.detail), "")
        rows.append([name, *(each.state for each in seen.status), verdict.outcome, detail])
    lines = [text.table(rows), *folder.lost]
    steps = [next_step(each.records, each.status) for each in snapshots]
    for name, step in zip(folder.names, steps, strict=True):
        if step.action is Action.NEW_RUN:
            instead = step.command and f" In its place: {step.command}"
            lines.append(f"{name} cannot become valid.{instead}")
    if command := next_step_of_study(folder.path, steps).command:
        lines.append(f"Next: {command}")
    return lines


def _left_on_disk(run: RunDir) -> str | None:
    folder = run.checkpoints
    count = len(folder.on_disk()) if run.owns_checkpoints and folder.is_ours() else 0
    if not count:
        return None
    return (
        f"Left on disk: {text.count(count, 'checkpoint')}, up to "
        f"{text.size(count * run.plan.write.padded_bytes)}, in {folder.path}. "
        f"To remove that: hpcckpt clean {shlex.quote(str(run.path))}"
    )
