"""Slurm."""

import contextlib
import functools
import getpass
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hpcckpt.commands import Reply, call
from hpcckpt.errors import Failure, InputError, NotChecked
from hpcckpt.parsing.hosts import expand
from hpcckpt.schedulers import slurm_partitions, slurm_states
from hpcckpt.schedulers.base import Dependencies, JobRequest, Scheduler, SubmitError, is_refusal
from hpcckpt.schedulers.slurm_variables import (
    directives_of,
    environment_for,
    ignored_with,
    option_for,
    values_in,
)
from hpcckpt.schedulers.states import JobId, JobStatus, ListedJob, Listing, unanswered

# sbatch's errors for a script that it cannot parse, and the controller's for a rejected job.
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
_CHOSEN_PARTITION = re.compile(r"in partition (\S+)")  # In the reply to sbatch --test-only.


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
    gpu_request = r"--gpus|--(gres|tres-per-task)[= ]\S*gpu|(^|\s)-G"
    out_of_time_in_log = r"JOB {id} ON \S+ CANCELLED AT \S+ DUE TO TIME LIMIT"

    @staticmethod
    def excluded_by(directives: Sequence[str]) -> list[str]:
        """The host lists that the directives exclude. A later --exclude must repeat them."""
        return values_in(directives, "--exclude", "-x")

    def lines_to_queue(self, first: str, then: str | None) -> list[str]:
        if not then:
            return [f"sbatch {first}"]
        return [
            f"write=$(sbatch --parsable {first})",
            f'sbatch --dependency="afterok:${{write%%;*}}" {then}',
        ]

    def lines_to_queue_study(self, runs: Sequence[tuple[str, str | None]]) -> list[str]:
        lines = ["set -e", "jobs=''"]
        for first, then in runs:
            behind = '${jobs:+"--dependency=afterany$jobs"}'
            lines += [f"job=$(sbatch --parsable {behind} {first})", "jobs+=:${job%%;*}"]
            if then:
                after = '--dependency="afterok:${job%%;*}"'
                lines += [f"job=$(sbatch --parsable {after} {then})", "jobs+=:${job%%;*}"]
        return lines

    def submit(self, script: Path, name: str, after: Dependencies, avoid: Sequence[str]) -> JobId:
        options = [f"--dependency={after}"] if any(after) else []
        reply = self._sbatch(script, avoid, "--parsable", *options, f"--job-name={name}")
        # Sites wrap sbatch, and their wrappers add text.
        ids = _JOB_ID.findall(reply.out)
        if not reply.ok or not ids:
            raise SubmitError(reply, _REFUSALS)
        number, cluster = ids[-1]
        return JobId(number, name, cluster or self._home_cluster)

    def list_jobs(self, known: Mapping[JobId, Path], names: Collection[str]) -> Listing:
        asked_at = time.time()
        # Asking for one user's jobs is much cheaper for the controller.
        are_mine = all(
            path.stat().st_uid == os.getuid() for path in {self.run_dir, *known.values()}
        )
        whose = ["-u", getpass.getuser()] if are_mine else []
        jobs, doubt = self._squeue(self._clusters, whose)
        missing = [] if doubt else _not_among(jobs, known)
        for cluster in dict.fromkeys(job.cluster for job in missing):
            ids = [job for job in missing if job.cluster == cluster]
            jobs += self._look_further(cluster, ids, whose)
        return Listing(jobs, asked_at, doubt)

    def _look_further(self, cluster: str, ids: list[JobId], whose: list[str]) -> list[ListedJob]:
        """Looks for jobs that squeue did not list: on their own cluster, and then with sacct."""
        jobs, clusters = list[ListedJob](), self._clusters
        if cluster and cluster not in (clusters or self._home_cluster).split(","):
            clusters = cluster
            jobs, doubt = self._squeue(cluster, whose)
            if doubt:
                detail = f"it is on cluster {cluster}, which gave no answer here: {doubt.detail}"
                return [ListedJob(job, unanswered(detail)) for job in ids]
        if numbers := ",".join(job.number for job in _not_among(jobs, ids)):
            options = ["-j", numbers, "-X", "-n", "-P", "-o", slurm_states.SACCT_FORMAT]
            jobs += slurm_states.read_sacct(_call("sacct", *_on(clusters), *options))
        return jobs

    def _squeue(self, clusters: str, whose: list[str]) -> tuple[list[ListedJob], JobStatus | None]:
        # Without --all, it leaves out the jobs of hidden partitions.
        options = ["--all", "-t", "all", *whose, "-o", slurm_states.SQUEUE_FORMAT]
        return slurm_states.read_squeue(_call("squeue", *_on(clusters), *options))

    @functools.cached_property
    def _clusters(self) -> str:
        """The clusters that the run's jobs are sent to. Empty for the default one."""
        lines = list(self.directives)
        with contextlib.suppress(OSError):
            scripts = self.run_dir.glob("*.sh")
            lines += [line for script in scripts for line in directives_of(_text_of(script))]
        named = values_in(lines, "--clusters", "--cluster", "-M")
        return ",".join(named) or os.environ.get("SLURM_CLUSTERS", "")

    @property
    def _home_cluster(self) -> str:
        return _name_of_cluster(os.environ.get("PATH"), os.environ.get("SLURM_CONF"))

    def cancel(self, job: JobId) -> None:
        # Without an accounting database, Slurm refuses -M even for its own cluster.
        is_here = not job.cluster or (not self._clusters and job.cluster == self._home_cluster)
        cluster = _on(self._clusters if is_here else job.cluster)
        reply = _call("scancel", *cluster, f"--name={job.name}", job.number)
        if not reply.ok and not re.search("Invalid job id|already complet", reply.err):
            raise Failure(f"scancel {job.number} failed: {reply.complaint}")

    def try_script(self, script: Path) -> str:
        reply = self._sbatch(script, (), "--test-only")
        start = re.search(r"to start at (\S+)", reply.err)
        if reply.ok and start:
            if partition := _CHOSEN_PARTITION.search(reply.err):
                account = option_for(_text_of(script), "SBATCH_ACCOUNT")
                slurm_partitions.check_account(self._query, partition[1], account)
            return f"Slurm would take it, and expects it to start at {start[1]}"
        if is_refusal(reply, _TRIAL_REFUSALS):
            raise InputError(f"Slurm refuses it: {reply.complaint}")
        raise NotChecked(f"sbatch --test-only gave no verdict: {reply.complaint}")

    def ignored_variables(self, script: Path) -> list[str]:
        return ignored_with(_text_of(script))

    def check_limits(self, request: JobRequest) -> None:
        queue = request.queue or option_for("", "SBATCH_PARTITION")
        slurm_partitions.check_limits(self._query, request._replace(queue=queue))

    def can_run_without(self, hosts: Sequence[str], script: Path, nodes: int) -> bool:
        trial, content = self._sbatch(script, hosts, "--test-only"), _text_of(script)
        partition = _CHOSEN_PARTITION.search(trial.err)
        if not trial.ok or not partition:
            return False
        reservations = option_for(content, "SBATCH_RESERVATION")
        usable = slurm_partitions.usable_nodes(self._query, partition[1], reservations)
        excluded = expand(",".join(self.excluded_by(directives_of(content))))
        return len(usable - {*hosts, *excluded}) >= nodes

    def exclude(self, job: JobId, hosts: Sequence[str]) -> None:
        shown = _call("scontrol", "show", "job", job.number)
        if not (already := re.search(r"\bExcNodeList=(\S*)", shown.out)):
            raise Failure(shown.complaint)
        excluded = hosts if already[1] in ("", "(null)") else [already[1], *hosts]
        change = [f"JobId={job.number}", f"ExcNodeList={','.join(excluded)}"]
        if not (reply := _call("scontrol", "update", *change)).ok:
            raise Failure(reply.complaint)

    def _query(self, command: str, *args: str) -> str:
        return _call(command, *_on(self._clusters), *args).out

    def _sbatch(self, script: Path, avoid: Sequence[str], *options: str) -> Reply:
        content = _text_of(script)
        if avoid:
            excluded = [*self.excluded_by(directives_of(content)), *avoid]
            options = (*options, f"--exclude={','.join(excluded)}")
        return call("sbatch", *options, str(script), env=environment_for(content))


def _call(*argv: str) -> Reply:
    return call(*argv, env=environment_for())


def _not_among(listed: list[ListedJob], jobs: Collection[JobId]) -> list[JobId]:
    """It ignores the cluster, which squeue prints only under -M."""
    found = {(job.id.number, job.id.name) for job in listed}
    return [job for job in jobs if (job.number, job.name) not in found]


def _text_of(script: Path) -> str:
    return script.read_text(errors="replace")


@functools.cache
def _name_of_cluster(*cache_key: str | None) -> str:
    """The name of the cluster that commands reach by default. Empty if it does not answer."""
    env = {name: value for name, value in environment_for().items() if name != "SLURM_CLUSTERS"}
    found = re.search(r"\nClusterName\s*=\s*(\S+)", call("scontrol", "show", "config", env=env).out)
    return found[1] if found else ""


def _on(clusters: str) -> list[str]:
    return ["-M", clusters] if clusters else []


SCHEDULER = Slurm
