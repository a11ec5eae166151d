"""Parses the output of squeue and sacct.

The words are those of job_state_string() and job_state_reason.c in Slurm's source.
"""

import re
from pathlib import Path

from hpcckpt.commands import Reply
from hpcckpt.schedulers.states import (
    JobId,
    JobState,
    JobStatus,
    ListedJob,
    Reason,
    seconds_of,
    unanswered,
)

# The last three fields are free text that may hold a bar, so they get a longer separator.
SQUEUE_FORMAT = "%i|%T|%P|%l|%r|~|%j|~|%o"
SACCT_FORMAT = "JobID,State,Timelimit,JobName"
_SQUEUE_HEADER = "JOBID|STATE|"
_NO_CLUSTER = "Could not establish a configuration source"  # Installed, but not configured.
_SQUEUE_ROW = re.compile(r"(\d[^|]*)\|([^|]+)\|([^|]*)\|([^|]*)\|(.*?)\|~\|(.*?)\|~\|(.*)")
_SACCT_ROW = re.compile(r"^(\d+)\|([A-Z_]+)([^|\n]*)\|([^|\n]*)\|(.*)", re.MULTILINE)

_STATES = {
    word: state
    for state, words in (
        (JobState.QUEUED, "PENDING REQUEUED REQUEUE_FED EXPEDITING REQUEUE_HOLD SPECIAL_EXIT"),
        (JobState.QUEUED, "RESV_DEL_HOLD"),
        (JobState.RUNNING, "RUNNING CONFIGURING RESIZING SIGNALING SUSPENDED STOPPED"),
        (JobState.ENDING, "COMPLETING STAGE_OUT"),
        (JobState.ENDED, "COMPLETED FAILED CANCELLED TIMEOUT OUT_OF_MEMORY NODE_FAIL BOOT_FAIL"),
        (JobState.ENDED, "DEADLINE PREEMPTED"),
        # REVOKED is left unknown: another cluster of a federation has taken the job.
    )
    for word in words.split()
}
_HELD_STATES = ("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD")
# For some reasons squeue prints a sentence in place of the code, so each has both forms.
_HELD = re.compile(
    r"JobHeld(Admin|User)|JobHoldMaxRequeue|ReservationDeleted|Reservation .* was deleted"
    r"|.*requeued (held|in held state|in special exit state)"
)
# These reasons lie in the request itself. Waiting cures all others, such as a full queue, a limit
# on a user's jobs in total, a node that is down, or a start time in the future.
_CANNOT_START = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|MaxMemPerLimit|DeadLine"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|.*not (in group )?permitted to use this partition.*|.*so it can't use this partition.*"
    r"|QOSMin\w+|(QOS|Assoc)Max\w+Per(Job|Node)\w*|ReservationInvalid|Reservation .* is invalid"
)
_DEPENDENCY_FAILED = "DependencyNeverSatisfied"


def read_squeue(reply: Reply) -> tuple[list[ListedJob], JobStatus | None]:
    """Returns the jobs, and the status of unlisted jobs if the list may be incomplete.

    Sites wrap squeue and add text of their own, so a reply counts only if it has squeue's header.
    squeue prints that for an empty queue too.
    """
    jobs, cluster, has_header, is_whole = [], "", False, reply.ok and "error" not in reply.err
    for line in filter(None, map(str.strip, reply.out.splitlines())):
        if row := _SQUEUE_ROW.fullmatch(line):
            number, word, partitions, limit, reason, name, script = row.groups()
            status = job_status(word, reason, partitions, limit)
            jobs.append(ListedJob(JobId(number, name, cluster), status, Path(script)))
        elif line.startswith("CLUSTER: "):
            cluster = line.removeprefix("CLUSTER: ")
        elif line.startswith(_SQUEUE_HEADER):
            has_header = True
        elif has_header and line[0].isdigit():
            is_whole = False
    if is_whole and has_header:
        return jobs, None
    was_asked = reply.was_started and _NO_CLUSTER not in reply.err
    return jobs, unanswered(f"squeue: {reply.complaint[:300]}", was_asked)


def read_sacct(reply: Reply) -> list[ListedJob]:
    """Returns only jobs that have ended: sacct says RUNNING for ever if it missed a job's end."""
    jobs = [
        ListedJob(JobId(number, name), job_status(word, by_whom.strip(), "", limit))
        for number, word, by_whom, limit, name in _SACCT_ROW.findall(reply.out)
    ]
    return [job for job in jobs if reply.ok and not job.status.may_live]


def job_status(word: str, why: str, partitions: str = "", limit: str = "") -> JobStatus:
    """Translates Slurm's state (`word`) and reason (`why`)."""
    state, why = _STATES.get(word), "" if why == "None" else why
    if state is None:
        return unanswered(f"Slurm calls it {word}")
    reason, detail = Reason.ORDINARY, why if word in ("PENDING", "RUNNING") else f"{word} {why}"
    if state is JobState.QUEUED:
        if word in _HELD_STATES or _HELD.fullmatch(why):
            reason = Reason.HELD
        elif why == "Dependency":
            reason, detail = Reason.DEPENDENCY, "waits for an earlier job"
        # A job in several partitions shows the reason of one, and may still start in another.
        elif why == _DEPENDENCY_FAILED or (_CANNOT_START.fullmatch(why) and "," not in partitions):
            reason = Reason.CANNOT_START
    elif word == "TIMEOUT":
        reason = Reason.OUT_OF_TIME
    elif word == "CANCELLED" and why != _DEPENDENCY_FAILED:  # Slurm itself cancels such a job.
        reason = Reason.CANCELLED
    return JobStatus(state, reason, detail.strip(), seconds_of(limit))
