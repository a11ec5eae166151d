"""What the checks judge: the same facts, whether hpcckpt or mlpstorage recorded them."""

from dataclasses import dataclass, field
from typing import Any

from hpcckpt.plan.division import DivisionEntry
from hpcckpt.records.standing import Standings
from hpcckpt.results.report import Finding, LaunchSummary, Report, Result


@dataclass(kw_only=True)
class Facts:
    launches: list[LaunchSummary]
    write: LaunchSummary | None  # The last complete write, and the read that is bound to it.
    read: LaunchSummary | None
    standings: Standings | None = None  # Of a run of hpcckpt.
    results: list[Result]
    entry: DivisionEntry
    is_from_mlpstorage: bool = False  # Then the reader cannot repeat or mend the run.
    hpc: bool = False  # The run itself is stamped with the HPC exemption.
    assume_hpc: bool = False  # The reader asks for the verdict as if it were.
    gap_excuse: str = ""  # Why a long gap is no breach, if it is none.
    fsync: bool = True
    require_cold: bool = False
    least_bytes_per_second: dict[str, int] = field(default_factory=dict)  # By phase.
    same_filesystem: bool = False
    node_memory_bytes: int = 0
    damaged: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    # Launches that never touched the checkpoints that count: refused, or of an earlier write.
    no_invocations: set[str] = field(default_factory=set)
    wrong_bytes: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    drop_caches_refused: bool = False

    def advice(self, words: str) -> str:
        """A sentence to end a finding, for a reader who made the run and so can act on it."""
        return "" if self.is_from_mlpstorage else f" {words}"

    @property
    def gap_seconds(self) -> float | None:
        write, read = self.write, self.read
        if write and read and write is not read and write.end_time and read.start_time:
            return (read.start_time - write.end_time).total_seconds()
        return None

    @property
    def total_seconds(self) -> float | None:
        if self.write and self.read and self.write.start_time and self.read.end_time:
            return (self.read.end_time - self.write.start_time).total_seconds()
        return None

    def report(self, findings: list[Finding], finished: bool, **details: Any) -> Report:
        began = self.write or next(iter(self.launches), None)
        return Report(
            valid=finished and all(finding.severity != "error" for finding in findings),
            finished=finished,
            hpc=self.hpc,
            gap_seconds=self.gap_seconds,
            total_seconds=self.total_seconds,
            findings=findings,
            results=self.results,
            launches=self.launches,
            start_time=began.start_time if began else None,
            **details,
        )
