"""Slurm."""

import getpass
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.commands import Reply, call
from hpcckpt.errors import Failure, InputError, unknown
from hpcckpt.schedulers.base import Demand, JobState, Refused, Scheduler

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


class _Partition(NamedTuple):
    is_default: bool
    time_limit: str
    max_nodes: int  # Zero if there is no limit.


class Slurm(Scheduler):
    title = "Slurm"
    can_name_nodes = True
    can_exclude_nodes = True
    has_reservations = True
    takes_several_queues = True
    commands = ("sbatch", "squeue", "scancel")
    job_id_in_shell = "${SLURM_JOB_ID-}"
    # Inherited from the submitter's shell, one of these contradicts --mem and stops srun.
    unset_in_job = ("SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE")
    unsafe_in_paths = '"\\'

    def by_hand(self, first: str, then: str | None) -> list[str]:
        if not then:
            return [f"sbatch {first}"]
        return [
            f"write=$(sbatch --parsable {first})",
            f'sbatch --dependency="afterok:${{write%%;*}}" {then}',
        ]

    def submit(self, script: Path, after: str | None = None, avoid: Sequence[str] = ()) -> str:
        options = [f"--dependency=afterok:{after.partition(';')[0]}"] if after else []
        if avoid:
            options.append(f"--exclude={','.join(avoid)}")
        reply = self._call("sbatch", "--parsable", *options, str(script))
        # Sites wrap sbatch, and their wrappers add text.
        ids = re.findall(r"^(?:Submitted batch job )?(\d+(?:;\S+)?)\s*$", reply.out, re.MULTILINE)
        if not reply.ok or not ids:
            raise Refused(reply.complaint)
        return str(ids[-1])

    def query(self, job_id: str) -> JobState:
        number, cluster = _split(job_id)
        live = self._call("squeue", *cluster, "-h", "-t", "all", "-j", number, "-o", "%T|%r")
        if row := re.search(r"^([A-Z_]+)\|(.*)", live.out, re.MULTILINE):
            return _state(row[1], row[2])
        past = self._call("sacct", *cluster, "-j", number, "-X", "-n", "-P", "-o", "State")
        if past.ok and (row := re.match(r"\s*([A-Z_]+)([^|\n]*)", past.out)):
            return _state(row[1], row[2].strip())
        if live.ok or "Invalid job id" in live.err:
            return JobState("ended", "Slurm no longer knows it")
        return JobState("unknown", live.complaint)

    def cancel(self, job_id: str) -> None:
        number, cluster = _split(job_id)
        if not (reply := self._call("scancel", *cluster, number)).ok:
            raise Failure(f"scancel {number} failed: {reply.complaint}")

    def find(self, job_name: str) -> list[str]:
        reply = self._call("squeue", "-h", "-u", getpass.getuser(), "-n", job_name, "-o", "%i|%j")
        return re.findall(rf"^(\d+)\|{job_name}$", reply.out, re.MULTILINE)

    def check_limits(self, demand: Demand) -> None:
        partitions = self._partitions()
        if partitions and demand.queue and demand.queue not in partitions:
            raise unknown("partition", demand.queue, partitions)
        defaults = (name for name, partition in partitions.items() if partition.is_default)
        name = demand.queue or next(defaults, "")
        if name not in partitions:
            return
        partition, nodes = partitions[name], self._nodes(name)
        offered = min(partition.max_nodes or len(nodes), len(nodes))
        if 0 < offered < demand.nodes or demand.walltime > _seconds(partition.time_limit):
            raise InputError(
                f"partition {name} takes up to {offered} node(s) for {partition.time_limit}, and "
                f"the run asks for {demand.nodes} for {text.clock(demand.walltime)}. Change "
                f"--nodes or --walltime, or --queue (there are: {', '.join(sorted(partitions))})."
            )
        memory = max((node.memory for node in nodes), default=0)
        if text.GIB < memory < demand.node_memory:  # Where it is not scheduled, Slurm says 1 MB.
            raise InputError(
                f"the run needs about {text.size(demand.node_memory)} of memory on each node, and "
                f"the largest node of {name} has {text.size(memory)}. Use more nodes or a smaller "
                "--size."
            )

    def can_run_without(self, hosts: Sequence[str], script: Path, nodes: int) -> bool:
        trial = self._call("sbatch", "--test-only", f"--exclude={','.join(hosts)}", str(script))
        partition = re.search(r"in partition (\S+)", trial.err)
        if not trial.ok or not partition:
            return False
        usable = {node.name for node in self._nodes(partition[1]) if node.usable}
        return len(usable - set(hosts)) >= nodes

    def exclude(self, job_id: str, hosts: Sequence[str]) -> None:
        change = [f"JobId={job_id}", f"ExcNodeList={','.join(hosts)}"]
        if not (reply := self._call("scontrol", "update", *change)).ok:
            raise Failure(reply.complaint)

    def _partitions(self) -> dict[str, _Partition]:
        listing = self._sinfo("-a", "-o", "%P|%l|%s")
        return {
            name.rstrip("*"): _Partition(name.endswith("*"), limit, int(most or 0))
            for name, limit, most in re.findall(r"^(\S+)\|(\S+)\|\d+-?(\d*)", listing, re.MULTILINE)
        }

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
        if not self.account and "SBATCH_ACCOUNT" in os.environ:
            env["SBATCH_ACCOUNT"] = os.environ["SBATCH_ACCOUNT"]
        return call(*argv, env=env)


def _split(job_id: str) -> tuple[str, list[str]]:
    number, _, cluster = job_id.partition(";")
    return number, ["-M", cluster] if cluster else []


def _state(word: str, reason: str) -> JobState:
    if word in _FINAL or reason == "DependencyNeverSatisfied":
        detail = f"{word} {'' if reason == 'None' else reason}".strip()
        # Slurm itself cancels a read whose write has failed, and gives that as the reason.
        by_user = word == "CANCELLED" and reason != "DependencyNeverSatisfied"
        return JobState("ended", detail, cancelled=by_user)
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
