"""Time charts and heat maps, and where the page's template draws their parts."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt import text

# Each colour is for the ratios up to its key. Darker is slower, also in grey print.
HEAT = {0.9: "#dbe7f3", 1.1: "#e8eaed", 1.25: "#fde3b0", 1.5: "#f6ae5b", 2: "#dd5b34"}
HEAT |= {math.inf: "#7d1410"}
_CELLS_WIDE = 5  # A heat map is this many times as wide as it is high.
_FEWEST_COLUMNS, _MOST_RINGS, _RINGS_FROM = 24, 20, 1000


class Line(NamedTuple):
    label: str
    colour: str
    start: float
    step: float  # The seconds from one value to the next.
    values: Sequence[float | None]  # None is a gap.


class Band(NamedTuple):
    start: float
    length: float
    label: str


class TimeChart:
    """Rates over time. `x` and `y` are in percent of the chart, from its upper left corner."""

    def __init__(self, lines: list[Line], bands: list[Band], target: float, caption: str) -> None:
        self.lines, self.bands, self.target, self.caption = lines, bands, target, caption
        self.seconds = max(line.start + line.step * len(line.values) for line in lines)
        values = [value for line in lines for value in line.values if value]
        self.top = 1.1 * (max([*values, target]) or 1)

    def x(self, seconds: float) -> float:
        return round(100 * seconds / self.seconds, 2)

    def y(self, value: float) -> float:
        return round(100 - 100 * value / self.top, 2)

    def area(self, line: Line) -> str:
        """An SVG path."""
        path, index = "", 0
        for is_gap, group in itertools.groupby(line.values, lambda value: value is None):
            path += "" if is_gap else f"M{self.x(line.start + index * line.step)} 100"
            for value in group:
                index += 1
                if value is not None:
                    path += f"V{self.y(value)}H{self.x(line.start + index * line.step)}"
            path += "" if is_gap else "V100"
        return path

    @property
    def value_marks(self) -> dict[str, float]:
        return {f"{value:,g}": self.y(value) for value in _round_values(self.top)}

    @property
    def time_marks(self) -> dict[str, float]:
        longer = (each for each in (("h", 3600), ("min", 60)) if self.seconds >= 5 * each[1])
        unit, scale = next(longer, ("s", 1))
        return {f"{n:g} {unit}": self.x(n * scale) for n in _round_values(self.seconds / scale)}


def _round_values(top: float) -> list[float]:
    """Three to six round values from zero, for the marks on an axis."""
    power = 10.0 ** math.floor(math.log10(top / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) < 6)
    return [index * step for index in range(math.ceil(0.97 * top / step))]


class HeatMap:
    """A grid of cells of size 1. `ratios` has each one's time over the usual time.

    `names` may be empty, so that a page of very many cells stays small.
    """

    def __init__(self, ratios: Sequence[float], names: Sequence[str], caption: str) -> None:
        self.caption, count = caption, len(ratios)
        self.columns = max(_FEWEST_COLUMNS, math.ceil(math.sqrt(count * _CELLS_WIDE)))
        self.rows = math.ceil(count / self.columns)
        places = [(index % self.columns, index // self.columns) for index in range(count)]
        limits, cells = list(HEAT), {colour: list[str]() for colour in HEAT.values()}
        for (x, y), ratio in zip(places, ratios, strict=True):
            cells[HEAT[limits[bisect.bisect(limits, ratio)]]].append(f"M{x} {y}h.9")
        self.paths = {colour: "".join(own) for colour, own in cells.items() if own}
        self.titles = [
            (x, y, f"{name}: {text.figure(ratio)} times the usual")
            for (x, y), name, ratio in zip(places, names, ratios, strict=False)
        ]
        # Where a cell is too small to stand out, the slowest get a ring.
        slowest = sorted(zip(ratios, places, strict=True), reverse=True)[:_MOST_RINGS]
        self.rings = [place for ratio, place in slowest if ratio >= 1.5 and count >= _RINGS_FROM]
