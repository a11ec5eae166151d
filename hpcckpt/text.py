"""Formats numbers, times and tables for people."""

import textwrap
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal

GIB = 2**30
MIB = 2**20
COLUMNS = 100


def size(nbytes: float) -> str:
    for unit, scale in (("PiB", 2**50), ("TiB", 2**40), ("GiB", GIB), ("MiB", MIB), ("KiB", 2**10)):
        if nbytes >= scale * (1 - 0.5 / 1024):  # Else it would be rounded to 1024 of the next.
            return f"{max(nbytes / scale, 1):.4g} {unit}"
    return f"{nbytes:.0f} B"


def duration(seconds: float) -> str:
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.3g} {unit}" if seconds < 999 * scale else "years"
    return f"{seconds * 1000:.3g} ms" if 0 < seconds < 0.9995 else f"{seconds:.3g} s"


def percent(share: float) -> str:
    """Two significant digits, never in exponent form."""
    return f"{Decimal(f'{share * 100:.2g}'):f}%"


def date(time: datetime) -> str:
    """In UTC, as all records are. MLPerf's may have no zone."""
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if time.tzinfo else f"{time:%Y-%m-%d %H:%M}"


def time_of_day(time: datetime) -> str:
    return f"{time.astimezone(UTC):%H:%M:%S} UTC"


def clock(seconds: int) -> str:
    """HH:MM:SS, the one form that Slurm and PBS read alike."""
    return f"{seconds // 3600:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"


def figure(value: float | None) -> str:
    """Three significant digits, never in exponent form."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{Decimal(f'{value:#.3g}'):f}"


def rate(value: float | None, is_upper_bound: bool) -> str:
    return f"at most {figure(value)}" if value and is_upper_bound else figure(value)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns. Nothing is wrapped or cut, so that paths can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def wrapped(line: str, indent: str) -> str:
    """Wraps a line, and indents all but its first row. Paths and flags stay whole."""
    return textwrap.fill(
        line, COLUMNS, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def printable(words: str) -> str:
    """A file's name may hold bytes that are not UTF-8. They become escapes, as JSON has them."""
    return words.encode(errors="backslashreplace").decode()
