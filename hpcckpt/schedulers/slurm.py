"""Slurm."""

import contextlib
import functools
import getpass
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.commands import Reply, call
from hpcckpt.errors import Failure, InputError, unknown
from hpcckpt.parsing.hosts import expand
from hpcckpt.schedulers import slurm_states
from hpcckpt.schedulers.base import Demand, NotChecked, Refused, Scheduler, Waits, says_no
from hpcckpt.schedulers.slurm_variables import (
    directives_of,
    environment_for,
    ignored_with,
    values_in,
)
from hpcckpt.schedulers.states import JobId, JobState, ListedJob, Listing, unanswered

# What sbatch says of a script that it cannot read, and the controller of a job that it rejects.
_REFUSALS = re.compile(
    r"unrecognized option|invalid (option|directive|--|numeric|partition|account|qos|wckey)"
    r"|invalid (feature|node|generic resource|license|time limit)|mutually exclusive|batch script"
    r"|requested (node|partition|time|reservation|GRES)|violates accounting|permission denied"
    r"|specification (invalid|can not be satisfied)|more processors requested|dependency problem"
    r"|no partition specified|not permitted to use|access denied to|partition not available"
    r"|for instance: #!|unix line breaks",  # The last lines of two longer errors.
    re.IGNORECASE,
)
_TRIAL_REFUSALS = re.compile(f"{_REFUSALS.pattern}|allocation failure", re.IGNORECASE)
_JOB_ID = re.compile(
    r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", re.MULTILINE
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
    cluster_in_shell = "${SLURM_CLUSTER_NAME-}"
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

    def submit(self, script: Path, name: str, waits: Waits, avoid: Sequence[str]) -> JobId:
        options = [f"--dependency={waits.as_dependency()}"] if any(waits) else []
        reply = self._sbatch(script, avoid, "--parsable", *options, f"--job-name={name}")
        # Sites wrap sbatch, and their wrappers add text.
        ids = _JOB_ID.findall(reply.out)
        if not reply.ok or not ids:
            raise Refused(reply, _REFUSALS)
        number, cluster = ids[-1]
        return JobId(number, name, cluster or self._home_cluster)

    def list_jobs(self, known: Mapping[JobId, Path], names: Collection[str]) -> Listing:
        asked_at = time.time()
        # Asking for one user's jobs is much cheaper for the controller.
        are_mine = all(
            path.stat().st_uid == os.getuid() for path in {self.run_dir, *known.values()}
        )
        whose = ["-u", getpass.getuser()] if are_mine else []
        jobs, gap = self._squeue(self._clusters, whose)
        listed = {job.id[:2] for job in jobs}
        missing: dict[str, list[JobId]] = {}
        for job in known if gap is None else ():
            if job[:2] not in listed:
                missing.setdefault(job.cluster, []).append(job)
        for cluster, ids in missing.items():
            jobs += self._look_further(cluster, ids, whose)
        return Listing(jobs, asked_at, gap)

    def _look_further(self, cluster: str, ids: list[JobId], whose: list[str]) -> list[ListedJob]:
        """For jobs that squeue has not listed: on their own cluster, and in the accounts."""
        jobs, clusters = list[ListedJob](), self._clusters
        if cluster and cluster not in (clusters or self._home_cluster).split(","):
            clusters = cluster
            jobs, gap = self._squeue(cluster, whose)
            if gap:
                detail = f"it is on cluster {cluster}, which gave no answer here: {gap.detail}"
                return [ListedJob(job, unanswered(detail)) for job in ids]
        listed = {job.id[:2] for job in jobs}
        if numbers := ",".join(job.number for job in ids if job[:2] not in listed):
            options = ["-j", numbers, "-X", "-n", "-P", "-o", slurm_states.SACCT_FORMAT]
            jobs += slurm_states.read_sacct(self._call("sacct", *_on(clusters), *options))
        return jobs

    def _squeue(self, clusters: str, whose: list[str]) -> tuple[list[ListedJob], JobState | None]:
        # Without --all, it leaves out the jobs of hidden partitions.
        options = ["--all", "-t", "all", *whose, "-o", slurm_states.SQUEUE_FORMAT]
        return slurm_states.read_squeue(self._call("squeue", *_on(clusters), *options))

    @functools.cached_property
    def _clusters(self) -> str:
        """Those that the run's jobs are sent to, if its profile or its scripts name any."""
        lines = list(self.directives)
        with contextlib.suppress(OSError):
            scripts = self.run_dir.glob("*.sh")
            lines += [line for script in scripts for line in directives_of(_text_of(script))]
        named = values_in(lines, "--clusters", "--cluster", "-M")
        return ",".join(named) or os.environ.get("SLURM_CLUSTERS", "")

    @property
    def _home_cluster(self) -> str:
        return _name_of_cluster(os.environ.get("PATH"), os.environ.get("SLURM_CONF"))

    def _reaching(self, job: JobId) -> list[str]:
        """Without an accounting database, Slurm refuses -M even for its own cluster."""
        is_here = not job.cluster or (not self._clusters and job.cluster == self._home_cluster)
        return _on(self._clusters if is_here else job.cluster)

    def cancel(self, job: JobId) -> None:
        reply = self._call("scancel", *self._reaching(job), f"--name={job.name}", job.number)
        if not reply.ok and not re.search("Invalid job id|already complet", reply.err):
            raise Failure(f"scancel {job.number} failed: {reply.complaint}")

    def try_script(self, script: Path) -> str:
        reply = self._sbatch(script, (), "--test-only")
        start = re.search(r"to start at (\S+)", reply.err)
        if reply.ok and start:
            if partition := re.search(r"in partition (\S+)", reply.err):
                self._check_account(partition[1], _text_of(script))
            return f"Slurm would take it, and expects it to start at {start[1]}"
        if says_no(reply, _TRIAL_REFUSALS):
            raise InputError(f"Slurm refuses it: {reply.complaint}")
        raise NotChecked(f"sbatch --test-only gave no verdict: {reply.complaint}")

    def _check_account(self, partition: str, script: str) -> None:
        """Unless a site sets EnforcePartLimits, Slurm takes such a job and never starts it."""
        show = ("scontrol", *_on(self._clusters), "show")
        found = re.search(r"AllowAccounts=(\S+)", self._call(*show, "partition", partition).out)
        named = values_in(directives_of(script), "--account", "-A")
        account = named[-1] if named else environment_for(script).get("SBATCH_ACCOUNT", "")
        if not found or {"all", account.lower()} & set(found[1].lower().split(",")):
            return
        limit = f"partition {partition} takes only jobs of the accounts {found[1]}"
        # With a database, a user has a default account, and one may lie below an allowed one.
        if "accounting_storage/slurmdbd" in self._call(*show, "config").out:
            raise NotChecked(f"Slurm would take it, but {limit}")
        raise InputError(f"it would never start: {limit}. Change --queue or --account.")

    def ignored_variables(self, script: Path) -> list[str]:
        return ignored_with(_text_of(script))

    def check_limits(self, demand: Demand) -> None:
        partitions = self._partitions()
        if not partitions:
            raise NotChecked("sinfo lists no partitions, so their limits are unknown")
        asked = demand.queue or environment_for().get("SBATCH_PARTITION", "")
        defaults = [name for name, partition in partitions.items() if partition.is_default]
        names = asked.split(",") if asked else defaults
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

    def exclude(self, job: JobId, hosts: Sequence[str]) -> None:
        shown = self._call("scontrol", "show", "job", job.number)
        if not (already := re.search(r"\bExcNodeList=(\S*)", shown.out)):
            raise Failure(shown.complaint)
        excluded = hosts if already[1] in ("", "(null)") else [already[1], *hosts]
        change = [f"JobId={job.number}", f"ExcNodeList={','.join(excluded)}"]
        if not (reply := self._call("scontrol", "update", *change)).ok:
            raise Failure(reply.complaint)

    def _misfit(self, demand: Demand, name: str, partitions: dict[str, _Partition]) -> str | None:
        """Why this partition cannot run the job, if it cannot."""
        partition, nodes = partitions[name], self._nodes(name)
        offered = min(partition.max_nodes or len(nodes), len(nodes))
        if (
            0 < offered < demand.nodes
            or 0 < slurm_states.seconds_of(partition.time_limit) < demand.walltime
        ):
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
        if not nodes:
            raise NotChecked(f"sinfo lists no nodes in partition {name}, so its size is unknown")
        return None

    def _reserved_by(self, reservations: str) -> set[str]:
        """The nodes of these reservations, which commas join."""
        listing = self._call(
            "scontrol", *_on(self._clusters), "--oneliner", "show", "reservation"
        ).out
        rows = re.findall(r"^ReservationName=(\S+) .*?\bNodes=(\w\S*)", listing, re.MULTILINE)
        return set(
            expand(",".join(nodes for name, nodes in rows if name in reservations.split(",")))
        )

    def _partitions(self) -> dict[str, _Partition]:
        listing = self._sinfo("--all", "-o", "%P|%l|%s")
        return {
            name.rstrip("*"): _Partition(name.endswith("*"), limit, int(most or 0))
            for name, limit, most in re.findall(r"^(\S+)\|(\S+)\|\d+-?(\d*)", listing, re.MULTILINE)
        }

    def _nodes(self, partition: str) -> list[_Node]:
        # sinfo refuses --all together with -p.
        listing = self._sinfo("-N", "-p", partition, "-o", "%N|%t|%m")
        return [
            _Node(name, not _UNUSABLE.search(state), "resv" in state, int(megabytes) * text.MIB)
            for name, state, megabytes in re.findall(r"^(\S+)\|(\S+)\|(\d+)", listing, re.MULTILINE)
        ]

    def _sinfo(self, *args: str) -> str:
        return self._call("sinfo", *_on(self._clusters), "-h", *args).out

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


@functools.cache
def _name_of_cluster(*what_selects_it: str | None) -> str:
    """Of the one that commands reach from here. Empty if it does not say."""
    env = {name: value for name, value in environment_for().items() if name != "SLURM_CLUSTERS"}
    found = re.search(r"\nClusterName\s*=\s*(\S+)", call("scontrol", "show", "config", env=env).out)
    return found[1] if found else ""


def _on(clusters: str) -> list[str]:
    return ["-M", clusters] if clusters else []


SCHEDULER = Slurm
