"""Slurm."""

import getpass
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.commands import Reply, call
from hpcckpt.errors import Failure, InputError, unknown
from hpcckpt.parsing.hosts import expand
from hpcckpt.schedulers.base import Demand, JobState, Refused, Scheduler, Waits, check_answered
from hpcckpt.schedulers.slurm_variables import (
    directives_of,
    environment_for,
    ignored_with,
    values_in,
)

_FINAL = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "BOOT_FAIL", "DEADLINE", "PREEMPTED"),
}
# Reasons for pending that come from the request itself, unlike a full queue or a node that is down.
_CANNOT_START = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)|MaxMemPerLimit"
    r"|(Account|QOS)NotAllowed|QOSMin\w+|(QOS|Assoc)Max\w+Per(Job|Node)\w*"
)
# What sbatch says of a script that it cannot read, and the controller of a job that it rejects.
_REFUSALS = re.compile(
    r"unrecognized option|invalid (option|directive|--|numeric|partition|account|qos|wckey)"
    r"|invalid (feature|node|generic resource|license|time limit)|mutually exclusive|batch script"
    r"|requested (node|partition|time|reservation|GRES)|violates accounting|permission denied"
    r"|specification (invalid|can not be satisfied)|more processors requested|dependency problem"
    r"|no partition specified|not permitted to use|access denied to|partition not available",
    re.IGNORECASE,
)
_UNUSABLE = re.compile(r"down|drain|drng|fail|maint|inval|futr|\*")


class _Node(NamedTuple):
    name: str
    usable: bool
    is_reserved: bool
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
    out_of_time_in_log = r"JOB {id} ON \S+ CANCELLED AT \S+ DUE TO TIME LIMIT"

    @staticmethod
    def excluded_by(directives: Sequence[str]) -> list[str]:
        """A later --exclude replaces an earlier one, so it must repeat these lists."""
        return values_in(directives, "--exclude", "-x")

    def by_hand(self, first: str, then: str | None) -> list[str]:
        if not then:
            return [f"sbatch {first}"]
        return [
            f"write=$(sbatch --parsable {first})",
            f'sbatch --dependency="afterok:${{write%%;*}}" {then}',
        ]

    def in_turn(self, runs: Sequence[tuple[str, str | None]]) -> list[str]:
        lines = ["set -e", "jobs=''"]
        for first, then in runs:
            behind = '${jobs:+"--dependency=afterany$jobs"}'
            lines += [f"job=$(sbatch --parsable {behind} {first})", "jobs+=:${job%%;*}"]
            if then:
                after = '--dependency="afterok:${job%%;*}"'
                lines += [f"job=$(sbatch --parsable {after} {then})", "jobs+=:${job%%;*}"]
        return lines

    def submit(self, script: Path, name: str, waits: Waits, avoid: Sequence[str]) -> str:
        options = [f"--dependency={waits.as_dependency()}"] if any(waits) else []
        reply = self._sbatch(script, avoid, "--parsable", *options, f"--job-name={name}")
        # Sites wrap sbatch, and their wrappers add text.
        ids = re.findall(r"^(?:Submitted batch job )?(\d+(?:;\S+)?)\s*$", reply.out, re.MULTILINE)
        if not reply.ok or not ids:
            raise Refused(reply, _REFUSALS)
        return str(ids[-1])

    def query(self, job_id: str) -> JobState:
        number, cluster = _split(job_id)
        live = self._call("squeue", *cluster, "-h", "-t", "all", "-j", number, "-o", "%T|%r|%P|%j")
        if row := re.search(r"^[A-Z_]+\|.*", live.out, re.MULTILINE):
            return _state(*row[0].split("|", 3))
        if not live.ok and "Invalid job id" not in live.err:
            # Ids start again after a reset, so sacct may tell of an older job than ours.
            return JobState("unknown", live.complaint)
        past = self._call("sacct", *cluster, "-j", number, "-X", "-n", "-P", "-o", "State,JobName")
        if past.ok and (row := re.match(r"\s*([A-Z_]+)([^|\n]*)(?:\|(.*))?", past.out)):
            return _state(row[1], row[2].strip(), name=row[3])
        return JobState("ended", "Slurm no longer knows it")

    def cancel(self, job_id: str) -> None:
        number, cluster = _split(job_id)
        if not (reply := self._call("scancel", *cluster, number)).ok:
            raise Failure(f"scancel {number} failed: {reply.complaint}")

    def find(self, job_name: str) -> list[str]:
        reply = self._call("squeue", "-h", "-u", getpass.getuser(), "-n", job_name, "-o", "%i|%j")
        check_answered(reply)
        return re.findall(rf"^(\d+)\|{job_name}$", reply.out, re.MULTILINE)

    def ignored_variables(self, script: Path) -> list[str]:
        return ignored_with(_text_of(script))

    def check_limits(self, demand: Demand) -> None:
        partitions = self._partitions()
        asked = demand.queue or environment_for().get("SBATCH_PARTITION", "")
        defaults = [name for name, partition in partitions.items() if partition.is_default]
        names = asked.split(",") if asked and partitions else defaults
        for name in names:
            if name not in partitions:
                raise unknown("partition", name, partitions)
        misfits = [self._misfit(demand, name, partitions) for name in names]
        if misfits and all(misfits):  # Of several partitions, one that fits is enough.
            raise InputError("\nAlso, ".join(filter(None, misfits)))

    def can_run_without(self, hosts: Sequence[str], script: Path, nodes: int) -> bool:
        trial = self._sbatch(script, hosts, "--test-only")
        partition = re.search(r"in partition (\S+)", trial.err)
        if not trial.ok or not partition:
            return False
        content = _text_of(script)
        directives = directives_of(content)
        reservations = values_in(directives, "--reservation")
        reservation = environment_for(content).get("SBATCH_RESERVATION") or ",".join(reservations)
        usable = [node for node in self._nodes(partition[1]) if node.usable]
        if reservation:
            candidates = {node.name for node in usable} & self._reserved_by(reservation)
        else:
            candidates = {node.name for node in usable if not node.is_reserved}
        return len(candidates - {*hosts, *expand(",".join(self.excluded_by(directives)))}) >= nodes

    def exclude(self, job_id: str, hosts: Sequence[str]) -> None:
        shown = self._call("scontrol", "show", "job", job_id)
        if not (already := re.search(r"\bExcNodeList=(\S*)", shown.out)):
            raise Failure(shown.complaint)
        excluded = hosts if already[1] in ("", "(null)") else [already[1], *hosts]
        change = [f"JobId={job_id}", f"ExcNodeList={','.join(excluded)}"]
        if not (reply := self._call("scontrol", "update", *change)).ok:
            raise Failure(reply.complaint)

    def _misfit(self, demand: Demand, name: str, partitions: dict[str, _Partition]) -> str | None:
        """Why this partition cannot run the job, if it cannot."""
        partition, nodes = partitions[name], self._nodes(name)
        offered = min(partition.max_nodes or len(nodes), len(nodes))
        if 0 < offered < demand.nodes or demand.walltime > _seconds(partition.time_limit):
            return (
                f"partition {name} takes up to {offered} node(s) for {partition.time_limit}, and "
                f"the run asks for {demand.nodes} for {text.clock(demand.walltime)}. Change "
                f"--nodes or --walltime, or --queue (there are: {', '.join(sorted(partitions))})."
            )
        members = {node.name for node in nodes}
        if members and (strangers := sorted(set(expand(self.nodelist)) - members)):
            return f"partition {name} has no node {strangers[0]}. Change --nodelist or --queue."
        if members and (left := len(members - set(expand(self.excluded)))) < demand.nodes:
            return (
                f"--exclude leaves {text.count(left, 'node')} of partition {name}, and the run "
                f"asks for {demand.nodes}. Exclude fewer, or change --nodes or --queue."
            )
        memory = max((node.memory for node in nodes), default=0)
        if text.GIB < memory < demand.node_memory:  # Where it is not scheduled, Slurm says 1 MB.
            return (
                f"the run needs about {text.size(demand.node_memory)} of memory on each node, and "
                f"the largest node of {name} has {text.size(memory)}. Use more nodes."
            )
        return None

    def _reserved_by(self, reservations: str) -> set[str]:
        """The nodes of these reservations, which commas join."""
        listing = self._call("scontrol", "--oneliner", "show", "reservation").out
        rows = re.findall(r"^ReservationName=(\S+) .*?\bNodes=(\w\S*)", listing, re.MULTILINE)
        return set(
            expand(",".join(nodes for name, nodes in rows if name in reservations.split(",")))
        )

    def _partitions(self) -> dict[str, _Partition]:
        listing = self._sinfo("-a", "-o", "%P|%l|%s")
        return {
            name.rstrip("*"): _Partition(name.endswith("*"), limit, int(most or 0))
            for name, limit, most in re.findall(r"^(\S+)\|(\S+)\|\d+-?(\d*)", listing, re.MULTILINE)
        }

    def _nodes(self, partition: str) -> list[_Node]:
        listing = self._sinfo("-N", "-p", partition, "-o", "%N|%t|%m")
        return [
            _Node(name, not _UNUSABLE.search(state), "resv" in state, int(megabytes) * text.MIB)
            for name, state, megabytes in re.findall(r"^(\S+)\|(\S+)\|(\d+)", listing, re.MULTILINE)
        ]

    def _sinfo(self, *args: str) -> str:
        return self._call("sinfo", "-h", *args).out

    def _sbatch(self, script: Path, avoid: Sequence[str], *options: str) -> Reply:
        content = _text_of(script)
        if avoid:
            excluded = [*self.excluded_by(directives_of(content)), *avoid]
            options = (*options, f"--exclude={','.join(excluded)}")
        return call("sbatch", *options, str(script), env=environment_for(content))

    def _call(self, *argv: str) -> Reply:
        return call(*argv, env=environment_for())


def _text_of(script: Path) -> str:
    return script.read_text(errors="replace")


def _split(job_id: str) -> tuple[str, list[str]]:
    number, _, cluster = job_id.partition(";")
    return number, ["-M", cluster] if cluster else []


def _state(word: str, reason: str, partitions: str = "", name: str | None = None) -> JobState:
    detail = "" if reason == "None" else reason
    if word in _FINAL or reason == "DependencyNeverSatisfied":
        # Slurm itself cancels a read whose write has failed, and gives that as the reason.
        by_user = word == "CANCELLED" and reason != "DependencyNeverSatisfied"
        detail = f"{word} {detail}".strip()
        return JobState("ended", detail, by_user, name, out_of_time=word == "TIMEOUT")
    if word != "PENDING":
        detail = "" if word == "RUNNING" else word
        return JobState("running", detail, name=name, is_ending=word == "COMPLETING")
    if reason == "Dependency":
        return JobState("held", "waits for an earlier job", name=name)
    # Of several partitions, the reason is that of only one.
    cannot_start = bool(_CANNOT_START.fullmatch(reason)) and "," not in partitions
    return JobState("queued", detail, name=name, cannot_start=cannot_start)


def _seconds(limit: str) -> float:
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)
    if not match:
        return float("inf")
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


SCHEDULER = Slurm
