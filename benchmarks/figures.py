"""A row of the benchmark's tables, and running what it measures."""

import statistics
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

from hpcckpt import text

HPCCKPT = (sys.executable, "-m", "hpcckpt")


def row(
    name: str, values: Iterable[float], least: float | None = None, most: float | None = None
) -> list[str]:
    values = list(values)
    median = statistics.median(values)
    spread = f"{text.figure(median)} ({text.figure(min(values))}-{text.figure(max(values))})"
    bounds = [f"{word} {bound:g}" for word, bound in ((">=", least), ("<=", most)) if bound]
    met = (least or 0) <= median <= (most or median)
    return [name, spread, ", ".join(bounds), ("met" if met else "MISSED") if bounds else ""]


def ratio_row(name: str, own: list[float], base: list[float], *bounds: float | None) -> list[str]:
    """Each ratio is taken within a round."""
    return row(name, (a / b for a, b in zip(own, base, strict=True)), *bounds)


def output_of(*argv: object, **options: Any) -> str:
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    if done.returncode not in (0, 3):
        sys.exit(f"{argv} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
