"""The `cold_read` check: a finding for a read that was warm, or is not proven cold."""

from collections.abc import Iterator
from typing import Literal

from hpcckpt import text
from hpcckpt.results.checks.facts import Facts


def cold_read(facts: Facts) -> Iterator[tuple[Literal["error", "warning"], str]]:
    results = facts.results if facts.read else []
    if warm := [result for result in results if result.read.cache == "warm"]:
        names = text.some([result.name for result in warm])
        yield (
            "error",
            f"the read was warm ({names}): {warm[0].read.evidence}. Use real storage, eviction, or "
            "two or more nodes. The checkpoints are kept, so read.sh can be run again.",
        )
    if unproven := [result for result in results if result.read.cache == "unproven"]:
        yield (
            "error" if facts.require_cold else "warning",
            f"the read is not proven cold: {unproven[0].read.evidence}. Under hpcckpt, a first "
            "read on other nodes than the writers proves it on the usual shared file systems.",
        )
