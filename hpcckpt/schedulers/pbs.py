"""PBS Professional and OpenPBS."""

import getpass
import os
import re
from collections.abc import Sequence
from pathlib import Path

from hpcckpt.commands import call
from hpcckpt.errors import Failure, InputError
from hpcckpt.schedulers.base import JobState, Refused, Scheduler, Waits, check_answered

_JOB_ID = re.compile(r"^(\d+(?:\.[\w.-]+)?)\s*$", re.MULTILINE)
_FINISHED, _UNKNOWN_ID = 35, 153
_DELETED = "91"  # The substate after qdel.
_OUT_OF_TIME = "-29"
_CANNOT_START = re.compile("Can Never Run|too many failed attempts to run")
# What qsub says of a script that it cannot read, and the server of a job that it rejects.
_REFUSALS = re.compile(
    r"usage:|directive error|illegal|unknown (queue|resource|or missing)|undefined attribute"
    r"|would exceed|maximum number of jobs|violates queue|rejected|is required|no active allocation"
    r"|access to queue is denied|queue is not enabled|unauthorized request|bad uid"
    r"|no default queue",
    re.IGNORECASE,
)
_ENDINGS = {-29: "walltime exceeded", -27: "out of memory", 271: "deleted", 265: "killed"}


class Pbs(Scheduler):
    title = "PBS"
    can_name_nodes = True
    has_reservations = True
    reservation_is_a_queue = True
    failure_spreads = True
    commands = ("qsub", "qstat")
    job_id_in_shell = "${PBS_JOBID-}"
    host_file_in_shell = '"$PBS_NODEFILE"'
    unsafe_in_paths = "\"'\\:"  # In -o, a colon ends a host name.
    out_of_time_in_log = "PBS: job killed: walltime"

    @staticmethod
    def select_with(select: object, hosts: Sequence[str]) -> str:
        """For the template: `COUNT:RESOURCES`, with a chunk of its own for each named host."""
        count, colon, resources = str(select).partition(":")
        chunks = [f"1:host={host}" for host in hosts]
        if unnamed := int(count) - len(hosts):
            chunks.append(str(unnamed))
        return "+".join(chunk + colon + resources for chunk in chunks)

    def by_hand(self, first: str, then: str | None) -> list[str]:
        if not then:
            return [f"qsub {first}"]
        return [f"write=$(qsub {first})", f'qsub -W depend="afterok:$write" {then}']

    def in_turn(self, runs: Sequence[tuple[str, str | None]]) -> list[str]:
        scripts = [script for pair in runs for script in pair if script]
        queue = 'jobs+=:$(qsub ${{jobs:+-W "depend=afterany$jobs"}} {})'
        return ["set -e", "jobs=''", *map(queue.format, scripts)]

    def check_paths(self) -> None:
        super().check_paths()
        if not str(self.run_dir).isascii():
            raise InputError(f"PBS takes only ASCII in a log's path, not {self.run_dir}.")

    def submit(self, script: Path, name: str, waits: Waits, avoid: Sequence[str]) -> str:
        options = ["-W", f"depend={waits.as_dependency()}"] if any(waits) else []
        # With PBS_DPREFIX set, qsub would not see the directives.
        env = {key: value for key, value in os.environ.items() if key != "PBS_DPREFIX"}
        reply = call("qsub", *options, "-N", name, str(script), env=env)
        ids = _JOB_ID.findall(reply.out)
        if not reply.ok or not ids:
            raise Refused(reply, _REFUSALS)
        return str(ids[-1])

    def query(self, job_id: str) -> JobState:
        reply = call("qstat", "-x", "-f", "-F", "json", job_id)
        if "job history" in reply.err:  # Where it is off, -x hides even running jobs.
            reply = call("qstat", "-f", "-F", "json", job_id)
        if _field("job_state", reply.out):
            return _state(reply.out)
        if reply.code in (_FINISHED, _UNKNOWN_ID):
            return JobState("ended", "PBS no longer knows it")
        return JobState("unknown", reply.complaint)

    def cancel(self, job_id: str) -> None:
        if (reply := call("qdel", job_id)).code not in (0, _FINISHED, _UNKNOWN_ID):
            raise Failure(f"qdel {job_id} failed: {reply.complaint}")

    def find(self, job_name: str) -> list[str]:
        reply = call("qselect", "-u", getpass.getuser(), "-N", job_name)
        check_answered(reply)
        return _JOB_ID.findall(reply.out)


def _state(reply: str) -> JobState:
    letter, comment = _field("job_state", reply), _field("comment", reply)
    exit_status = _field("Exit_status", reply)
    job = JobState(
        "running",
        name=_field("Job_Name", reply) or None,
        cancelled=_field("substate", reply) == _DELETED,
        out_of_time=exit_status == _OUT_OF_TIME,
    )
    cannot_start = bool(_CANNOT_START.search(comment))
    if letter in ("F", "X"):
        return job._replace(state="ended", detail=_ending(exit_status))
    if letter == "H":
        detail = comment or "waits for an earlier job"
        return job._replace(state="held", detail=detail, cannot_start=cannot_start)
    if letter in ("Q", "W", "T", "M"):
        return job._replace(state="queued", detail=comment, cannot_start=cannot_start)
    return job._replace(is_ending=letter == "E")


def _field(name: str, reply: str) -> str:
    """Not a JSON parser: what qstat prints is often invalid JSON, in fields of no interest here."""
    match = re.search(rf'"{name}"\s*:\s*(?:"((?:[^"\\]|\\.)*)"|(-?\d+))', reply)
    return (match[1] or match[2] or "") if match else ""


def _ending(exit_status: str) -> str:
    if not exit_status:
        return "removed before it ran: it was deleted, or the job that it waited for failed"
    meaning = _ENDINGS.get(int(exit_status))
    return f"exit status {exit_status}" + (f" ({meaning})" if meaning else "")


SCHEDULER = Pbs
