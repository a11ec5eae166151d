"""PBS Professional and OpenPBS."""

import getpass
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hpcckpt.commands import call
from hpcckpt.errors import Failure, InputError
from hpcckpt.schedulers.base import Demand, NotChecked, Refused, Scheduler, Waits
from hpcckpt.schedulers.pbs_states import ORPHANED, field, read_awaited, read_qstat
from hpcckpt.schedulers.states import JobId, JobState, ListedJob, Listing, Reason, State, unanswered

_JOB_ID = re.compile(r"^(\d+(?:\.[\w.-]+)?)\s*$", re.MULTILINE)
_ARRAY_ID = re.compile(r"^\d+\[\d*\](?:\.[\w.-]+)?\s*$", re.MULTILINE)  # Never one of our jobs.
_FINISHED, _UNKNOWN_ID = 35, 153
# What qsub says of a script that it cannot read, and the server of a job that it rejects.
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
    failure_spreads = True
    commands = ("qsub", "qstat", "qselect")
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

    @staticmethod
    def without_replaced(directives: Sequence[str]) -> list[str]:
        """For the template. Of two values for a resource, PBS would keep the first."""
        kept, named = [], set[str]()
        for directive in reversed(directives):
            if found := _RESOURCE_LIST.fullmatch(directive):
                items = {item.partition("=")[0]: item for item in re.split(r",(?=\w+=)", found[1])}
                own = [item for resource, item in items.items() if resource not in named]
                named |= items.keys()
                directive = f"-l {','.join(own)}" if own else ""
            kept.append(directive)
        return [directive for directive in reversed(kept) if directive]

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

    def submit(self, script: Path, name: str, waits: Waits, avoid: Sequence[str]) -> JobId:
        waits = waits._replace(to_end=_without_ended(waits.to_end))
        options = ["-W", f"depend={waits.as_dependency()}"] if any(waits) else []
        # With PBS_DPREFIX set, qsub would not see the directives.
        env = {key: value for key, value in os.environ.items() if key != "PBS_DPREFIX"}
        reply = call("qsub", *options, "-N", name, str(script), env=env)
        ids = _JOB_ID.findall(reply.out)
        if not reply.ok or not ids:
            refusal = Refused(reply, _REFUSALS)
            if not ids and _NEVER_CONNECTED.search(reply.err):
                refusal.may_have_queued = False
            raise refusal
        return JobId(ids[-1], name)

    def list_jobs(self, known: Mapping[JobId, Path], names: Collection[str]) -> Listing:
        live, gap = _select()
        numbers = list(dict.fromkeys([*(job.number for job in known), *live]))
        listing, awaited = _qstat(numbers) if numbers else (Listing([], time.time()), {})
        # Some sites answer qstat from a cache. Only qselect then knows the newest jobs.
        unlisted = set(live) - {job.id.number for job in listing.jobs}
        if unlisted:  # Or the job has ended since, on a server that keeps no history.
            still_live, doubt = _select()
            unlisted = unlisted if doubt else unlisted & set(still_live)
        newest = [job for job in known if job.number in unlisted]
        for name in names if unlisted - {job.number for job in newest} and not listing.gap else ():
            named, name_gap = _select("-N", name)
            newest += [JobId(number, name) for number in named if number in unlisted]
            gap = gap or name_gap
        just_queued = JobState(State.QUEUED, detail="qstat does not list it yet")
        orphans = set[str]() if gap else _orphans(awaited, live)
        jobs = [j._replace(state=ORPHANED) if j.id.number in orphans else j for j in listing.jobs]
        jobs += [ListedJob(job, just_queued) for job in newest]
        return Listing(jobs, listing.as_of, listing.gap or gap)

    def cancel(self, job: JobId) -> None:
        if (reply := call("qdel", job.number)).code not in (0, _FINISHED, _UNKNOWN_ID):
            raise Failure(f"qdel {job.number} failed: {reply.complaint}")

    def check_limits(self, demand: Demand) -> None:
        reply = call("qstat", "-Q", demand.queue) if demand.queue else None
        if reply and "Unknown queue" in reply.complaint:
            raise InputError(f"PBS has no queue {demand.queue}. qstat -Q lists those that it has.")
        raise NotChecked(
            "the queue's limits are not in the profile, and PBS checks them only in qsub"
        )

    def try_script(self, script: Path) -> str:
        _, gap = _select()
        if gap and gap.reason is Reason.NO_ANSWER:
            raise InputError(
                f"PBS does not answer ({gap.detail}). Try again later, or ask the site's staff."
            )
        return super().try_script(script)


def _select(*filters: str) -> tuple[list[str], JobState | None]:
    """The ids of the user's live jobs, and the state of all others if the list is in doubt."""
    reply = call("qselect", "-u", getpass.getuser(), *filters)
    ids = _JOB_ID.findall(reply.out)
    if reply.ok and (ids or _ARRAY_ID.search(reply.out) or not (reply.out + reply.err).strip()):
        return ids, None
    return ids, unanswered(f"qselect: {reply.complaint[:300]}", reply.was_started)


def _without_ended(numbers: tuple[str, ...]) -> tuple[str, ...]:
    """PBS takes a job that waits for one that it has forgotten, and drops it at once."""
    live, gap = _select() if numbers else ([], None)
    others = [number for number in numbers if number not in live]
    if gap or not others:
        return numbers
    listing, _ = _qstat(others)  # qselect lacks a colleague's jobs, and those that were moved.
    live += [job.id.number for job in listing.jobs if job.state.may_live]
    return tuple(number for number in numbers if number in live or listing.gap)


def _orphans(awaited: Mapping[str, list[str]], live: Sequence[str]) -> set[str]:
    """The jobs that wait for the end of one that has ended."""
    alive = set(map(_serial, live))
    missing = {each for ids in awaited.values() for each in ids if _serial(each) not in alive}
    if not missing:
        return set()
    parents, _ = _qstat(sorted(missing))
    alive = {_serial(job.id.number) for job in parents.jobs if job.state.may_live}
    ended = {each for each in missing if _serial(each) not in alive and not parents.gap}
    suspects = [number for number, ids in awaited.items() if ended.intersection(ids)]
    # They are asked about again, since a job that has only just ended has released them by now.
    again = _qstat(suspects)[1] if suspects else {}
    return {number for number, ids in again.items() if ended.intersection(ids)}


def _serial(number: str) -> str:
    """PBS writes the server's name now in full and now cut short."""
    return number.partition(".")[0]


def _qstat(numbers: Sequence[str]) -> tuple[Listing, dict[str, list[str]]]:
    """With the jobs that each waits for.

    Some builds of OpenPBS put only the first job into their JSON. So it asks again.
    """
    awaited: dict[str, list[str]] = {}
    listing, left = _qstat_once(numbers, awaited)
    while 0 < len(left) < len(numbers):
        numbers = left
        more, left = _qstat_once(numbers, awaited)
        jobs = {job.id: job for job in listing.jobs + more.jobs}
        listing = Listing(list(jobs.values()), min(listing.as_of, more.as_of), more.gap)
    return listing, awaited


def _qstat_once(numbers: Sequence[str], awaited: dict[str, list[str]]) -> tuple[Listing, list[str]]:
    """With the jobs of which it says nothing. It adds to `awaited`."""
    asked_at = time.time()
    reply = call("qstat", "-x", "-f", "-F", "json", *numbers)
    if "job history" in reply.err:  # Where it is off, -x hides even running jobs.
        reply = call("qstat", "-f", "-F", "json", *numbers)
    jobs = read_qstat(reply.out)
    awaited.update(read_awaited(reply.out))
    # It names each job that it does not have. A cache does so on stdout.
    gone = re.findall(
        r"Unknown Job Id (\d+)|qstat: (\d+)\S* Job has finished", reply.out + reply.err
    )
    accounted = {_serial(job.id.number) for job in jobs} | set(map("".join, gone))
    left = [number for number in numbers if _serial(number) not in accounted]
    is_only_json = not reply.err.strip() and "{" in reply.out
    complaint = f"its answer lacks {', '.join(left)}" if is_only_json else reply.complaint
    gap = unanswered(f"qstat: {complaint[:300]}", reply.was_started) if left else None
    stamp = field("timestamp", reply.out)
    return Listing(jobs, min(asked_at, int(stamp)) if stamp.isdigit() else asked_at, gap), left


SCHEDULER = Pbs
