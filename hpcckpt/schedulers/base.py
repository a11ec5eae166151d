"""What hpcckpt asks of a scheduler."""

import abc
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from hpcckpt.commands import Reply
from hpcckpt.errors import Failure, InputError


class JobState(NamedTuple):
    """A query that fails gives `unknown`, never `ended`. No state means success: records do."""

    state: Literal["queued", "held", "running", "ended", "unknown"]
    detail: str = ""
    cancelled: bool = False
    name: str | None = None  # Of the job that has this id now, if the scheduler knows one.
    is_ending: bool = False  # It still runs, but only to be cleaned up.
    out_of_time: bool = False  # It was ended at its walltime.
    cannot_start: bool = False  # It waits for something that waiting alone will not bring.


class Waits(NamedTuple):
    """The jobs that a new one waits for."""

    to_succeed: str | None = None
    to_end: tuple[str, ...] = ()

    def as_dependency(self) -> str:
        """As Slurm and PBS both write it. Slurm's ids may name a cluster, which is left out."""
        kinds = {"afterok": [self.to_succeed] if self.to_succeed else [], "afterany": self.to_end}
        return ",".join(
            ":".join([kind, *(job.partition(";")[0] for job in jobs)])
            for kind, jobs in kinds.items()
            if jobs
        )


class Demand(NamedTuple):
    """What the larger job of a run asks for."""

    queue: str
    nodes: int
    walltime: int
    node_memory: int


class Refused(Failure):
    """The scheduler gave no job id. Unless it said no in known words, the job may be queued."""

    def __init__(self, reply: Reply, known_refusals: re.Pattern[str]) -> None:
        super().__init__(reply.complaint)
        said_no = bool(reply.code and known_refusals.search(reply.complaint))
        self.may_have_queued = reply.was_started and not said_no


class NoAnswer(Failure):
    """The scheduler is there, but is down or too busy to answer."""


def check_answered(reply: Reply) -> None:
    """A machine that lacks the command, such as a laptop, passes: it has no jobs."""
    silence = "timed out|unable to contact|cannot connect"
    if not reply.ok and re.search(silence, reply.err, re.IGNORECASE):
        raise NoAnswer(reply.complaint)


@dataclass
class Scheduler(abc.ABC):
    """The scheduler of one run. Its class variables are its traits."""

    run_dir: Path
    walltime: int
    nodelist: str = ""
    excluded: str = ""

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
    def submit(self, script: Path, name: str, waits: Waits, avoid: Sequence[str]) -> str:
        """The job's id.

        The job gets this name, whatever a user's template says. `avoid` names hosts to exclude
        beside those that the script does, and is empty unless the scheduler can exclude nodes.
        """

    @abc.abstractmethod
    def query(self, job_id: str) -> JobState: ...

    @abc.abstractmethod
    def cancel(self, job_id: str) -> None: ...

    def find(self, job_name: str) -> list[str]:
        """The ids of this user's live jobs with that name, however they were submitted.

        It may raise NoAnswer.
        """
        return []

    def ignored_variables(self, script: Path) -> list[str]:
        """As NAME=VALUE, the user's variables for this scheduler that `submit` will not obey."""
        return []

    def check_limits(self, demand: Demand) -> None:  # noqa: B027  (not every one can be asked)
        """Refuses a request that the scheduler would accept and never run."""

    def can_run_without(self, hosts: Sequence[str], script: Path, nodes: int) -> bool:
        """Whether enough other nodes are certain to remain for that script's job."""
        return False

    def exclude(self, job_id: str, hosts: Sequence[str]) -> None:
        """Keeps a queued job off these hosts, as well as those that it excludes already."""
        raise Failure(f"{self.title} cannot exclude nodes.")

    def check_paths(self) -> None:
        if found := sorted(set(str(self.run_dir)) & set(self.unsafe_in_paths)):
            raise InputError(
                f"{self.title} cannot write a log below {self.run_dir}, which holds "
                f"{' and '.join(found)} Give another --run-dir."
            )
