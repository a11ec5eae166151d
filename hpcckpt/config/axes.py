"""Parses the KEY=A,B lists of --vary and --sweep."""

import math
import re
from collections.abc import Sequence

from hpcckpt.config.settings import KEYS, Settings
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import Table, located, name_of, plain_key, without_unset

_SMALL_BARE_NUMBER = re.compile(r"(?=.*[1-9])\d{0,4}(\.\d*)?")  # Zero needs no unit.
_HAS_UNIT = re.compile(r"[\d.]\s*[a-z][a-z/]*$", re.IGNORECASE)
# A thousands separator: in 1,024 the zero shows it, and in 512,1,536 the 1 that follows 512.
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3},0\d\d\b|(?<=\d{3},)\s*\d,\d{3}\b")


def parse_axes(option: str, axes: Sequence[str], most: int) -> dict[str, list[object]]:
    """For each setting, its distinct values. `most` limits the number of their combinations."""
    parsed = []
    for axis in axes:
        with located(f"{option} {axis}"):
            parsed.append(_parse_axis(axis))
    if (count := math.prod(len(values) for _, values in parsed)) > most:
        raise InputError(f"{option} makes {count:,} combinations; the limit is {most}.")
    choices: dict[str, list[object]] = {}
    for name, values in parsed:
        if name in choices:
            raise InputError(f"{option}: {name} is varied twice. Give all its values in one list.")
        choices[name] = values
    return choices


def with_defaults(combination: Table, defaults: Settings) -> Table:
    """A null in a list stands for the site's default."""
    return {name: getattr(defaults, name) for name in combination} | without_unset(combination)


def _parse_axis(axis: str) -> tuple[str, list[object]]:
    typed_key, _, typed_values = axis.partition("=")
    items = parsers.split_list(typed_values)
    if not items:
        raise InputError("write KEY=A,B such as engine=orbax,raw.")
    name = name_of(KEYS, typed_key)
    if type(getattr(Settings(), name)) in (int, float):
        _check_thousands(typed_values)
        _check_units(items, is_time=KEYS[name].parse is parsers.seconds)
    return name, list(dict.fromkeys(KEYS[name].read(item, plain_key(typed_key)) for item in items))


def _check_thousands(typed: str) -> None:
    if found := _THOUSANDS.search(typed):
        number = found[0].strip()
        raise InputError(
            f"{number} is ambiguous: one number, or two? Write {number.replace(',', '')}, or for "
            "two put a space after the comma."
        )


def _check_units(items: Sequence[str], is_time: bool) -> None:
    """Refuses 20,50,100ms, whose writer probably meant the unit for every value."""
    with_unit = [index for index, item in enumerate(items) if _HAS_UNIT.search(item)]
    if not with_unit:
        return
    last_with_unit = with_unit[-1]
    for item in items if is_time else items[:last_with_unit]:
        if _SMALL_BARE_NUMBER.fullmatch(item):
            raise InputError(
                f"{item} is ambiguous beside {items[last_with_unit]}. Give each value its own "
                "unit, and write a fraction with a point."
            )
