"""Slurm."""

import getpass
import os
import re
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.commands import Reply, call
from hpcckpt.errors import Failure, InputError, unknown
from hpcckpt.jobs.schedulers import JobState, Refused, Scheduler, job_name
from hpcckpt.plan.refusals import check_memory

_FINAL = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "BOOT_FAIL", "DEADLINE", "PREEMPTED"),
}
# These would beat the script's directives, filter a query, or leak from an enclosing job.
_INHERITED = re.compile(r"(SBATCH|SRUN|SQUEUE|SINFO|SCANCEL|SACCT|SLURM)_(?!CONF|JWT|CLUSTERS)")
_UNUSABLE = re.compile(r"down|drain|drng|fail|maint|inval|futr|resv|\*")


class _Node(NamedTuple):
    name: str
    usable: bool
    memory: int


class Slurm(Scheduler):
    commands = ("sbatch", "squeue", "scancel")
    job_id_in_shell = "${SLURM_JOB_ID-}"
    unsafe_in_paths = '"\\'

    def by_hand(self, first: str, then: str | None) -> list[str]:
        if not then:
            return [f"sbatch {first}"]
        return [
            f"write=$(sbatch --parsable {first})",
            f'sbatch --dependency="afterok:${{write%%;*}}" {then}',
        ]

    def submit(self, job: str, after: str | None) -> str:
        options = [f"--dependency=afterok:{after.partition(';')[0]}"] if after else []
        if job == "read" and self.run.plan.settings.avoid_writers and not after:
            options += [f"--exclude={hosts}" for hosts in filter(None, [self._avoidable_writers()])]
        reply = self._call("sbatch", "--parsable", *options, str(self.run.script(job)))
        # Sites wrap sbatch, and their wrappers add text.
        ids = re.findall(r"^(?:Submitted batch job )?(\d+(?:;\S+)?)\s*$", reply.out, re.MULTILINE)
        if reply.code or not ids:
            raise Refused(reply.complaint)
        return str(ids[-1])

    def query(self, job_id: str) -> JobState:
        number, cluster = _split(job_id)
        live = self._call("squeue", *cluster, "-h", "-t", "all", "-j", number, "-o", "%T|%r")
        if row := re.search(r"^([A-Z_]+)\|(.*)", live.out, re.MULTILINE):
            return _state(row[1], row[2])
        past = self._call("sacct", *cluster, "-j", number, "-X", "-n", "-P", "-o", "State")
        if not past.code and (row := re.match(r"\s*([A-Z_]+)([^|\n]*)", past.out)):
            return _state(row[1], row[2].strip())
        if not live.code or "Invalid job id" in live.err:
            return JobState("ended", "Slurm no longer knows it")
        return JobState("unknown", live.complaint)

    def cancel(self, job_id: str) -> None:
        number, cluster = _split(job_id)
        if (reply := self._call("scancel", *cluster, number)).code:
            raise Failure(f"scancel {number} failed: {reply.complaint}")

    def find(self, job: str) -> list[str]:
        name, user = job_name(self.run, job), getpass.getuser()
        reply = self._call("squeue", "-h", "-u", user, "-n", name, "-o", "%i|%j")
        return re.findall(rf"^(\d+)\|{name}$", reply.out, re.MULTILINE)

    def check_limits(self) -> None:
        plan = self.run.plan
        if plan.site.queues or plan.site.queue_option != "partition":
            return
        rows = re.findall(r"^(\S+)\|(\S+)\|\d+-?(\d*)", self._sinfo("-a", "-o", "%P|%l|%s"), re.M)
        names = {name.rstrip("*") for name, _, _ in rows}
        if rows and plan.queue and plan.queue.target not in names:
            raise unknown("partition", plan.queue.target, names)
        wanted = max(plan.write.nodes, plan.read.nodes)
        for name, limit, most in rows:
            if name.rstrip("*") != plan.queue.target if plan.queue else not name.endswith("*"):
                continue
            name, nodes = name.rstrip("*"), self._nodes(name.rstrip("*"))
            offered = min(int(most or len(nodes)), len(nodes))
            if 0 < offered < wanted or plan.settings.walltime > _seconds(limit):
                raise InputError(
                    f"partition {name} takes up to {offered} node(s) for {limit}, and the run asks "
                    f"for {wanted} for {text.clock(plan.settings.walltime)}. Change --nodes or "
                    f"--walltime, or --queue (there are: {', '.join(sorted(names))})."
                )
            memory = max((node.memory for node in nodes), default=0)
            if memory > text.GIB:  # Where memory is not scheduled, Slurm says 1 MB.
                check_memory(plan, memory, f"the largest node of {name} has")

    def keep_read_off_writers(self) -> str:
        """For the end of the write job. Says what it did."""
        jobs = self.find("read")
        if not jobs:
            return "no read job is queued yet; hpcckpt submit RUN will keep it off these nodes."
        if not (hosts := self._avoidable_writers()):
            return "too few other nodes are up, so the read job may use the writers' nodes."
        reply = self._call("scontrol", "update", f"JobId={jobs[-1]}", f"ExcNodeList={hosts}")
        if reply.code:
            return f"the read job may use the writers' nodes: {reply.complaint}"
        return f"read job {jobs[-1]} will stay off the writers' nodes."

    def _avoidable_writers(self) -> str:
        """The writers' nodes, if the read job can certainly run without them."""
        _, record = self.run.last_write() or (None, None)
        writers = {node.host for node in record.hosts} if record else set()
        exclude = ",".join(sorted(writers))
        trial = self._call(
            "sbatch", "--test-only", f"--exclude={exclude}", str(self.run.script("read"))
        )
        partition = re.search(r"in partition (\S+)", trial.err)
        if not writers or trial.code or not partition:
            return ""
        others = [n for n in self._nodes(partition[1]) if n.usable and n.name not in writers]
        return exclude if len(others) >= self.run.plan.read.nodes else ""

    def _nodes(self, partition: str) -> list[_Node]:
        listing = self._sinfo("-N", "-p", partition, "-o", "%N|%t|%m")
        return [
            _Node(name, not _UNUSABLE.search(state), int(megabytes) * text.MIB)
            for name, state, megabytes in re.findall(r"^(\S+)\|(\S+)\|(\d+)", listing, re.MULTILINE)
        ]

    def _sinfo(self, *args: str) -> str:
        return self._call("sinfo", "-h", *args).out

    def _call(self, *argv: str) -> Reply:
        env = {name: value for name, value in os.environ.items() if not _INHERITED.match(name)}
        if not self.run.plan.settings.account and "SBATCH_ACCOUNT" in os.environ:
            env["SBATCH_ACCOUNT"] = os.environ["SBATCH_ACCOUNT"]
        return call(*argv, env=env)


def _split(job_id: str) -> tuple[str, list[str]]:
    number, _, cluster = job_id.partition(";")
    return number, ["-M", cluster] if cluster else []


def _state(word: str, reason: str) -> JobState:
    if word in _FINAL or reason == "DependencyNeverSatisfied":
        return JobState("ended", f"{word} {'' if reason == 'None' else reason}".strip())
    if word == "PENDING":
        if reason == "Dependency":
            return JobState("held", "waits for the write job")
        return JobState("queued", "" if reason == "None" else reason)
    return JobState("running", "" if word == "RUNNING" else word)


def _seconds(limit: str) -> float:
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)
    if not match:
        return float("inf")
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


SCHEDULER = Slurm
