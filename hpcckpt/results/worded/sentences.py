"""Fills in the templates of what was judged."""

import shlex
import string
from collections.abc import Callable, Mapping
from typing import Any

from hpcckpt import text
from hpcckpt.config.settings import typed_flag
from hpcckpt.results.judged.statements import Cure, Statement
from hpcckpt.results.judged.verdict import Answer, Outcome, Verdict


def words(statement: Statement | None) -> str:
    if statement is None:
        return ""
    ending = _filled(statement.advice, statement.figures)
    if statement.cures:
        ending = f"Try {', or '.join(map(_cure, statement.cures))}."
    said = _filled(statement.template, statement.figures).rstrip(" ")
    return " ".join(filter(None, [said, ending]))


def verdict_word(verdict: Verdict) -> str:
    """Whether it is valid, as the JSON and a validator say it."""
    undecided = "CANNOT TELL" if verdict.finished else "NOT FINISHED"
    word = {Answer.PASS: "VALID", Answer.FAIL: "INVALID"}.get(verdict.exit_code, undecided)
    return f"{word} (HPC exemption assumed)" if verdict.has("hpc_assumed") else word


def outcome_word(outcome: Outcome) -> str:
    return "FAIL" if outcome is Outcome.BELOW_TARGET else outcome.upper()


def _cure(cure: Cure) -> str:
    flags = shlex.join(word for change in cure.changes.items() for word in typed_flag(*change))
    return flags + (f" ({cure.purpose})" if cure.purpose else "")


# Beside these and Python's own, a template has {nodes:count node}, for "1 node" or "2 nodes".
_FORMATS: dict[str, Callable[[Any], str]] = {
    "size": text.size,
    "duration": text.duration,
    "date": text.date,
    "time": text.time_of_day,
    "percent": text.percent,
    "figure": text.figure,
    "some": lambda items: text.some([_Formatter().format_field(each, "") for each in items]),
    "verdict": lambda verdict: verdict.outcome.replace("below-", "below its "),
}


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, Statement):
            return words(value)
        if format_spec.startswith("count "):
            return text.count(value, format_spec.removeprefix("count "))
        return (
            _FORMATS[format_spec](value) if format_spec in _FORMATS else format(value, format_spec)
        )


def _filled(template: str, figures: Mapping[str, object]) -> str:
    return _Formatter().vformat(template, (), figures)
