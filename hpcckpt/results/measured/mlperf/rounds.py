"""What differs between the rounds of MLPerf Storage, whose results are judged by their own."""

from typing import NamedTuple

from hpcckpt.plan.division import DivisionRules
from hpcckpt.results.measured.mlperf.files import Metadata


class Round(NamedTuple):
    name: str
    division_rules: DivisionRules
    allows_pieces: bool  # A phase's ten checkpoints may be spread over several invocations.
    has_gap_limit: bool


# From its Submission_guidelines.md, section 2.2.
V2 = Round(
    "v2.0",
    DivisionRules(has_large_subsets=True, open_is_like_closed=True, may_nest_paths=True),
    allows_pieces=True,
    has_gap_limit=False,
)
# From its Rules.md. By a slip these allowed large subsets, whose results were then withdrawn.
V3 = Round("v3.0", DivisionRules(may_nest_paths=True), allows_pieces=False, has_gap_limit=True)


def round_of(metadata: Metadata) -> Round:
    """No file names its round, but v3.0 renamed the settings and added the launch's times."""
    return V3 if metadata.parameters or metadata.invocation_start_time else V2
