"""What the exports of `collect` are made from."""

from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.judged.verdict import Verdict


class Exported(NamedTuple):
    """A run, or a study."""

    runs: Sequence[tuple[str, JudgedRun]]  # Each with what its study has varied, if it has one.
    study: Verdict | None = None
    lost: Sequence[str] = ()  # Why the study's other runs cannot be opened.


def phases_of(variant: JudgedVariant) -> list[tuple[str, JudgedPhase]]:
    in_loop = [("restore in loop", variant.in_loop)] if variant.in_loop else []
    write = [("write", variant.write)] if variant.write.timings.seconds else []
    return [*write, ("read", variant.read), *in_loop]
