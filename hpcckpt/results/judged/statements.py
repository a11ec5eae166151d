"""How a rule says what it has found: its figures, a template for them, and what to change.

worded/sentences.py fills the templates in, and lists the formats that they may use. Nothing reads
a sentence back. A user's text goes among the figures, and never into a template.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpcckpt.results.measured.asked import Asked

_MOST_CURES = 3


class Cure(NamedTuple):
    changes: Mapping[str, object]  # Of settings.
    purpose: str = ""


class Statement:
    """`advice` is for what no setting can do. It is shown where there is no cure."""

    def __init__(
        self, template: str, cures: Sequence[Cure] = (), advice: str = "", **figures: object
    ) -> None:
        self.template, self.cures, self.advice, self.figures = template, cures, advice, figures

    def allowed_by(self, asked: Asked) -> "Statement":
        """With only the best of those cures that would plan for this run."""
        allowed = (cure for cure in self.cures if asked.allows(cure.changes))
        cures = list(itertools.islice(allowed, _MOST_CURES))
        return Statement(self.template, cures, self.advice, **self.figures)


def too_noisy(question: str, needed: int, asked: Asked, **figures: object) -> Statement:
    """`question` completes "Too noisy to ...", and about `needed` checkpoints would settle it."""
    return Statement(
        f"Too noisy to {question}.",
        [] if asked.settings.time_budget else [Cure({"checkpoints": needed})],
        "That takes about {needed:,} checkpoints.",
        needed=needed,
        **figures,
    ).allowed_by(asked)
