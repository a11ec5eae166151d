"""Parses values as people type them, on a command line or in a file."""

import datetime
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import TypeVar

from hpcckpt.errors import InputError, unknown

T = TypeVar("T")
Parser = Callable[[object], T]

_NUMBER = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(?:e[+-]?\d{1,2})?"
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SECONDS = {
    name: scale
    for scale, names in (
        (0.001, "ms msec millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
_GROUPING = re.compile(r"(?<=\d)_(?=\d{3})")  # As in MaxText's 10_000.
_CLOCK = re.compile(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]?\d):([0-5]?\d)")
_DAYS_AND_HOURS = re.compile(r"\d{1,4}-\d{1,5}(:\d\d?)?")  # Slurm's 1-12 and 2-00:00.
_BITS = re.compile(r"[KMGTP]i?b|(?i:bps)(?<!Bps)")  # As network people write: 10Gb/s, 100gbps.
_LIST_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,])+")
_MAX_BYTES = 2**60
_MAX_SECONDS = 100 * 365 * 86400


def _word(value: object) -> str:
    return str(value).strip().lower()


def _without_grouping(value: object) -> str:
    return _GROUPING.sub("", _word(value)).removeprefix("+")


def size(value: object) -> int:
    match = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", _without_grouping(value))
    if match and match[2] in _BYTES:
        exact = Fraction(match[1]) * _BYTES[match[2]]
        if exact <= _MAX_BYTES and (match[2] or exact.denominator == 1):
            return int(exact)
    raise InputError(
        f"{value!r} is not a size. Write 512MiB, 0.5GiB, 1GB (10^9 bytes) or a number of bytes."
    )


def rate(value: object) -> int:
    """Bytes a second. Any rate but 0 needs a unit, since a bare 10 could mean anything."""
    match = re.fullmatch(
        rf"({_NUMBER})\s*([a-z]+?)\s*(?:/\s*s(?:ec)?|ps)?", _without_grouping(value)
    )
    if _without_grouping(value) == "0" or (
        match and match[2] in _BYTES and not _BITS.search(str(value))
    ):
        return size(f"{match[1]}{match[2]}") if match else 0
    raise InputError(f"{value!r} is not a rate in bytes. Write 10GiB/s, 500MiB/s or 10GB/s.")


def _span(text: str) -> float | None:
    """The seconds in 01:30:00 or 1h30m. None if it is neither."""
    if match := _CLOCK.fullmatch(text):
        days, hours, minutes, whole_seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + whole_seconds
    term = rf"({_NUMBER})\s*([a-z]+)\s*"
    if len(text) > 64 or not re.fullmatch(f"(?:{term})+", text):
        return None
    terms = re.findall(term, text)
    if any(unit not in _SECONDS for _, unit in terms):
        return None
    total = sum(float(number) * _SECONDS[unit] for number, unit in terms)
    total = round(total, 9)  # 300ms is then exactly 0.3.
    return total if total <= _MAX_SECONDS else None


def seconds(value: object) -> float:
    """A pause or a timeout. A bare number is seconds, as in MaxText."""
    text = _without_grouping(value)
    span = _span(text + "s" if re.fullmatch(_NUMBER, text) else text)
    if span is None:
        raise InputError(
            f"{value!r} is not a duration. Write 200ms, 30 (seconds), 90s, 5m or 1h30m."
        )
    return float(span)


def long_duration(value: object) -> int:
    """A walltime or an MTBF. It needs units: Slurm reads 30 as minutes, PBS as seconds."""
    text = _without_grouping(value)
    if short := _DAYS_AND_HOURS.fullmatch(text):
        text += ":00" if short[1] else ":00:00"
    span = _span(text)
    if span is None or span < 1:
        raise InputError(
            f"{value!r} is ambiguous, unlimited or not a duration. "
            "Write 30m, 1h30m, 48h or 01:30:00."
        )
    return round(span)


def share(value: object) -> float:
    """10% or 0.1. A bare 10 is a percentage too, since no rate can fall by ten times itself."""
    match = re.fullmatch(rf"({_NUMBER})\s*(%?)", _word(value))
    if not match or float(match[1]) >= 100:
        raise InputError(f"{value!r} is not a share. Write 10% or 0.1.")
    number = float(match[1])
    return number / 100 if match[2] or number >= 1 else number


def switch(value: object) -> bool:
    if _word(value) in ("true", "yes", "on", "1"):
        return True
    if _word(value) in ("false", "no", "off", "0"):
        return False
    raise InputError(f"{value!r} is neither true nor false.")


def whole(least: int, most: int) -> Parser[int]:
    def parse(value: object) -> int:
        text = _without_grouping(value)
        number = Fraction(text) if re.fullmatch(f"-?{_NUMBER}", text) else None
        if number is None or number.denominator != 1 or not least <= number <= most:
            raise InputError(f"{value!r} is not a whole number from {least} to {most:,}.")
        return int(number)

    return parse


def choice(kind: str, *names: str) -> Parser[str]:
    def parse(value: object) -> str:
        word = _word(value).replace("_", "-")
        if word not in names:
            raise unknown(kind, str(value), names)
        return word

    return parse


def or_empty(parse: Parser[str]) -> Parser[str]:
    return lambda value: "" if value == "" else parse(value)


def one_of(kind: str, names: Mapping[str, str]) -> Parser[str]:
    """A choice in which several words mean the same."""
    parse = choice(kind, *names)
    return lambda value: names[parse(value)]


def line(value: object) -> str:
    """One line of text. A newline would end a directive and start a shell command."""
    if isinstance(value, bool | list | dict | datetime.date | datetime.time):
        raise InputError(f"{value!r} is not text. Put it in quotes.")
    text = str(value)
    if not re.sub("[\t\u200c\u200d]", " ", text).isprintable():
        raise InputError(f"{text!r} holds a newline or another unprintable character. Remove it.")
    return text


def path(value: object) -> str:
    """A file or a folder. Quotes around it come from a pasted line, and are removed."""
    text = line(value)
    if quoted := re.fullmatch(r"""(["'])([^"']*)\1""", text):
        text = quoted[2].strip()
    if text.startswith("--"):
        raise InputError(f"{text} is an option, so the value is missing. Is a variable unset?")
    return text


def arguments(value: object) -> tuple[str, ...]:
    """A list holds one argument in each item, and a string is split as a shell would."""
    try:
        return many(line)(shlex.split(value) if isinstance(value, str) else value)
    except ValueError as error:
        raise InputError(f"{value!r}: {error}. Write a list, with an argument an item.") from None


def python_command(command: str) -> list[str]:
    """The arguments that start the jobs' Python from any folder. By default it is this one."""
    try:
        is_a_path = os.path.isfile(command)  # It may hold spaces.
        program, *rest = [command] if is_a_path else shlex.split(command) or [sys.executable]
    except ValueError as error:
        raise InputError(f"--python {command!r}: {error}.") from None
    # Not realpath: a virtual environment's interpreter is a symlink, and must stay one.
    return [os.path.abspath(os.path.expanduser(program)) if "/" in program else program, *rest]


def name(value: object) -> str:
    text = line(value).strip()
    if not re.fullmatch(r"(\w[\w.@:+-]*)?", text, re.ASCII):
        raise InputError(f"{text!r} may hold only letters, digits and _ . @ : + -")
    return text


def names(value: object) -> str:
    """One name, or several with commas between them."""
    return ",".join(listed(name)(value))


def many(item: Parser[T]) -> Parser[tuple[T, ...]]:
    """A list, or one item standing for a list of one."""
    return lambda value: tuple(map(item, value if isinstance(value, list | tuple) else [value]))


def listed(item: Parser[T]) -> Parser[tuple[T, ...]]:
    """A list, or text with commas between the items."""
    return lambda value: tuple(map(item, split_list(",".join(many(line)(value)))))


def split_list(text: str) -> list[str]:
    """Splits at commas, except inside brackets as in n[1,3]. Empty items are dropped."""
    return [item.strip() for item in _LIST_ITEM.findall(text) if item.strip()]
