"""The `cold_read` check: a finding for a read that was warm, or is not proven cold."""

from collections.abc import Iterator
from typing import Literal

from hpcckpt import text
from hpcckpt.results.checks.facts import Facts
from hpcckpt.results.report import ReadRates


def cold_read(facts: Facts) -> Iterator[tuple[Literal["error", "warning"], str]]:
    results = facts.results if facts.read else []
    if warm := [result for result in results if result.read.cache == "warm"]:
        names = text.some([result.name for result in warm])
        yield "error", f"the read was warm ({names}): {_explain(warm[0].read)}"
    if unproven := [result for result in results if result.read.cache == "unproven"]:
        message = f"the read is not proven cold: {_explain(unproven[0].read)}"
        yield ("error" if facts.require_cold else "warning"), message


def _explain(read: ReadRates) -> str:
    return f"{read.evidence}. {read.cure}".rstrip()
