"""What the findings of a run or a study come to: its outcome and its exit code."""

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hpcckpt.results.judged.findings import Finding

_CANNOT_TELL = {"unproven_target", "absent_chunks"}  # These errors prove no fault.
# These warnings may explain why a rate differs from another run's.
_AFFECT_RATES = {"overlapping_run", "stall", "slow_node", "slow_target", "cold_read"}
_AFFECT_RATES |= {"node_count", "striping", "server_cache"}


class Answer(enum.IntEnum):
    """The answer of a gate or a target. Its value is the exit code."""

    PASS = 0
    FAIL = 1
    CANNOT_TELL = 3

    @classmethod
    def worst(cls, answers: Iterable["Answer"]) -> "Answer":
        return max(answers, key=[cls.PASS, cls.CANNOT_TELL, cls.FAIL].index, default=cls.PASS)


class Outcome(enum.StrEnum):
    PASS = "pass"
    BELOW_TARGET = "below-target"  # A sound measurement that has missed a target.
    INVALID = "invalid"
    UNFINISHED = "unfinished"

    @property
    def heading(self) -> str:
        return "FAIL" if self is Outcome.BELOW_TARGET else self.upper()

    @property
    def phrase(self) -> str:
        """It completes "the run is ..."."""
        return "below its target" if self is Outcome.BELOW_TARGET else self.value


class Verdict(NamedTuple):
    findings: Sequence[Finding]
    finished: bool

    @classmethod
    def on_all(
        cls, named: Sequence[tuple[str, "Verdict"]], own: Sequence[Finding] = ()
    ) -> "Verdict":
        """The verdict on several runs. `own` are findings that belong to none of them."""
        findings = [f.of_run(name) for name, each in named for f in each.findings]
        return cls(errors_first([*own, *findings]), all(each.finished for _, each in named))

    def has(self, check: str) -> bool:
        return any(finding.check == check for finding in self.findings)

    @property
    def uses_hpc_exemption(self) -> bool:
        """Whether it has warnings that would be errors without --hpc."""
        return any("is_exempt" in finding.figures for finding in self.findings)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def affecting_rates(self) -> list[Finding]:
        return [f for f in self.findings if f.severity == "error" or f.check in _AFFECT_RATES]

    @property
    def valid(self) -> bool:
        return self.finished and not self.errors

    @property
    def is_sound(self) -> bool:
        """Whether its figures can be trusted. A run that only misses a target is sound."""
        return self.finished and {e.check for e in self.errors} <= {"below_target", *_CANNOT_TELL}

    @property
    def outcome(self) -> Outcome:
        if self.valid:
            return Outcome.PASS
        if self.is_sound and self.has("below_target"):
            return Outcome.BELOW_TARGET
        return Outcome.INVALID if self.finished else Outcome.UNFINISHED

    @property
    def exit_code(self) -> Answer:
        if self.valid:
            return Answer.PASS
        has_failed = self.finished and not {each.check for each in self.errors} <= _CANNOT_TELL
        return Answer.FAIL if has_failed else Answer.CANNOT_TELL

    @property
    def validity(self) -> str:
        """Whether it is valid, in the words of the JSON and of `validate`."""
        undecided = "CANNOT TELL" if self.finished else "NOT FINISHED"
        word = {Answer.PASS: "VALID", Answer.FAIL: "INVALID"}.get(self.exit_code, undecided)
        return f"{word} (HPC exemption assumed)" if self.has("hpc_assumed") else word

    @property
    def in_a_table(self) -> str:
        needs_hpc = self.valid and self.uses_hpc_exemption
        return self.outcome.heading + (" with --hpc" if needs_hpc else "")


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity != "error")
