"""What a scheduler says of jobs, in the same terms for every scheduler."""

import enum
from pathlib import Path
from typing import NamedTuple


class State(enum.Enum):
    """No state means success: only a launch's record does."""

    QUEUED = enum.auto()
    RUNNING = enum.auto()
    ENDING = enum.auto()  # It still runs, but only to be cleaned up.
    ENDED = enum.auto()
    UNKNOWN = enum.auto()


class Reason(enum.Enum):
    """Why a job is in its state."""

    ORDINARY = enum.auto()
    # Of a queued job.
    DEPENDENCY = enum.auto()  # It waits for an earlier job.
    HELD = enum.auto()  # It waits for a person to release it.
    CANNOT_START = enum.auto()  # It waits for something that waiting alone will not bring.
    # Of one that has ended, or is ending.
    CANCELLED = enum.auto()
    OUT_OF_TIME = enum.auto()
    # Of one whose state is unknown.
    NO_ANSWER = enum.auto()  # The scheduler is down or busy, or its reply is not understood.
    CANNOT_ASK = enum.auto()  # The job's scheduler is not to be reached from this machine.
    NOT_LISTED = enum.auto()  # The answer lacks the job, but may be too old to have it.
    ID_TAKEN = enum.auto()  # Likewise, and it has another job under the id.


class JobState(NamedTuple):
    state: State
    reason: Reason = Reason.ORDINARY
    detail: str = ""  # The scheduler's own words, which are only ever shown.
    time_limit: int = 0  # The one that the job really has, in seconds. Zero if it is not known.

    @property
    def may_live(self) -> bool:
        return self.state is not State.ENDED

    @property
    def is_stuck(self) -> bool:
        return self.reason in (Reason.HELD, Reason.CANNOT_START)


class JobId(NamedTuple):
    """Ids are reused, and two clusters have the same ones. So the name is a part of a job's id."""

    number: str  # As the scheduler prints it.
    name: str
    cluster: str = ""  # Empty if it is the one that commands reach anyway, or is not known.


class ListedJob(NamedTuple):
    id: JobId
    state: JobState
    file: Path | None = None  # Its script or its log, which tells a renamed job's run.


class Listing(NamedTuple):
    """One answer of a scheduler."""

    jobs: list[ListedJob]
    as_of: float  # In seconds since 1970. An answer from a cache is older than its question.
    gap: JobState | None = None  # The state of any job that it lacks, if it may lack some.


def unanswered(complaint: str, was_asked: bool = True) -> JobState:
    return JobState(State.UNKNOWN, Reason.NO_ANSWER if was_asked else Reason.CANNOT_ASK, complaint)
