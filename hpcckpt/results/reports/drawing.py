"""What all figures share: their style, their colours, and their two panels."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpcckpt import text
from hpcckpt.engines import ENGINES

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

GREY, RED = "#b4bac2", "#c23b32"
CLEAR = {"color": "white", "pad": 1}  # Behind a label, so that no line runs through it.
_ENGINE_COLOURS = ("#2563a8", "#e0902b", "#22824a", "#8a56ac", "#17a2b8", "#8c564b")
_CEILING_COLOUR = "#59636e"
_MARKERS, _DASHES = "osD^vPX*", ("-", "--", "-.", ":")
_MOST_IN_A_LEGEND = 16
_OTHER_FORMATS = ("png", "pdf", "jpg", "jpeg", "eps", "webp")


def colour_of(engine: str) -> str:
    """The same in every figure of every page."""
    others = [name for name, spec in ENGINES.items() if not spec.is_ceiling]
    if engine in ENGINES and engine not in others:
        return _CEILING_COLOUR
    index = others.index(engine) if engine in others else len(others)
    return _ENGINE_COLOURS[index % len(_ENGINE_COLOURS)]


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


def blank(height: float) -> Figure:
    return Figure(figsize=(9.5, height), layout="constrained")


def panels(height: float, share_y: bool = False) -> tuple[Figure, dict[str, Axes]]:
    """One for the write, and one for the read."""
    figure = blank(height)
    by_phase = dict(zip(("write", "read"), figure.subplots(1, 2, sharey=share_y), strict=True))
    for phase, axes in by_phase.items():
        axes.set_title(phase.capitalize())
    return figure, by_phase


def mark_upper_bounds(axes: Axes, names: Sequence[str]) -> None:
    """Retitles the read's panel, if these lines in it have reads that were not cold."""
    if names:
        axes.set_title(f"Read (upper bounds, not proven cold: {text.some(names, 2)})")


def with_legend(figure: Figure) -> Figure:
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if 0 < len(entries) <= _MOST_IN_A_LEGEND:
        columns = 6 if max(map(len, entries)) < 15 else 3
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)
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
