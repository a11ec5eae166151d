"""The one result record. JSON, text, Markdown, CSV and HTML are all made from it."""

import enum
import statistics
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, NamedTuple, Self

import msgspec

from hpcckpt import text
from hpcckpt.engines import ENGINES
from hpcckpt.engines.spec import Limit
from hpcckpt.plan.plan import FORMAT
from hpcckpt.records.metadata import TracedStep

Cache = Literal["cold", "warm", "unproven"]
OVERLAPPING_RUN = "overlapping_run"
UNPROVEN_TARGET = "unproven_target"


class Answer(enum.IntEnum):
    """Of a gate or a target. Its value is the exit code."""

    PASS = 0
    FAIL = 1
    CANNOT_TELL = 3

    @classmethod
    def worst(cls, answers: Iterable["Answer"]) -> "Answer":
        return max(answers, key=[cls.PASS, cls.CANNOT_TELL, cls.FAIL].index, default=cls.PASS)


class Finding(msgspec.Struct, frozen=True):
    check: str
    severity: Literal["error", "warning"]
    message: str


class NodeSeconds(NamedTuple):
    host: str
    seconds: float  # The mean over the checkpoints, until its own data had moved.


class Slowness(NamedTuple):
    """The slowest of a phase's slow nodes."""

    host: str
    ratio: float  # Of its time to the other nodes'.
    cost_seconds: float  # What all the slow nodes added to a step.
    doubt: str  # If the test could not tell it from chance, how many checkpoints would.


class Rates(msgspec.Struct, kw_only=True):
    """Rates are None unless the phase is complete, and, for a read, verified."""

    gib_per_s: float | None = None
    seconds: list[float] = []
    bytes_over_time_gib_per_s: float | None = None
    mean_of_rates_gib_per_s: float | None = None
    median_gib_per_s: float | None = None
    min_gib_per_s: float | None = None
    max_gib_per_s: float | None = None
    share_of_raw: float | None = None
    blocking_seconds: list[float] = []
    cpu_seconds_per_gib: float | None = None
    cores: float | None = None  # That all the ranks together may use.
    cpu_share: float | None = None  # Of those cores' time, used by the ranks.
    busy_share: float | None = None  # The same, used by any program.
    stages: dict[str, float] = {}  # Mean seconds. They sum to the mean step.
    limited_by: Limit = "unclear"
    why: str = ""  # The evidence for that, and what to try.
    o_direct: bool = False
    node_seconds: list[NodeSeconds] = []  # Slowest first; a sample, if there are many.
    slow_nodes: list[str] = []
    slowness: Slowness | None = None

    @property
    def is_upper_bound(self) -> bool:
        """Whether the storage itself may be slower than these rates."""
        return False

    def in_words(self, rate: float | None) -> str:
        """One of its rates, as it is shown."""
        return text.rate(rate, self.is_upper_bound)

    @property
    def seconds_per_gib(self) -> list[float]:
        """Of each checkpoint. These can be compared between runs of different sizes."""
        gib = (self.bytes_over_time_gib_per_s or 1) * statistics.fmean(self.seconds)
        return [seconds / gib for seconds in self.seconds]


class WriteRates(Rates, kw_only=True):
    files: int | None = None  # In a checkpoint, with its folders.
    # The others are empty without --train-step.
    training_lost_seconds: list[float] = []  # For each checkpoint.
    training_lost_error_seconds: list[float] = []  # How far each may be off.
    train_step_seconds: float | None = None  # Undisturbed.
    step_trace: list[TracedStep] = []  # Through the save whose loss is the median.

    @property
    def cost_seconds(self) -> list[float]:
        """What each save takes from training, as well as it is known."""
        return self.training_lost_seconds or self.blocking_seconds


class ReadRates(Rates, kw_only=True):
    cache: Cache = "unproven"
    evidence: str = "nothing was read"
    cure: str = ""  # What would make this read cold, if it was not and anything is known to.
    verified: bool | None = False
    amplification: float | None = None
    reread_bytes: int = 0

    @property
    def is_upper_bound(self) -> bool:
        return self.cache != "cold"


class Interval(msgspec.Struct, frozen=True):
    mtbf_seconds: float
    seconds: float
    lost_share: float
    steps: int | None = None  # Under --train-step.


class Result(msgspec.Struct, kw_only=True):
    engine: str
    name: str
    options: dict[str, bool | int] = {}
    bytes_per_checkpoint: int
    padding_bytes: int = 0
    stored_bytes: int | None = None
    write: WriteRates
    read: ReadRates
    restore_in_loop: ReadRates | None = None
    intervals: list[Interval] = []

    @property
    def is_ceiling(self) -> bool:
        return self.engine in ENGINES and ENGINES[self.engine].is_ceiling


class Placing(msgspec.Struct, frozen=True):
    name: str
    seconds: float  # Of a save and a restore: the median, then the range.
    fastest: float
    slowest: float
    remark: str  # Against the user's own settings.
    lost_share: float | None = None  # Of the training time, at its best interval.


class Tuning(msgspec.Struct, frozen=True):
    ranking: list[Placing]
    winner: str  # The user's own settings, unless a variant is really better.
    conclusion: str
    orbax_code: str
    maxtext_settings: str
    advises_change: bool


class LaunchSummary(msgspec.Struct, kw_only=True):
    name: str
    status: str
    error: str | None = None
    log: str = ""
    start_time: datetime | None
    end_time: datetime | None
    io_start_time: datetime | None = None
    io_end_time: datetime | None = None
    start_up_seconds: dict[str, float] = {}
    writes: int
    reads: int
    nodes: int = 0
    ranks: int = 0


class Machine(msgspec.Struct, kw_only=True):
    """The CPU, the memory and the mount are those of the first node that wrote."""

    write_hosts: list[str]
    read_hosts: list[str]
    cpu: str
    memory_bytes: int
    mount_source: str
    mount_point: str
    mount_options: str
    striping: str


class Verdict(msgspec.Struct, kw_only=True):
    """On a run, or on a study."""

    valid: bool
    finished: bool
    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def is_sound(self) -> bool:
        """Whether its figures hold. A run that only misses its target is invalid, but sound."""
        on_targets = ("below_target", UNPROVEN_TARGET)
        return self.finished and all(finding.check in on_targets for finding in self.errors)

    @property
    def was_alone(self) -> bool:
        """Whether no other run is known to have used the file system at the same time."""
        return all(finding.check != OVERLAPPING_RUN for finding in self.findings)

    @property
    def exit_code(self) -> Answer:
        if self.valid:
            return Answer.PASS
        has_failed = self.finished and {each.check for each in self.errors} != {UNPROVEN_TARGET}
        return Answer.FAIL if has_failed else Answer.CANNOT_TELL

    @property
    def verdict(self) -> str:
        undecided = "CANNOT TELL" if self.finished else "NOT FINISHED"
        word = {Answer.PASS: "VALID", Answer.FAIL: "INVALID"}.get(self.exit_code, undecided)
        is_assumed = any(finding.check == "hpc_assumed" for finding in self.findings)
        return f"{word} (HPC exemption assumed)" if is_assumed else word


class Report(Verdict, kw_only=True):
    format: int = FORMAT
    hpc: bool
    gap_seconds: float | None
    total_seconds: float | None
    results: list[Result]
    tuning: Tuning | None = None
    notes: list[str] = []
    run_id: str = ""
    run_dir: str
    label: str = ""
    start_time: datetime | None = None  # Of the write that counts.
    workload: str
    filesystem: str = ""
    machine: Machine | None = None
    command: str = ""
    ior_command: str = ""
    log_tail: list[str] = []  # Of a phase that failed.
    next_command: str = ""  # For a run that is not complete.
    launches: list[LaunchSummary]
    settings: dict[str, Any] = {}
    versions: dict[str, str] = {}

    @property
    def headline(self) -> str:
        """The verdict, with what a reader must know before any figure."""
        is_unproven = any(each.read.cache == "unproven" for each in self.results)
        caveat = " (the read is unproven, so its rate is an upper bound)"
        return self.verdict + (caveat if self.is_sound and is_unproven else "")

    @property
    def featured(self) -> Result | None:
        """The result shown in detail: a sweep's winner, or the first that training could use."""
        winner = self.tuning.winner if self.tuning else None
        return min(self.results, key=lambda r: (r.name != winner, r.is_ceiling), default=None)


class SeveralRuns(Report, kw_only=True):
    """A report on each of several runs. Its own fields speak for them all."""

    runs: list[Report]

    @classmethod
    def of(cls, runs: list[Report], run_dir: str, workload: str) -> Self:
        """Findings and results are told apart by their run's `run_id`."""
        gaps = [run.gap_seconds for run in runs if run.gap_seconds is not None]
        totals = [run.total_seconds for run in runs if run.total_seconds is not None]
        findings = [
            msgspec.structs.replace(finding, message=f"{run.run_id}: {finding.message}")
            for run in runs
            for finding in run.findings
        ]
        return cls(
            valid=all(run.valid for run in runs),
            finished=all(run.finished for run in runs),
            hpc=any(run.hpc for run in runs),
            gap_seconds=max(gaps, default=None),
            total_seconds=max(totals, default=None),
            findings=sorted(findings, key=lambda finding: finding.severity != "error"),
            results=[
                msgspec.structs.replace(result, name=run.run_id)
                for run in runs
                for result in run.results
            ],
            notes=list(dict.fromkeys(note for run in runs for note in run.notes)),
            run_dir=run_dir,
            workload=workload,
            launches=[launch for run in runs for launch in run.launches],
            runs=runs,
        )
