"""What a document is made of. Every string in a block is plain text."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hpcckpt.results.document.charts import HeatMap, TimeChart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rows = list[list[str]]
Labelled = list[tuple[str, str]]


class Table:
    """The first row is the header. `brief` is for a terminal that `rows` would not fit."""

    def __init__(self, rows: Rows, brief: Rows | None = None) -> None:
        self.rows = _without_empty_columns(rows)
        self.brief = _without_empty_columns(brief) if brief else self.rows


class Facts(NamedTuple):
    items: Labelled


class Paragraph(NamedTuple):
    text: str
    is_note: bool = False  # Shown in smaller print.


class Code(NamedTuple):
    text: str


class Plot(NamedTuple):
    """A figure of Matplotlib's. That is slow to import and to draw, so it is made on demand."""

    draw: "Callable[[], Figure]"

    def as_file(self, suffix: str) -> bytes:
        """In the format that the suffix names. With any other suffix it is SVG."""
        out, kind = io.BytesIO(), suffix.lower().removeprefix(".")
        if kind in ("png", "pdf", "jpg", "jpeg", "eps", "webp"):
            self.draw().savefig(out, format=kind, dpi=150)
        else:
            self.draw().savefig(out, format="svg", metadata={"Title": "hpcckpt"})
        return out.getvalue()


class Bar(NamedTuple):
    label: str
    parts: Mapping[str, float]  # The length of each, by its kind.
    figure: str  # Written at its end.


# The next three are charts side by side, by their titles. The browser draws them, so that a run's
# report needs no Matplotlib.
class Bars(NamedTuple):
    charts: Mapping[str, Sequence[Bar]]
    colours: Mapping[str, str]  # By the kind of a part.
    has_legend: bool = False


class TimeCharts(NamedTuple):
    charts: Mapping[str, TimeChart]


class HeatMaps(NamedTuple):
    charts: Mapping[str, HeatMap]


Block = Table | Facts | Paragraph | Code | Plot | Bars | TimeCharts | HeatMaps


@dataclass(frozen=True)
class Section:
    """One that has no blocks is not shown."""

    heading: str  # A terminal leaves it out.
    blocks: Sequence[Block]
    on_page_only: bool = False
    in_terminal_only: bool = False
    is_folded: bool = False  # On a page.
    is_minor: bool = False  # Markdown, which cannot fold, leaves it out.


class Document(NamedTuple):
    verdict: str
    lead: Sequence[str]  # The first of these lines says what the verdict is about.
    exit_code: int
    sections: Sequence[Section]

    @property
    def plots(self) -> list[Plot]:
        return [each for part in self.sections for each in part.blocks if isinstance(each, Plot)]


def paragraphs(texts: Sequence[str], are_notes: bool = False) -> list[Block]:
    return [Paragraph(text, are_notes) for text in texts if text]


def facts(items: Labelled) -> list[Block]:
    """A block of the facts that are not empty, or no block at all."""
    known = [(label, fact) for label, fact in items if fact]
    return [Facts(known)] if known else []


def code(*texts: str) -> list[Block]:
    return [Code(text) for text in texts if text]


def _without_empty_columns(rows: Rows) -> Rows:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:]) or not rows[1:]]
    return [list(row) for row in zip(*columns, strict=True)]
