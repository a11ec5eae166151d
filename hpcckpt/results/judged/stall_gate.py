"""The rule on stalls that both gates share.

The statistical test leaves out the slowest checkpoints, and so cannot see a freeze. A recorded
stall needs no test: it is known to have happened.
"""

from hpcckpt.results.judged.run import JudgedPhase
from hpcckpt.results.judged.statements import Statement

LEAST_WITH_STALLS = 0.5  # Of the rate that a run is held against.


def halving_stalls(phase: JudgedPhase, share: float) -> Statement | None:
    """Its stalls, longest first, if they fail a gate. `share` is its rate over the reference's."""
    timed = [stall for stall in phase.stalls if stall.timed_seconds]
    if not timed or share >= LEAST_WITH_STALLS:
        return None
    words = "{seconds:duration} in checkpoint {checkpoint} at {start_time:date}"
    longest = sorted(timed, key=lambda stall: -stall.seconds)
    return Statement(
        "{count:count stall} ({stalls:some})",
        count=len(longest),
        stalls=[Statement(words, (), "", **stall._asdict()) for stall in longest],
    )
