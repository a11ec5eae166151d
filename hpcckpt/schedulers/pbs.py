"""PBS Professional and OpenPBS."""

import getpass
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hpcckpt.commands import call
from hpcckpt.errors import Failure, InputError, NotChecked
from hpcckpt.schedulers.base import Dependencies, JobRequest, Scheduler, SubmitError
from hpcckpt.schedulers.pbs_states import ORPHANED, field, read_qstat
from hpcckpt.schedulers.states import (
    JobId,
    JobState,
    JobStatus,
    ListedJob,
    Listing,
    Reason,
    unanswered,
)

_JOB_ID = re.compile(r"^(\d+(?:\.[\w.-]+)?)\s*$", re.MULTILINE)
_ARRAY_ID = re.compile(r"^\d+\[\d*\](?:\.[\w.-]+)?\s*$", re.MULTILINE)  # Never one of our jobs.
_FINISHED, _UNKNOWN_ID = 35, 153
# qsub's errors for a script that it cannot parse, and the server's for a rejected job.
_REFUSALS = re.compile(
    r"usage:|directive error|illegal|unknown (queue|resource|or missing)|undefined attribute"
    r"|would exceed|maximum number of jobs|violates queue|rejected|is required|no active allocation"
    r"|access to queue is denied|queue is not enabled|unauthorized request|bad uid"
    r"|no default queue",
    re.IGNORECASE,
)
# Unlike after a timeout or a dropped connection, the server cannot have seen the job.
_NEVER_CONNECTED = re.compile(r"^Connection refused\nqsub: cannot connect to server ", re.MULTILINE)
_RESOURCE_LIST = re.compile(r"-l\s*(\S+)")


class Pbs(Scheduler):
    title = "PBS"
    can_name_nodes = True
    has_reservations = True
    reservation_is_a_queue = True
    deletion_cascades = True
    commands = ("qsub", "qstat", "qselect")
    job_id_in_shell = "${PBS_JOBID-}"
    host_file_in_shell = '"$PBS_NODEFILE"'
    unsafe_in_paths = "\"'\\:"  # In -o, a colon ends a host name.
    gpu_request = "ngpus="
    out_of_time_in_log = "PBS: job killed: walltime"

    @staticmethod
    def select_with(select: object, hosts: Sequence[str]) -> str:
        """For the template: turns `COUNT:RESOURCES` into chunks, one for each named host."""
        count, colon, resources = str(select).partition(":")
        chunks = [f"1:host={host}" for host in hosts]
        if unnamed := int(count) - len(hosts):
            chunks.append(str(unnamed))
        return "+".join(chunk + colon + resources for chunk in chunks)

    @staticmethod
    def without_replaced(directives: Sequence[str]) -> list[str]:
        """For the template: keeps only the last value of a resource. PBS would use the first."""
        kept, named = [], set[str]()
        for directive in reversed(directives):
            if found := _RESOURCE_LIST.fullmatch(directive):
                items = {item.partition("=")[0]: item for item in re.split(r",(?=\w+=)", found[1])}
                own = [item for resource, item in items.items() if resource not in named]
                named |= items.keys()
                directive = f"-l {','.join(own)}" if own else ""
            kept.append(directive)
        return [directive for directive in reversed(kept) if directive]

    def lines_to_queue(self, first: str, then: str | None) -> list[str]:
        if not then:
            return [f"qsub {first}"]
        return [f"write=$(qsub {first})", f'qsub -W depend="afterok:$write" {then}']

    def lines_to_queue_study(self, runs: Sequence[tuple[str, str | None]]) -> list[str]:
        scripts = [script for pair in runs for script in pair if script]
        queue = 'jobs+=:$(qsub ${{jobs:+-W "depend=afterany$jobs"}} {})'
        return ["set -e", "jobs=''", *map(queue.format, scripts)]

    def check_paths(self) -> None:
        super().check_paths()
        if not str(self.run_dir).isascii():
            raise InputError(f"PBS takes only ASCII in a log's path, not {self.run_dir}.")

    def submit(self, script: Path, name: str, after: Dependencies, avoid: Sequence[str]) -> JobId:
        after = after._replace(after_any=_without_ended(after.after_any))
        options = ["-W", f"depend={after}"] if any(after) else []
        # With PBS_DPREFIX set, qsub would not see the directives.
        env = {key: value for key, value in os.environ.items() if key != "PBS_DPREFIX"}
        reply = call("qsub", *options, "-N", name, str(script), env=env)
        ids = _JOB_ID.findall(reply.out)
        if not reply.ok or not ids:
            refusal = SubmitError(reply, _REFUSALS)
            if not ids and _NEVER_CONNECTED.search(reply.err):
                refusal.may_have_queued = False
            raise refusal
        return JobId(ids[-1], name)

    def list_jobs(self, known: Mapping[JobId, Path], names: Collection[str]) -> Listing:
        live, doubt = _select()
        numbers = list(dict.fromkeys([*(job.number for job in known), *live]))
        listing = _qstat(numbers)
        # Some sites answer qstat from a cache. Only qselect then knows the newest jobs.
        unlisted = set(live) - {job.id.number for job in listing.jobs}
        if unlisted:  # Or the job has just ended, on a server that keeps no history.
            still_live, is_unsure = _select()
            unlisted = unlisted if is_unsure else unlisted & set(still_live)
        newest = [job for job in known if job.number in unlisted]
        if unlisted - {job.number for job in newest} and not listing.doubt:
            for name in names:  # Some may be the run's, queued by hand.
                named, name_doubt = _select("-N", name)
                newest += [JobId(number, name) for number in named if number in unlisted]
                doubt = doubt or name_doubt
        just_queued = JobStatus(JobState.QUEUED, detail="qstat does not list it yet")
        orphans = set[str]() if doubt else _orphans(listing.jobs, live)
        jobs = [j._replace(status=ORPHANED) if j.id.number in orphans else j for j in listing.jobs]
        jobs += [ListedJob(job, just_queued) for job in newest]
        return Listing(jobs, listing.as_of, listing.doubt or doubt)

    def cancel(self, job: JobId) -> None:
        if (reply := call("qdel", job.number)).code not in (0, _FINISHED, _UNKNOWN_ID):
            raise Failure(f"qdel {job.number} failed: {reply.complaint}")

    def check_limits(self, request: JobRequest) -> None:
        reply = call("qstat", "-Q", request.queue) if request.queue else None
        if reply and "Unknown queue" in reply.complaint:
            raise InputError(f"PBS has no queue {request.queue}. qstat -Q lists those that it has.")
        raise NotChecked(
            "the queue's limits are not in the profile, and PBS checks them only in qsub"
        )

    def try_script(self, script: Path) -> str:
        _, doubt = _select()
        if doubt and doubt.reason is Reason.NO_ANSWER:
            raise InputError(
                f"PBS does not answer ({doubt.detail}). Try again later, or ask the site's staff."
            )
        return super().try_script(script)


def _select(*filters: str) -> tuple[list[str], JobStatus | None]:
    """The ids of the user's live jobs, and the status of others if the list may be incomplete."""
    reply = call("qselect", "-u", getpass.getuser(), *filters)
    ids = _JOB_ID.findall(reply.out)
    if reply.ok and (ids or _ARRAY_ID.search(reply.out) or not (reply.out + reply.err).strip()):
        return ids, None
    return ids, unanswered(f"qselect: {reply.complaint[:300]}", reply.was_started)


def _without_ended(numbers: tuple[str, ...]) -> tuple[str, ...]:
    """Leaves out jobs that have ended. PBS drops a new job that waits for a forgotten one."""
    live, doubt = _select() if numbers else ([], None)
    others = [number for number in numbers if number not in live]
    if doubt or not others:
        return numbers
    listing = _qstat(others)  # qselect lacks a colleague's jobs, and those that were moved.
    live += [job.id.number for job in listing.jobs if job.status.may_live]
    return tuple(number for number in numbers if number in live or listing.doubt)


def _orphans(jobs: Sequence[ListedJob], live: Sequence[str]) -> set[str]:
    """The jobs that still wait for one that has already ended."""
    alive = set(map(_serial, live))
    missing = {each for job in jobs for each in job.waits_for if _serial(each) not in alive}
    parents = _qstat(sorted(missing))
    alive = {_serial(job.id.number) for job in parents.jobs if job.status.may_live}
    ended = {each for each in missing if _serial(each) not in alive and not parents.doubt}
    # Ask again: if the parent had only just ended, PBS has released them by now.
    again = _qstat([job.id.number for job in jobs if ended.intersection(job.waits_for)])
    return {job.id.number for job in again.jobs if ended.intersection(job.waits_for)}


def _serial(number: str) -> str:
    """A job's id without the server's name, which PBS sometimes shortens."""
    return number.partition(".")[0]


def _qstat(numbers: Sequence[str]) -> Listing:
    """Some builds of OpenPBS put only the first job into their JSON, so it asks again."""
    if not numbers:
        return Listing([], time.time())
    listing, left = _qstat_once(numbers)
    while 0 < len(left) < len(numbers):
        numbers = left
        more, left = _qstat_once(numbers)
        jobs = {job.id: job for job in listing.jobs + more.jobs}
        listing = Listing(list(jobs.values()), min(listing.as_of, more.as_of), more.doubt)
    return listing


def _qstat_once(numbers: Sequence[str]) -> tuple[Listing, list[str]]:
    """Also returns the jobs that the reply does not mention."""
    asked_at = time.time()
    reply = call("qstat", "-x", "-f", "-F", "json", *numbers)
    if "job history" in reply.err:  # Where it is off, -x hides even running jobs.
        reply = call("qstat", "-f", "-F", "json", *numbers)
    jobs = read_qstat(reply.out)
    # qstat names each job that it no longer has. A caching wrapper does so on stdout.
    gone = re.findall(
        r"Unknown Job Id (\d+)|qstat: (\d+)\S* Job has finished", reply.out + reply.err
    )
    accounted = {_serial(job.id.number) for job in jobs} | set(map("".join, gone))
    left = [number for number in numbers if _serial(number) not in accounted]
    is_only_json = not reply.err.strip() and "{" in reply.out
    complaint = f"its answer lacks {', '.join(left)}" if is_only_json else reply.complaint
    doubt = unanswered(f"qstat: {complaint[:300]}", reply.was_started) if left else None
    stamp = field("timestamp", reply.out)
    return Listing(jobs, min(asked_at, int(stamp)) if stamp.isdigit() else asked_at, doubt), left


SCHEDULER = Pbs
