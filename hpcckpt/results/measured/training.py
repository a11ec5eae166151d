"""The training time that each save took away, from the steps of the stand-in loop."""

import math
import statistics
from collections.abc import Sequence

from hpcckpt.records.metadata import Step
from hpcckpt.results.measured.run import TrainingLoss

_STANDARD_ERRORS = 3  # Neighbouring steps are alike, so two would claim too much.


def training_loss(saves: Sequence[Step], asked_step_seconds: float) -> TrainingLoss:
    losses = [_loss(save) for save in saves]
    baselines = [save.training.baseline_step_seconds for save in saves if save.training]
    traces = [s.training.trace for s in sorted(saves, key=_loss) if s.training and s.training.trace]
    return TrainingLoss(
        seconds=[lost for lost, _ in losses],
        error_seconds=[error for _, error in losses],
        step_seconds=statistics.median(baselines or [asked_step_seconds]),
        trace=traces[len(traces) // 2] if traces else [],
    )


def _loss(save: Step) -> tuple[float, float]:
    """The seconds lost, and how far that may be off."""
    loop = save.training
    if loop is None:  # The engine holds no device state, so training would have had to wait.
        return save.seconds, 0.0
    lost = loop.seconds - loop.steps * loop.baseline_step_seconds
    # The steps through the save vary, and the baseline's own error counts for each of them.
    error = loop.baseline_deviation * math.sqrt(loop.steps + loop.steps**2 / loop.baseline_steps)
    return max(lost, save.blocking_seconds), _STANDARD_ERRORS * error
