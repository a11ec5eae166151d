"""Parses the output of qstat. The letters and numbers are those of OpenPBS's job.h."""

import re
from pathlib import Path

from hpcckpt.schedulers.states import (
    JobId,
    JobState,
    JobStatus,
    ListedJob,
    Reason,
    seconds_of,
    unanswered,
)

_JOB_START = re.compile(r'"(\d+(?:\.[\w.-]+)?)"\s*:\s*\{')
_STATES = {
    **dict.fromkeys("QWTH", JobState.QUEUED),  # Also waiting for its time, in transit, and held.
    **dict.fromkeys("RBSU", JobState.RUNNING),  # Also begun, and suspended in two ways.
    "E": JobState.ENDING,
    **dict.fromkeys("FX", JobState.ENDED),
}
_MOVED = "M"  # To another server. Its substate changes once it has ended there.
_WAITS_FOR_A_JOB = ("21", "22")
_STAGE_IN_FAILED, _DELETED, _STILL_MOVED = "37", "91", "94"
_OUT_OF_TIME = "-29"
_ENDINGS = {
    "271": "deleted",
    "265": "killed",
    _OUT_OF_TIME: "walltime exceeded",
    "-28": "CPU time exceeded",
    **dict.fromkeys(("-26", "-27"), "out of memory"),
    **dict.fromkeys(("-24", "-25"), "it used more CPUs than it asked for"),
    **dict.fromkeys(("-14", "-20", "-30"), "it lost a node"),
    **dict.fromkeys(("-16", "-17", "-18", "-19", "-22"), "one of the site's hooks ended it"),
    **dict.fromkeys(
        ("-1", "-2", "-3", "-4", "-10", "-13", "-21", "-23"), "it could not be started"
    ),
}
# If a job is deleted while it is free to start, PBS holds the jobs that depend on it for ever.
ORPHANED = JobStatus(
    JobState.QUEUED,
    Reason.ORPHANED,
    "it waits for a job that was deleted, so PBS will never start it; hpcckpt submit replaces it",
)


def read_qstat(reply: str) -> list[ListedJob]:
    """It uses no JSON parser, since qstat often prints invalid JSON in fields of no interest."""
    parts, jobs = _JOB_START.split(reply), []
    for number, fields in zip(parts[1::2], parts[2::2], strict=True):
        log = field("Output_Path", fields).replace("\\/", "/").partition(":")[2]
        depend = field("depend", fields) if field("job_state", fields) == "H" else ""
        lists = "".join(re.findall(r"\bafter(?:any|ok)(:[^,]*)", depend))
        waits_for = tuple(re.findall(r":(\d+\.[\w.-]+)", lists))
        job = JobId(number, field("Job_Name", fields))
        jobs.append(ListedJob(job, _status(fields), Path(log), waits_for))
    return jobs


def field(name: str, reply: str) -> str:
    match = re.search(rf'"{name}"\s*:\s*(?:"((?:[^"\\]|\\.)*)"|(-?\d+))', reply)
    return (match[1] or match[2] or "") if match else ""


def _status(fields: str) -> JobStatus:
    letter, substate = field("job_state", fields), field("substate", fields)
    comment, exit_status = field("comment", fields), field("Exit_status", fields)
    by_person = bool(set(field("Hold_Types", fields)) & set("uop"))
    if comment.startswith("Job held by") and not by_person:  # It stays after a release.
        comment = ""
    state = _STATES.get(letter)
    if letter == _MOVED:
        state = JobState.QUEUED if substate in ("", _STILL_MOVED) else JobState.ENDED
    if state is None:
        return unanswered(f"PBS gives its state as {letter!r}")
    reason, detail = Reason.ORDINARY, comment if state is JobState.QUEUED else ""
    if state is JobState.ENDED:
        detail = _ending(exit_status)
    if substate == _DELETED:
        reason = Reason.CANCELLED
    elif exit_status == _OUT_OF_TIME:
        reason = Reason.OUT_OF_TIME
    elif letter == "H":
        # PBS shows a dependency as a system hold. Any other hold was set by a person.
        waits = substate in _WAITS_FOR_A_JOB or (not substate and field("depend", fields))
        is_held = by_person or not waits or "too many failed attempts" in comment
        reason = Reason.HELD if is_held else Reason.DEPENDENCY
        detail = comment or ("on hold" if is_held else "waits for an earlier job")
    elif state is JobState.QUEUED and ("Can Never Run" in comment or substate == _STAGE_IN_FAILED):
        reason = Reason.CANNOT_START
    limit = field("walltime", fields.partition('"Resource_List"')[2].partition("}")[0])
    return JobStatus(state, reason, detail, seconds_of(limit))


def _ending(exit_status: str) -> str:
    if not exit_status:
        return "removed before it ran: it was deleted, or the job that it waited for failed"
    meaning = _ENDINGS.get(exit_status)
    return f"exit status {exit_status}" + (f" ({meaning})" if meaning else "")
