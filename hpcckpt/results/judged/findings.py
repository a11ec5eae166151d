"""What a check reports: a message, the figures in it, and the settings to try.

Programs read the figures from the JSON. So a check gives a template and its figures apart, and the
message is made from them. A user's text goes among the figures, and never into a template.
"""

import functools
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from hpcckpt import text
from hpcckpt.results.judged.cures import Cure, with_cures
from hpcckpt.results.measured.asked import Asked

Severity = Literal["error", "warning"]
# Beside these and Python's own, a template has {nodes:count node}, for "1 node" or "2 nodes".
_FORMATS: dict[str, Callable[[Any], str]] = {
    "size": text.size,
    "duration": text.duration,
    "time": text.time_of_day,
    "figure": text.figure,
    "some": text.some,
}


class Finding(msgspec.Struct, frozen=True):
    check: str
    severity: Severity
    message: str
    figures: Mapping[str, object] = {}
    changes: Sequence[Mapping[str, object]] = ()  # Each is a set of settings to try together.

    def __str__(self) -> str:
        return f"{self.check}: {self.message}"

    def of_run(self, name: str) -> "Finding":
        """With the run's name in front, for a list of the findings of several runs."""
        return msgspec.structs.replace(self, message=f"{name}: {self.message}")


class Problem:
    """What a check yields. `advice` is shown where none of the `cures` can be used."""

    def __init__(
        self,
        severity: Severity,
        template: str,
        *,
        cures: Sequence[Cure] = (),
        advice: str = "",
        **figures: Any,
    ) -> None:
        self.severity, self.template, self.figures = severity, template, figures
        self.cures, self.advice = cures, advice

    def as_finding(self, check: str, asked: Asked, with_advice: bool) -> Finding:
        sentence = _Formatter().vformat(self.template, (), self.figures)
        advice = with_cures(sentence, self.cures, asked, self.advice if with_advice else "")
        return Finding(check, self.severity, str(advice), self.figures, advice.changes)


error = functools.partial(Problem, "error")
warning = functools.partial(Problem, "warning")


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("count "):
            return text.count(value, format_spec.removeprefix("count "))
        if format_spec in _FORMATS:
            return _FORMATS[format_spec](value)
        return format(value, format_spec)
