"""PBS Professional and OpenPBS."""

import getpass
import os
import re
from collections.abc import Sequence
from pathlib import Path

from hpcckpt.commands import call
from hpcckpt.errors import Failure, InputError
from hpcckpt.schedulers.base import JobState, Refused, Scheduler

_JOB_ID = re.compile(r"^(\d+(?:\.[\w.-]+)?)\s*$", re.MULTILINE)
_FINISHED, _UNKNOWN_ID = 35, 153
_DELETED = "91"  # The substate after qdel.
_ENDINGS = {-29: "walltime exceeded", -27: "out of memory", 271: "deleted", 265: "killed"}


class Pbs(Scheduler):
    title = "PBS"
    can_name_nodes = True
    has_reservations = True
    reservation_is_a_queue = True
    commands = ("qsub", "qstat")
    job_id_in_shell = "${PBS_JOBID-}"
    host_file_in_shell = '"$PBS_NODEFILE"'
    unsafe_in_paths = "\"'\\:"  # In -o, a colon ends a host name.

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

    def check_paths(self) -> None:
        super().check_paths()
        if not str(self.run_dir).isascii():
            raise InputError(f"PBS takes only ASCII in a log's path, not {self.run_dir}.")

    def submit(self, script: Path, after: str | None = None, avoid: Sequence[str] = ()) -> str:
        options = ["-W", f"depend=afterok:{after}"] if after else []
        # With PBS_DPREFIX set, qsub would not see the directives.
        env = {name: value for name, value in os.environ.items() if name != "PBS_DPREFIX"}
        reply = call("qsub", *options, str(script), env=env)
        ids = _JOB_ID.findall(reply.out)
        if not reply.ok or not ids:
            raise Refused(reply.complaint)
        return str(ids[-1])

    def query(self, job_id: str) -> JobState:
        reply = call("qstat", "-x", "-f", "-F", "json", job_id)
        if "job history" in reply.err:  # Where it is off, -x hides even running jobs.
            reply = call("qstat", "-f", "-F", "json", job_id)
        state, comment = _field("job_state", reply.out), _field("comment", reply.out)
        if state in ("F", "X"):
            was_deleted = _field("substate", reply.out) == _DELETED
            return JobState("ended", _ending(_field("Exit_status", reply.out)), was_deleted)
        if state == "H":
            return JobState("held", comment or "waits for the write job")
        if state in ("Q", "W", "T", "M"):
            return JobState("queued", comment)
        if state:
            return JobState("running")
        if reply.code in (_FINISHED, _UNKNOWN_ID):
            return JobState("ended", "PBS no longer knows it")
        return JobState("unknown", reply.complaint)

    def cancel(self, job_id: str) -> None:
        if (reply := call("qdel", job_id)).code not in (0, _FINISHED, _UNKNOWN_ID):
            raise Failure(f"qdel {job_id} failed: {reply.complaint}")

    def find(self, job_name: str) -> list[str]:
        reply = call("qselect", "-u", getpass.getuser(), "-N", job_name)
        return _JOB_ID.findall(reply.out)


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
