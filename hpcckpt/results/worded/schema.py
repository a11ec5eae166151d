"""The JSON that the commands print, which the pages are made from too. docs/formats.md explains it.

Programs read these fields, so none is ever renamed or taken out.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from hpcckpt import text
from hpcckpt.engines.spec import Limit
from hpcckpt.plan.plan import FORMAT
from hpcckpt.records.metadata import TracedStep
from hpcckpt.results.judged.comparison import Row
from hpcckpt.results.judged.interval import Interval
from hpcckpt.results.judged.run import Tuning
from hpcckpt.results.judged.scaling import Curve
from hpcckpt.results.judged.slow_nodes import NodeSeconds
from hpcckpt.results.judged.timeline import Timeline
from hpcckpt.results.judged.verdict import Outcome
from hpcckpt.results.measured.run import LaunchSummary, Machine
from hpcckpt.results.worded.sentences import outcome_word

Changes = Sequence[Mapping[str, object]]  # Each is one cure: the settings to change together.


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    check: str
    severity: str
    message: str
    figures: Mapping[str, object]
    changes: Changes


class Slowness(NamedTuple):
    host: str
    ratio: float
    cost_seconds: float
    doubt: str


class Stall(msgspec.Struct, frozen=True):
    start_time: datetime
    seconds: float
    checkpoint: int
    nodes: Sequence[str]
    timed_seconds: float


class Rates(msgspec.Struct, frozen=True, kw_only=True):
    """Rates are None unless the phase is complete, and, for a read, verified."""

    gib_per_s: float | None
    seconds: Sequence[float]
    rehearsal_seconds: float | None
    bytes_over_time_gib_per_s: float | None
    mean_of_rates_gib_per_s: float | None
    median_gib_per_s: float | None
    min_gib_per_s: float | None
    max_gib_per_s: float | None
    is_upper_bound: bool
    is_sound: bool  # The rate stands, though another of the run's may not.
    share_of_raw: float | None
    blocking_seconds: list[float]
    cpu_seconds_per_gib: float | None
    cores: float | None
    cpu_share: float | None
    busy_share: float | None
    stages: dict[str, float]
    limited_by: Limit
    why: str
    changes: Changes
    o_direct: bool
    node_seconds: Sequence[NodeSeconds]
    slow_nodes: Sequence[str]
    slowness: Slowness | None
    slow_targets: Sequence[str]
    stalls: Sequence[Stall] | None  # None where they are unknown.
    timeline: Timeline | msgspec.UnsetType | None  # Only the report on one run has it.

    def in_words(self, rate: float | None) -> str:
        """One of its rates, as it is shown."""
        return text.rate(rate, self.is_upper_bound)


class WriteRates(Rates, frozen=True, kw_only=True):
    files: int | None
    layout: str = ""  # That the files really got.
    targets: int | None = None
    training_lost_seconds: Sequence[float] = ()
    training_lost_error_seconds: Sequence[float] = ()
    train_step_seconds: float | None = None
    step_trace: Sequence[TracedStep] = ()


class ReadRates(Rates, frozen=True, kw_only=True):
    cache: str
    cache_reasons: list[str]
    evidence: str
    metadata_cache: str
    metadata_evidence: str
    cure: str
    verified: bool | None
    checked: str  # What was checked of the restored bytes.
    amplification: float | None
    reread_bytes: int


class Result(msgspec.Struct, frozen=True, kw_only=True):
    engine: str
    name: str
    options: dict[str, bool | int]
    is_ceiling: bool
    is_for_training: bool
    bytes_per_checkpoint: int
    padding_bytes: int
    stored_bytes: int | None
    write: WriteRates
    read: ReadRates
    restore_in_loop: ReadRates | None
    intervals: Sequence[Interval]

    @property
    def phases(self) -> list[tuple[str, Rates]]:
        loop = [("restore in loop", self.restore_in_loop)] if self.restore_in_loop else []
        return [*[("write", self.write)] * bool(self.write.seconds), ("read", self.read), *loop]


class Target(msgspec.Struct, frozen=True, kw_only=True):
    setting: str
    variant: str
    limit: float
    measured: float | None
    unit: str
    is_met: bool | None  # None where the run cannot tell.


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    valid: bool
    finished: bool
    outcome: Outcome
    findings: list[Finding]
    verdict: str
    headline: str  # The verdict, with what a reader must know before any figure.
    uses_hpc_exemption: bool
    is_sound: bool
    exit_code: int

    @property
    def in_a_table(self) -> str:
        return outcome_word(self.outcome) + (
            " with --hpc" if self.valid and self.uses_hpc_exemption else ""
        )

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


class Report(Verdict, frozen=True, kw_only=True):
    format: int = FORMAT
    hpc: bool
    gap_seconds: float | None
    total_seconds: float | None
    results: list[Result]
    targets: Sequence[Target] = ()
    featured_name: str = ""
    tuning: Tuning | None = None
    notes: list[str]
    caveats: Sequence[str] = ()  # Those of the notes that a terminal shows too.
    run_id: str = ""
    run_dir: str
    label: str = ""
    start_time: datetime | None = None
    reread_time: datetime | None = None
    workload: str
    filesystem: str = ""
    machine: Machine | None = None
    command: str = ""
    repeat_command: str = ""
    ior_command: str = ""
    log_tail: Sequence[str] = ()
    next_command: str = ""
    launches: Sequence[LaunchSummary]
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    versions: Mapping[str, str] = msgspec.field(default_factory=dict)

    @property
    def featured(self) -> Result | None:
        return next((each for each in self.results if each.name == self.featured_name), None)


class SeveralRuns(Report, frozen=True, kw_only=True):
    """Of `validate`. Its own fields speak for all of its runs."""

    runs: list[Report]


class StudyRun(msgspec.Struct, frozen=True, kw_only=True):
    run_dir: str
    varied: dict[str, object]
    outcome: Outcome
    targets: Sequence[Target]
    valid: bool
    finished: bool
    results: list[Result]


class StudyReport(Verdict, frozen=True, kw_only=True):
    format: int = FORMAT
    run_dir: str
    runs: list[StudyRun]
    scaling: list[Curve]


class ComparisonReport(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    runs: list[str]
    names: list[str]
    is_paired: bool
    verdicts: list[str]
    rows: list[Row]
    differences: dict[str, list[object]]
    scaling: list[Curve]
    findings: list[Finding]
    notes: list[str]
    problems: list[str]
    doubts: list[str]
    exit_code: int


class HistoryRun(Verdict, frozen=True, kw_only=True):
    run_dir: str
    start_time: datetime | None
    reread_time: datetime | None
    label: str
    workload: str
    workload_number: int | None  # From 1, in the history's `workloads`.
    results: list[Result]
    targets: Sequence[Target]
    changes: dict[str, list[object]]
    regression: bool


class HistoryReport(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    folder: str
    runs: list[HistoryRun]
    workloads: list[str]
    unreadable: list[str]
    judgement: list[str]
    exit_code: int
