"""What a scheduler says about its jobs, in terms that are the same for every scheduler."""

import enum
import re
from pathlib import Path
from typing import NamedTuple


class JobState(enum.Enum):
    """None of these means success. Only a launch's record can say that."""

    QUEUED = enum.auto()
    RUNNING = enum.auto()
    ENDING = enum.auto()  # The scheduler is cleaning it up.
    ENDED = enum.auto()
    UNKNOWN = enum.auto()


class Reason(enum.Enum):
    """Why a job is in its state."""

    ORDINARY = enum.auto()
    # Why it is queued:
    DEPENDENCY = enum.auto()  # It waits for an earlier job.
    HELD = enum.auto()  # It waits for a person to release it.
    CANNOT_START = enum.auto()  # It asks for something that the cluster does not offer.
    ORPHANED = enum.auto()  # It waits for a job that was deleted, and so for ever.
    # Why it has ended, or is ending:
    CANCELLED = enum.auto()
    OUT_OF_TIME = enum.auto()
    # Why its state is unknown:
    NO_ANSWER = enum.auto()  # The scheduler is down or busy, or its reply is not understood.
    CANNOT_ASK = enum.auto()  # The scheduler cannot be reached from this machine.
    NOT_LISTED = enum.auto()  # The reply lacks the job, but may come from an old cache.
    ID_TAKEN = enum.auto()  # The same, and the reply has another job with that id.


class JobStatus(NamedTuple):
    state: JobState
    reason: Reason = Reason.ORDINARY
    detail: str = ""  # The scheduler's own words. They are shown, and never parsed again.
    time_limit: int = 0  # The walltime that the job really has, in seconds. Zero if unknown.

    @property
    def may_live(self) -> bool:
        return self.state is not JobState.ENDED

    @property
    def is_queued(self) -> bool:
        return self.state is JobState.QUEUED

    @property
    def is_unknown(self) -> bool:
        return self.state is JobState.UNKNOWN

    @property
    def is_stuck(self) -> bool:
        """Whether the job will stay queued until somebody acts."""
        return self.reason in (Reason.HELD, Reason.CANNOT_START, Reason.ORPHANED)


class JobId(NamedTuple):
    """Identifies a job. The number alone does not: it is reused, and other clusters have it too."""

    number: str  # As the scheduler prints it.
    name: str
    cluster: str = ""  # Empty for the default cluster, or if unknown.


class ListedJob(NamedTuple):
    id: JobId
    status: JobStatus
    file: Path | None = None  # Its script or its log, which shows the run of a renamed job.
    waits_for: tuple[str, ...] = ()  # The jobs that still hold it. Only PBS needs to say.


class Listing(NamedTuple):
    """The jobs that a scheduler listed at one time."""

    jobs: list[ListedJob]
    as_of: float  # In seconds since 1970. A reply from a cache is older than the query.
    doubt: JobStatus | None = None  # If the list may be incomplete: the status of unlisted jobs.


def unanswered(complaint: str, was_asked: bool = True) -> JobStatus:
    """The status of a job about which the scheduler gave no usable reply."""
    reason = Reason.NO_ANSWER if was_asked else Reason.CANNOT_ASK
    return JobStatus(JobState.UNKNOWN, reason, complaint)


def seconds_of(limit: str) -> int:
    """Parses a time limit of the form [DAYS-][HOURS:]MINUTES:SECONDS. Anything else gives zero."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", limit)):
        return 0
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
