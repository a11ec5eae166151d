"""What hpcckpt asks of a scheduler."""

import abc
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from hpcckpt.commands import Reply
from hpcckpt.errors import Failure, InputError
from hpcckpt.schedulers.states import JobId, Listing

_SILENCE = re.compile(
    r"timed out|timeout|unable to contact|zero bytes|\bconnect|communication|try again",
    re.IGNORECASE,
)
_ERROR_LINE = re.compile(
    r"^(?:(?:sbatch|qsub|usage):|.*\b(?:error|failure):).*", re.IGNORECASE | re.MULTILINE
)


class Waits(NamedTuple):
    """The jobs that a new one waits for."""

    to_succeed: str | None = None
    to_end: tuple[str, ...] = ()

    def as_dependency(self) -> str:
        """As Slurm and PBS both write it."""
        kinds = {"afterok": [self.to_succeed] if self.to_succeed else [], "afterany": self.to_end}
        return ",".join(":".join([kind, *jobs]) for kind, jobs in kinds.items() if jobs)


class Demand(NamedTuple):
    """What the larger job of a run asks for."""

    queue: str
    nodes: int
    walltime: int
    node_memory: int


def says_no(reply: Reply, known_refusals: re.Pattern[str]) -> bool:
    """Only the last error counts, since a site's notices use the same words.

    After a timeout or a lost connection, the scheduler may have taken the job whatever was said.
    """
    said = reply.err or reply.out
    errors = _ERROR_LINE.findall(said) or said.strip().splitlines()
    is_answered = reply.code and errors and not _SILENCE.search(reply.out + reply.err)
    return bool(is_answered and known_refusals.search(errors[-1]))


class Refused(Failure):
    """The scheduler gave no job id. Unless it said no in known words, the job may be queued."""

    def __init__(self, reply: Reply, known_refusals: re.Pattern[str]) -> None:
        super().__init__(reply.complaint)
        self.may_have_queued = reply.was_started and not says_no(reply, known_refusals)


class NotChecked(Exception):
    """A check could not be made here. It has neither passed nor failed."""


@dataclass
class Scheduler(abc.ABC):
    """The scheduler of one run. Its class variables are its traits."""

    run_dir: Path
    walltime: int
    nodelist: str = ""
    excluded: str = ""
    directives: Sequence[str] = ()  # The profile's.

    title: ClassVar[str]
    # There is no queue: a job runs on this machine, and `submit` returns when it has ended.
    is_local: ClassVar[bool] = False
    can_name_nodes: ClassVar[bool] = False
    can_exclude_nodes: ClassVar[bool] = False
    has_reservations: ClassVar[bool] = False
    reservation_is_a_queue: ClassVar[bool] = False  # A job is submitted to it, and to no other.
    takes_several_queues: ClassVar[bool] = False  # Or reservations; the first that is free serves.
    # A job that is removed, since the one before it failed, takes along all that wait for its end.
    failure_spreads: ClassVar[bool] = False
    commands: ClassVar[tuple[str, ...]] = ()  # Those that a login node must have.
    job_id_in_shell: ClassVar[str]
    cluster_in_shell: ClassVar[str] = ""  # Where the id does not name it.
    host_file_in_shell: ClassVar[str] = ""  # For a launcher that cannot find the job's nodes.
    unset_in_job: ClassVar[tuple[str, ...]] = ()
    unsafe_in_paths: ClassVar[str] = ""
    # What a job's log says if it was ended at its walltime: a regular expression, with {id} for
    # the job's id. The log outlasts the scheduler's memory of the job.
    out_of_time_in_log: ClassVar[str] = ""

    @abc.abstractmethod
    def by_hand(self, first: str, then: str | None) -> list[str]:
        """The lines to type, given the quoted paths of the scripts."""

    @abc.abstractmethod
    def in_turn(self, runs: Sequence[tuple[str, str | None]]) -> list[str]:
        """The same for several runs, so that each starts when all before it have ended."""

    @abc.abstractmethod
    def submit(self, script: Path, name: str, waits: Waits, avoid: Sequence[str]) -> JobId:
        """The job gets this name, whatever a user's template says. `avoid` names hosts to exclude
        beside those that the script does, and is empty unless the scheduler can exclude nodes.
        """

    @abc.abstractmethod
    def list_jobs(self, known: Mapping[JobId, Path], names: Collection[str]) -> Listing:
        """The known jobs, each given with its run directory, and the user's live jobs.

        Of those, it need only have the ones with these names. The calls that it makes do not grow
        with the number of jobs, unless the scheduler answers for only some of them.
        """

    @abc.abstractmethod
    def cancel(self, job: JobId) -> None: ...

    def ignored_variables(self, script: Path) -> list[str]:
        """As NAME=VALUE, the user's variables for this scheduler that `submit` will not obey."""
        return []

    def check_limits(self, demand: Demand) -> None:  # noqa: B027  (a local job has no queue)
        """Refuses a request that the scheduler would accept and never run, or raises NotChecked."""

    def try_script(self, script: Path) -> str:
        """What the scheduler says of the script, which is not queued. It may refuse it."""
        raise NotChecked(f"{self.title} cannot try a script without queueing it")

    def can_run_without(self, hosts: Sequence[str], script: Path, nodes: int) -> bool:
        """Whether enough other nodes are certain to remain for that script's job."""
        return False

    def exclude(self, job: JobId, hosts: Sequence[str]) -> None:
        """Keeps a queued job off these hosts, as well as those that it excludes already."""
        raise Failure(f"{self.title} cannot exclude nodes.")

    def check_paths(self) -> None:
        if found := sorted(set(str(self.run_dir)) & set(self.unsafe_in_paths)):
            raise InputError(
                f"{self.title} cannot write a log below {self.run_dir}, which holds "
                f"{' and '.join(found)} Give another --run-dir."
            )
