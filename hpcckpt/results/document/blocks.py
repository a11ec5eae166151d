"""What a document is made of. Every string in a block is plain text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import matplotlib.figure

Rows = list[list[str]]
Labelled = list[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    rows: Rows  # The first is the header.
    brief: Rows | None = None  # For a terminal that the rows would not fit.


@dataclass(frozen=True)
class Facts:
    items: Labelled


@dataclass(frozen=True)
class Paragraph:
    text: str
    is_note: bool = False  # Shown in smaller print.


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Figure:
    """Matplotlib is slow to import and to draw, so only a page calls `draw`."""

    draw: "Callable[[], matplotlib.figure.Figure]"


class Bar(NamedTuple):
    label: str
    parts: Mapping[str, float]  # The length of each, by its kind.
    figure: str  # Written at its end.


@dataclass(frozen=True)
class Bars:
    """Bar charts side by side. The browser draws them, so they cost a report no time."""

    charts: Mapping[str, Sequence[Bar]]  # By title.
    colours: Mapping[str, str]  # By kind of part.
    has_legend: bool = False


class Series(NamedTuple):
    label: str
    values: Sequence[float]
    colour: str
    figure: str  # Written at its end.


@dataclass(frozen=True)
class Columns:
    """Column charts side by side, drawn likewise. The series of one chart share their scale."""

    charts: Mapping[str, Sequence[Series]]  # By title.


class Line(NamedTuple):
    label: str
    colour: str
    start: float
    step: float  # From one value to the next.
    values: Sequence[float | None]  # None is a gap.


class Band(NamedTuple):
    start: float
    length: float
    label: str


class TimeChart(NamedTuple):
    """Times are in seconds."""

    lines: Sequence[Line]
    bands: Sequence[Band]
    target: float  # Zero is none.
    origin: str  # What time 0 is.


@dataclass(frozen=True)
class OverTime:
    """Charts side by side, which the browser draws."""

    charts: Mapping[str, TimeChart]  # By title.


class HeatMap(NamedTuple):
    ratios: Sequence[float]  # Of each cell's time to the usual one.
    names: Sequence[str]  # Of each cell; none if there are very many.
    caption: str


@dataclass(frozen=True)
class HeatMaps:
    charts: Mapping[str, HeatMap]  # By title.


Block = Table | Facts | Paragraph | Code | Figure | Bars | Columns | OverTime | HeatMaps


@dataclass(frozen=True)
class Section:
    heading: str  # A terminal leaves it out.
    blocks: Sequence[Block]
    on_page_only: bool = False
    is_folded: bool = False  # On a page.
    is_minor: bool = False  # Markdown, which cannot fold, leaves it out.


@dataclass(frozen=True)
class Document:
    verdict: str
    lead: Sequence[str]  # The first of these lines says what the verdict is about.
    exit_code: int
    sections: Sequence[Section]

    @property
    def figures(self) -> list[Figure]:
        return [each for part in self.sections for each in part.blocks if isinstance(each, Figure)]


def without_empty_columns(rows: Rows) -> Rows:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:]) or not rows[1:]]
    return [list(row) for row in zip(*columns, strict=True)]


def paragraphs(texts: Sequence[str], are_notes: bool = False) -> list[Block]:
    return [Paragraph(text, are_notes) for text in texts if text]


def facts(items: Labelled) -> list[Block]:
    """Those that are known, or no block at all."""
    known = [(label, fact) for label, fact in items if fact]
    return [Facts(known)] if known else []


def code(*texts: str) -> list[Block]:
    return [Code(text) for text in texts if text]
