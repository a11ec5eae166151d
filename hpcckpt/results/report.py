"""The one result record. JSON, text, Markdown, CSV and HTML are all made from it."""

from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec

from hpcckpt.engines import ENGINES
from hpcckpt.plan.plan import FORMAT

Cache = Literal["cold", "warm", "unproven"]


class Finding(msgspec.Struct, frozen=True):
    check: str
    severity: Literal["error", "warning"]
    message: str


class NodeSeconds(NamedTuple):
    host: str
    seconds: float  # The mean over the checkpoints, until its own data had moved.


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
    o_direct: bool = False
    node_seconds: list[NodeSeconds] = []  # Slowest first; a sample, if there are many.
    slow_nodes: list[str] = []


class ReadRates(Rates, kw_only=True):
    cache: Cache = "unproven"
    evidence: str = "nothing was read"
    cure: str = ""  # What would make this read cold, if it was not and anything is known to.
    verified: bool | None = False
    amplification: float | None = None
    reread_bytes: int = 0


class Interval(msgspec.Struct, frozen=True):
    mtbf_seconds: float
    seconds: float
    lost_share: float


class Result(msgspec.Struct, kw_only=True):
    engine: str
    name: str
    options: dict[str, bool | int] = {}
    bytes_per_checkpoint: int
    padding_bytes: int = 0
    stored_bytes: int | None = None
    write: Rates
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
    remark: str


class Tuning(msgspec.Struct, frozen=True):
    ranking: list[Placing]
    winner: str
    conclusion: str
    orbax_code: str
    maxtext_settings: str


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


class Report(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    valid: bool
    finished: bool
    hpc: bool
    gap_seconds: float | None
    total_seconds: float | None
    findings: list[Finding]
    results: list[Result]
    tuning: Tuning | None = None
    notes: list[str] = []
    run_id: str = ""
    run_dir: str
    workload: str
    filesystem: str = ""
    command: str = ""
    launches: list[LaunchSummary]
    settings: dict[str, Any] = {}
    versions: dict[str, str] = {}

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def exit_code(self) -> int:
        return 0 if self.valid else 1 if self.finished else 3

    @property
    def verdict(self) -> str:
        return "VALID" if self.valid else "INVALID" if self.finished else "NOT FINISHED"

    @property
    def featured(self) -> Result | None:
        """The result shown in detail: a sweep's winner, or the first that training could use."""
        winner = self.tuning.winner if self.tuning else None
        return min(self.results, key=lambda r: (r.name != winner, r.is_ceiling), default=None)
