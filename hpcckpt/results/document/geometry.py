"""Where the page's template draws the parts of a time chart and of a heat map."""

import bisect
import itertools
import math
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.results.document.blocks import HeatMap, Line, TimeChart

# By the ratio that each class reaches. Darker is slower, also in print and to any eye.
HEAT = {0.9: "#dbe7f3", 1.1: "#e8eaed", 1.25: "#fde3b0", 1.5: "#f6ae5b", 2: "#dd5b34"}
HEAT |= {math.inf: "#7d1410"}
_CELLS_WIDE = 5  # Times as many as high.
_FEWEST_COLUMNS, _MOST_RINGS, _RINGS_FROM = 24, 20, 1000


class Axes(NamedTuple):
    """Places are in percent of the chart, from its upper left corner."""

    seconds: float
    top: float

    @classmethod
    def of(cls, chart: TimeChart) -> "Axes":
        values = [value for line in chart.lines for value in line.values if value]
        seconds = max(line.start + line.step * len(line.values) for line in chart.lines)
        return cls(seconds, 1.1 * (max([*values, chart.target]) or 1))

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
        unit, scale = next(
            (unit, scale)
            for unit, scale in (("h", 3600), ("min", 60), ("s", 1))
            if self.seconds >= 5 * scale or scale == 1
        )
        return {f"{n:g} {unit}": self.x(n * scale) for n in _round_values(self.seconds / scale)}


def _round_values(top: float) -> list[float]:
    """Three to six of them, from zero."""
    power = 10.0 ** math.floor(math.log10(top / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) < 6)
    return [index * step for index in range(math.ceil(0.97 * top / step))]


class Grid(NamedTuple):
    """A heat map's cells, each of size 1."""

    columns: int
    rows: int
    paths: dict[str, str]  # Lines through the cells of each colour.
    titles: list[tuple[int, int, str]]
    rings: list[tuple[int, int]]  # Around the slowest cells, where one is too small to stand out.

    @classmethod
    def of(cls, heat: HeatMap) -> "Grid":
        count = len(heat.ratios)
        columns = max(_FEWEST_COLUMNS, math.ceil(math.sqrt(count * _CELLS_WIDE)))
        places = [(index % columns, index // columns) for index in range(count)]
        limits, cells = list(HEAT), {colour: list[str]() for colour in HEAT.values()}
        for (x, y), ratio in zip(places, heat.ratios, strict=True):
            cells[HEAT[limits[bisect.bisect(limits, ratio)]]].append(f"M{x} {y}h.9")
        titles = [
            (x, y, f"{name}: {text.figure(ratio)} times the usual")
            for (x, y), name, ratio in zip(places, heat.names, heat.ratios, strict=False)
        ]
        slowest = sorted(zip(heat.ratios, places, strict=True), reverse=True)[:_MOST_RINGS]
        rings = [place for ratio, place in slowest if ratio >= 1.5 and count >= _RINGS_FROM]
        paths = {colour: "".join(own) for colour, own in cells.items() if own}
        return cls(columns, -(-count // columns), paths, titles, rings)
