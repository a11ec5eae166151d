"""Whether a read may delete its checkpoints."""

from collections.abc import Sequence

from hpcckpt.results.judged.cold import ColdVerdict
from hpcckpt.results.measured.run import MeasuredRun


def read_is_final(run: MeasuredRun, verdicts: Sequence[ColdVerdict], require_cold: bool) -> bool:
    """It has verified every byte, and is cold enough for the run, so a repeat could add nothing."""
    good_enough = {"cold"} if require_cold else {"cold", "unproven"}
    is_verified = all(variant.read.is_whole for variant in run.variants)
    return is_verified and all(verdict.cache in good_enough for verdict in verdicts)
