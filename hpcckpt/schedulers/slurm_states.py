"""What squeue and sacct print, in hpcckpt's terms.

The words are those of job_state_string() and job_state_reason.c in Slurm's source.
"""

import re
from pathlib import Path

from hpcckpt.commands import Reply
from hpcckpt.schedulers.states import JobId, JobState, ListedJob, Reason, State, unanswered

# The last three may hold any text, so a mark that none of them has sets them apart.
SQUEUE_FORMAT = "%i|%T|%P|%l|%r|~|%j|~|%o"
SACCT_FORMAT = "JobID,State,Timelimit,JobName"
_SQUEUE_HEADER = "JOBID|STATE|"
_NO_CLUSTER = "Could not establish a configuration source"  # Slurm is installed, and no more.
_SQUEUE_ROW = re.compile(r"(\d[^|]*)\|([^|]+)\|([^|]*)\|([^|]*)\|(.*?)\|~\|(.*?)\|~\|(.*)")
_SACCT_ROW = re.compile(r"^(\d+)\|([A-Z_]+)([^|\n]*)\|([^|\n]*)\|(.*)", re.MULTILINE)

_STATES = {
    word: state
    for state, words in (
        (State.QUEUED, "PENDING REQUEUED REQUEUE_FED EXPEDITING REQUEUE_HOLD SPECIAL_EXIT"),
        (State.QUEUED, "RESV_DEL_HOLD"),
        (State.RUNNING, "RUNNING CONFIGURING RESIZING SIGNALING SUSPENDED STOPPED"),
        (State.ENDING, "COMPLETING STAGE_OUT"),
        (State.ENDED, "COMPLETED FAILED CANCELLED TIMEOUT OUT_OF_MEMORY NODE_FAIL BOOT_FAIL"),
        (State.ENDED, "DEADLINE PREEMPTED"),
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
# These come from the request itself. All other reasons pass by themselves: a full queue, a limit
# on all of a user's or a group's jobs, a node or partition that is down, or a time yet to come.
_CANNOT_START = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|MaxMemPerLimit|DeadLine"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|.*not (in group )?permitted to use this partition.*|.*so it can't use this partition.*"
    r"|QOSMin\w+|(QOS|Assoc)Max\w+Per(Job|Node)\w*|ReservationInvalid|Reservation .* is invalid"
)
_DEPENDENCY_FAILED = "DependencyNeverSatisfied"


def read_squeue(reply: Reply) -> tuple[list[ListedJob], JobState | None]:
    """The jobs, and the state of all others if this may not be the whole list.

    Sites wrap squeue and add text, so it is the header that shows an answer to be one. squeue
    prints it for an empty queue too.
    """
    jobs, cluster, has_header, is_whole = [], "", False, reply.ok and "error" not in reply.err
    for line in filter(None, map(str.strip, reply.out.splitlines())):
        if row := _SQUEUE_ROW.fullmatch(line):
            number, word, partitions, limit, reason, name, script = row.groups()
            state = job_state(word, reason, partitions, limit)
            jobs.append(ListedJob(JobId(number, name, cluster), state, Path(script)))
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
    """Only jobs that have ended. One whose end the database missed is RUNNING there for ever."""
    jobs = [
        ListedJob(JobId(number, name), job_state(word, by_whom.strip(), "", limit))
        for number, word, by_whom, limit, name in _SACCT_ROW.findall(reply.out)
    ]
    return [job for job in jobs if reply.ok and not job.state.may_live]


def job_state(word: str, why: str, partitions: str = "", limit: str = "") -> JobState:
    state, why = _STATES.get(word), "" if why == "None" else why
    if state is None:
        return unanswered(f"Slurm calls it {word}")
    reason, detail = Reason.ORDINARY, why if word in ("PENDING", "RUNNING") else f"{word} {why}"
    if state is State.QUEUED:
        if word in _HELD_STATES or _HELD.fullmatch(why):
            reason = Reason.HELD
        elif why == "Dependency":
            reason, detail = Reason.DEPENDENCY, "waits for an earlier job"
        # Of several partitions, the reason is that of only one.
        elif why == _DEPENDENCY_FAILED or (_CANNOT_START.fullmatch(why) and "," not in partitions):
            reason = Reason.CANNOT_START
    elif word == "TIMEOUT":
        reason = Reason.OUT_OF_TIME
    elif word == "CANCELLED" and why != _DEPENDENCY_FAILED:  # Slurm itself cancels such a job.
        reason = Reason.CANCELLED
    return JobState(state, reason, detail.strip(), seconds_of(limit))


def seconds_of(limit: str) -> int:
    """Zero for no limit."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)
    days, hours, minutes, seconds = (
        int(part or 0) for part in (match.groups() if match else "0000")
    )
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
