"""How a rate grows with the number of nodes, and where it stops growing."""

from collections.abc import Sequence

import msgspec

from hpcckpt import text
from hpcckpt.results import significance
from hpcckpt.results.report import Rates, Report
from hpcckpt.results.significance import Difference

# More nodes count as useless if they add less than this share of the rate. Where they are less than
# twice as many, it is this share of what they ideally would add.
_WORTHWHILE = 0.25


class Point(msgspec.Struct, frozen=True):
    nodes: int
    gib_per_s: float
    min_gib_per_s: float
    max_gib_per_s: float
    gib_per_s_per_node: float
    efficiency: float  # That, against the smallest run's.
    is_upper_bound: bool = False  # Of a read that is not proven cold.


class Curve(msgspec.Struct, frozen=True):
    engine: str
    name: str  # The variant's, and whatever else sets these runs apart from others.
    phase: str
    points: list[Point]
    saturation_nodes: int | None  # More nodes than this were shown to add little.
    conclusion: str

    @property
    def has_upper_bounds(self) -> bool:
        return any(point.is_upper_bound for point in self.points)


def curves(reports: Sequence[tuple[str, Report]]) -> list[Curve]:
    """Runs that come with the same words lie on one curve. Of one size, the last counts."""
    by_curve: dict[tuple[str, str, str], dict[int, Rates]] = {}
    for words, report in reports:
        # A run that shared the file system would bend the curve.
        for result in report.results if report.is_sound and report.was_alone else ():
            for phase, key in (("write", "nodes"), ("read", "read_nodes")):
                launches = [each for each in report.launches if getattr(each, f"{phase}s")]
                nodes = report.settings.get(key) or (launches[-1].nodes if launches else 0)
                rates: Rates = getattr(result, phase)
                if nodes and rates.bytes_over_time_gib_per_s:
                    name = f"{result.name} {words}".strip()
                    by_curve.setdefault((result.engine, name, phase), {})[nodes] = rates
    return [
        _curve(*key, by_nodes)
        for key, unsorted in by_curve.items()
        if len(by_nodes := dict(sorted(unsorted.items()))) > 1
    ]


def _curve(engine: str, name: str, phase: str, by_nodes: dict[int, Rates]) -> Curve:
    nodes, conclusion = _saturation(by_nodes)
    if held_up := [f"{n:,}" for n, rates in by_nodes.items() if rates.limited_by == "slow-node"]:
        conclusion += f". Slow nodes bend this curve, at {text.some(held_up)} nodes"
    return Curve(engine, name, phase, _points(by_nodes), nodes, conclusion)


def _points(by_nodes: dict[int, Rates]) -> list[Point]:
    points: list[Point] = []
    for nodes, rates in by_nodes.items():
        rate = rates.bytes_over_time_gib_per_s or 0
        efficiency = rate / nodes / points[0].gib_per_s_per_node if points else 1.0
        least, most = rates.min_gib_per_s or rate, rates.max_gib_per_s or rate
        points.append(
            Point(nodes, rate, least, most, rate / nodes, efficiency, rates.is_upper_bound)
        )
    return points


def _saturation(by_nodes: dict[int, Rates]) -> tuple[int | None, str]:
    counts = list(by_nodes)
    if not all(rates.seconds for rates in by_nodes.values()):
        return None, "cannot tell, without the times of the single checkpoints"
    if any(rates.is_upper_bound for rates in by_nodes.values()):
        return None, "cannot tell, since reads that are not proven cold give only upper bounds"
    comparisons = len(counts) * (len(counts) - 1) // 2

    def gain(fewer: int, more: int) -> tuple[Difference, float]:
        """How many times as fast the larger run is, and what would be worthwhile."""
        smaller, larger = by_nodes[fewer].seconds_per_gib, by_nodes[more].seconds_per_gib
        found = significance.difference(smaller, larger, comparisons)
        return found, 1 + _WORTHWHILE * min(1, more / fewer - 1)

    for index, nodes in enumerate(counts[:-1]):
        gains = (gain(nodes, more) for more in counts[index + 1 :])
        if all(found.high < worthwhile for found, worthwhile in gains):
            rate = text.figure(by_nodes[nodes].bytes_over_time_gib_per_s)
            return nodes, f"saturated by {text.count(nodes, 'node')}, at {rate} GiB/s"
    fewer, more = counts[-2:]
    found, worthwhile = gain(fewer, more)
    seen = f"{more:,} nodes were {found.ratio:.2f} times as fast as {fewer:,}"
    if found.low > worthwhile:
        return None, f"no saturation was reached: {seen}"
    return None, f"{seen}. Whether that is saturation, this study {found.cannot_tell(worthwhile)}"
