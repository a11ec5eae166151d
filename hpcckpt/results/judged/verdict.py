"""Findings, and what they come to for a run or a study."""

import enum
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from hpcckpt.results.judged.statements import Statement

Severity = Literal["error", "warning"]

_DOUBTS = {"unproven_target", "absent_chunks"}  # Errors that say only that the run cannot tell.


class Answer(enum.IntEnum):
    """Of a gate or a target. Its value is the exit code."""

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


class Finding(NamedTuple):
    check: str
    severity: Severity
    statement: Statement
    whose: str = ""  # The run's name, where it stands among the findings of several.


class Verdict(NamedTuple):
    findings: Sequence[Finding]
    finished: bool

    @classmethod
    def on_all(
        cls, named: Sequence[tuple[str, "Verdict"]], own: Sequence[Finding] = ()
    ) -> "Verdict":
        findings = [f._replace(whose=name) for name, each in named for f in each.findings]
        return cls(errors_first([*own, *findings]), all(each.finished for _, each in named))

    def has(self, check: str) -> bool:
        return any(finding.check == check for finding in self.findings)

    @property
    def uses_hpc_exemption(self) -> bool:
        """Whether it has warnings that would be errors without --hpc."""
        return any("is_exempt" in finding.statement.figures for finding in self.findings)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def bearing_on_rates(self) -> list[Finding]:
        """The errors, and the warnings that may explain why a rate differs from another run's."""
        checks = {"overlapping_run", "stall", "slow_node", "slow_target", "cold_read"}
        checks |= {"node_count", "striping", "server_cache"}
        return [each for each in self.findings if each.severity == "error" or each.check in checks]

    @property
    def valid(self) -> bool:
        return self.finished and not self.errors

    @property
    def is_sound(self) -> bool:
        """Whether its figures hold. A run that only misses its target is invalid, but sound."""
        return self.finished and {each.check for each in self.errors} <= {"below_target", *_DOUBTS}

    @property
    def outcome(self) -> Outcome:
        if self.valid:
            return Outcome.PASS
        if not self.finished:
            return Outcome.UNFINISHED
        return (
            Outcome.BELOW_TARGET if self.is_sound and self.has("below_target") else Outcome.INVALID
        )

    @property
    def exit_code(self) -> Answer:
        if self.valid:
            return Answer.PASS
        has_failed = self.finished and not {each.check for each in self.errors} <= _DOUBTS
        return Answer.FAIL if has_failed else Answer.CANNOT_TELL


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity != "error")
