"""The interface that every scheduler implements."""

import abc
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from hpcckpt.commands import Reply
from hpcckpt.errors import Failure, InputError, NotChecked
from hpcckpt.schedulers.states import JobId, Listing

_LOST_CONTACT = re.compile(
    r"timed out|timeout|unable to contact|zero bytes|\bconnect|communication|try again",
    re.IGNORECASE,
)
_ERROR_LINE = re.compile(
    r"^(?:(?:sbatch|qsub|usage):|.*\b(?:error|failure):).*", re.IGNORECASE | re.MULTILINE
)


class Dependencies(NamedTuple):
    """The jobs that a new one waits for."""

    after_ok: str | None = None
    after_any: tuple[str, ...] = ()

    def __str__(self) -> str:
        """In the syntax that Slurm and PBS share."""
        kinds = {"afterok": [self.after_ok] if self.after_ok else [], "afterany": self.after_any}
        return ",".join(":".join([kind, *jobs]) for kind, jobs in kinds.items() if jobs)


class JobRequest(NamedTuple):
    """What the larger job of a run asks for."""

    queue: str
    nodes: int
    walltime: int
    node_memory: int
    nodelist: str
    exclude: str


def is_refusal(reply: Reply, known_refusals: re.Pattern[str]) -> bool:
    """Whether the scheduler has certainly rejected the job.

    Only the last error line counts, since a site's notices use the same words. After a timeout or
    a lost connection, the job may be queued whatever the reply says.
    """
    said = reply.err or reply.out
    errors = _ERROR_LINE.findall(said) or said.strip().splitlines()
    is_answered = reply.code and errors and not _LOST_CONTACT.search(reply.out + reply.err)
    return bool(is_answered and known_refusals.search(errors[-1]))


class SubmitError(Failure):
    """The scheduler gave no job id. Unless it clearly refused the job, the job may be queued."""

    def __init__(self, reply: Reply, known_refusals: re.Pattern[str]) -> None:
        super().__init__(reply.complaint)
        self.may_have_queued = reply.was_started and not is_refusal(reply, known_refusals)


@dataclass
class Scheduler(abc.ABC):
    """The scheduler of one run. The class variables describe the scheduler itself."""

    run_dir: Path
    walltime: int
    directives: Sequence[str] = ()  # From the site's profile.

    title: ClassVar[str]
    # There is no queue: a job runs on this machine, and `submit` returns when it has ended.
    is_local: ClassVar[bool] = False
    can_name_nodes: ClassVar[bool] = False
    can_exclude_nodes: ClassVar[bool] = False
    has_reservations: ClassVar[bool] = False
    reservation_is_a_queue: ClassVar[bool] = False  # So a reservation replaces the job's queue.
    takes_several_queues: ClassVar[bool] = False  # Or reservations. The first free one is used.
    # Deleting a queued job also deletes every job that waits for it, even with `afterany`.
    deletion_cascades: ClassVar[bool] = False
    commands: ClassVar[tuple[str, ...]] = ()  # The programs that a login node must have.
    job_id_in_shell: ClassVar[str]
    cluster_in_shell: ClassVar[str] = ""  # Needed if a job's id does not name its cluster.
    host_file_in_shell: ClassVar[str] = ""  # For a launcher that cannot find the job's nodes.
    unset_in_job: ClassVar[tuple[str, ...]] = ()  # Variables that a job must not inherit.
    unsafe_in_paths: ClassVar[str] = ""  # Characters that a log's path must not hold.
    gpu_request: ClassVar[str] = ""  # A regular expression for a directive that asks for GPUs.
    # A regular expression for the log's line about an exceeded walltime, with {id} for the job's
    # id. The log is still there when the scheduler has forgotten the job.
    out_of_time_in_log: ClassVar[str] = ""

    @abc.abstractmethod
    def lines_to_queue(self, first: str, then: str | None) -> list[str]:
        """The shell lines that queue a run by hand, given the quoted paths of its scripts."""

    @abc.abstractmethod
    def lines_to_queue_study(self, runs: Sequence[tuple[str, str | None]]) -> list[str]:
        """The same for several runs, so that each starts when all before it have ended."""

    @abc.abstractmethod
    def submit(self, script: Path, name: str, after: Dependencies, avoid: Sequence[str]) -> JobId:
        """Queues the script under this name, even if a user's template sets another.

        `avoid` has more hosts to exclude. It is empty unless the scheduler can exclude nodes.
        """

    @abc.abstractmethod
    def list_jobs(self, known: Mapping[JobId, Path], names: Collection[str]) -> Listing:
        """Lists the `known` jobs, and the user's live jobs that have one of the `names`.

        `known` gives each job's run directory. The listing may hold other jobs too. To spare the
        scheduler, the number of calls should not grow with the number of jobs.
        """

    @abc.abstractmethod
    def cancel(self, job: JobId) -> None: ...

    def ignored_variables(self, script: Path) -> list[str]:
        """The user's variables for this scheduler that `submit` will not obey, as NAME=VALUE."""
        return []

    def check_limits(self, request: JobRequest) -> None:  # noqa: B027  (a local job has no queue)
        """Refuses a request that the scheduler would accept and never run, or raises NotChecked."""

    def try_script(self, script: Path) -> str:
        """Asks whether the scheduler would take the script, and returns its answer or refuses."""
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
                f"{' and '.join(map(repr, found))}. Give another --run-dir."
            )
