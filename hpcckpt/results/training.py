"""The training time that each save took away, from the steps of the stand-in loop."""

import math
import statistics
from collections.abc import Sequence

from hpcckpt.records.metadata import Step
from hpcckpt.results.report import WriteRates

_STANDARD_ERRORS = 3  # Neighbouring steps are alike, so two would claim too much.


def add_training_loss(rates: WriteRates, saves: Sequence[Step], asked_step_seconds: float) -> None:
    losses = [_loss(save) for save in saves]
    rates.training_lost_seconds = [lost for lost, _ in losses]
    rates.training_lost_error_seconds = [error for _, error in losses]
    measured = [save.training.baseline_step_seconds for save in saves if save.training]
    rates.train_step_seconds = statistics.median(measured) if measured else asked_step_seconds
    traced = sorted((save for save in saves if save.training and save.training.trace), key=_loss)
    if traced and (middle := traced[len(traced) // 2].training):
        rates.step_trace = middle.trace


def _loss(save: Step) -> tuple[float, float]:
    """The seconds lost, and how far that may be off."""
    loop = save.training
    if loop is None:  # The engine holds no device state, so training would have had to wait.
        return save.seconds, 0.0
    lost = loop.seconds - loop.steps * loop.baseline_step_seconds
    # The steps through the save vary, and the baseline's own error counts for each of them.
    error = loop.baseline_deviation * math.sqrt(loop.steps + loop.steps**2 / loop.baseline_steps)
    return max(lost, save.blocking_seconds), _STANDARD_ERRORS * error
