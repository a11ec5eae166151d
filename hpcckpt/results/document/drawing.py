"""What all plots share: their style, their panels and their legend."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpcckpt import text
from hpcckpt.results.document.colours import colour_of

_STYLE = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}
matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]

CLEAR = {"color": "white", "pad": 1}  # Behind a label, so that no line runs through it.
_MARKERS, _DASHES = "osD^vPX*", ("-", "--", "-.", ":")
_MOST_IN_A_LEGEND = 16
# In inches. The margins are fixed, since working them out takes longer than all the drawing.
_WIDTH, _PANEL_HEIGHT, _ABOVE, _BELOW, _LEGEND_ROW = 9.5, 2.2, 0.3, 0.5, 0.22
_OTHER_FORMATS = ("png", "pdf", "jpg", "jpeg", "eps", "webp")


def line_styles(engines: Sequence[str]) -> list[dict[str, Any]]:
    """For a line of each of these engines. Those of one engine differ in marker and dashes."""
    turns = [engines[:index].count(engine) for index, engine in enumerate(engines)]
    return [
        {
            "color": colour_of(engine),
            "marker": _MARKERS[turn % len(_MARKERS)],
            "linestyle": _DASHES[(turn + turn // len(_MARKERS)) % len(_DASHES)],
            "markersize": 4,
        }
        for engine, turn in zip(engines, turns, strict=True)
    ]


def panels(
    phases: Sequence[str] = ("write", "read"), height: float = _PANEL_HEIGHT, share_y: bool = False
) -> tuple[Figure, dict[str, Axes]]:
    """One for each phase."""
    figure = Figure(figsize=(_WIDTH, height))
    [row] = figure.subplots(1, len(phases), sharey=share_y, squeeze=False)
    by_phase = dict(zip(phases, row, strict=True))
    for phase, axes in by_phase.items():
        axes.set_title(phase.capitalize(), y=1)
    return figure, by_phase


def mark_upper_bounds(by_phase: dict[str, Axes], names: Sequence[str]) -> None:
    """Retitles the read's panel, if these lines in it have reads that were not cold."""
    if names and "read" in by_phase:
        title = f"Read (upper bounds, not proven cold: {text.some(names, 2)})"
        by_phase["read"].set_title(title, y=1)


def with_legend(figure: Figure) -> Figure:
    """Also adds the margins to its height."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    below = _BELOW
    if 0 < len(entries) <= _MOST_IN_A_LEGEND:
        columns = max(1, min(6, 120 // (max(map(len, entries)) + 6)))
        figure.legend(entries.values(), entries, loc="lower center", ncols=columns)
        below += 0.1 + _LEGEND_ROW * -(-len(entries) // columns)
    figure.set_figheight(height := figure.get_figheight() + _ABOVE + below)
    figure.subplots_adjust(0.08, below / height, 0.99, 1 - _ABOVE / height, wspace=0.2)
    return figure


def as_svg(figure: Figure) -> str:
    """To put inside a page."""
    out = io.StringIO()
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(out, format="svg", metadata=nothing)
    return out.getvalue()[out.getvalue().index("<svg") :]


def as_file(figure: Figure, suffix: str) -> bytes:
    """In the format that the suffix names. With any other suffix it is SVG."""
    out, kind = io.BytesIO(), suffix.lower().removeprefix(".")
    if kind in _OTHER_FORMATS:
        figure.savefig(out, format=kind, dpi=150)
    else:
        figure.savefig(out, format="svg", metadata={"Title": "hpcckpt"})
    return out.getvalue()
