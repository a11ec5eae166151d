"""The line plots of one run."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hpcckpt import text
from hpcckpt.results.document.drawing import line_styles, mark_upper_bounds, panels, with_legend
from hpcckpt.results.worded.schema import Rates, Result


def each_checkpoint(results: Sequence[Result]) -> Figure:
    figure, by_phase = panels()
    mark_upper_bounds(by_phase, [r.name for r in results if r.read.is_upper_bound])
    for phase, axes in by_phase.items():
        for result, style in zip(results, line_styles([r.engine for r in results]), strict=True):
            rates: Rates = getattr(result, phase)
            seconds = rates.seconds if rates.gib_per_s else []
            first = len(result.write.seconds) - len(seconds) + 1
            each = [result.bytes_per_checkpoint / text.GIB / time for time in seconds]
            style |= {"marker": ""} if len(each) > 50 else {}
            axes.plot(range(first, first + len(each)), each, label=result.name, **style)
        axes.set(xlabel="checkpoint", ylabel="GiB/s", ylim=(0, axes.get_ylim()[1] * 1.08))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    return with_legend(figure)


def training_steps(results: Sequence[Result], featured: Result) -> Figure:
    """Of a sweep, only the featured variant and the first of each engine."""
    figure, by_phase = panels(["write"])
    axes, firsts = by_phase["write"], {result.engine: result for result in reversed(results)}
    for result, style in zip(results, line_styles([r.engine for r in results]), strict=True):
        is_shown = result is featured or result is firsts[result.engine]
        if is_shown and result.write.step_trace:
            ends, seconds = zip(*result.write.step_trace, strict=True)
            axes.plot(ends, seconds, drawstyle="steps-pre", label=result.name, **style)
    axes.axvline(0, color="black", linestyle=":", linewidth=0.8)
    axes.set_title("")
    axes.set(xlabel="seconds from the start of the save", ylabel="seconds for a step")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    return with_legend(figure)
