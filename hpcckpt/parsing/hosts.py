"""Lists of node names, written as Slurm writes them: nid[001-003,007],login2."""

import itertools
import math
import re

from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers

MAX_HOSTS = 100_000
_RANGE = r"\d{1,12}(?:-\d{1,12})?"
_PATTERN = re.compile(rf"\w(?:[\w.-]|\[{_RANGE}(?:,{_RANGE})*\])*", re.ASCII)
_SEPARATOR = re.compile(r"[\s,]+(?![^\[]*\])")  # A comma inside brackets separates no names.


def host_list(value: object) -> str:
    """The parser of such a setting. It keeps the short form, and also takes a TOML list."""
    joined = ",".join(_patterns(",".join(parsers.many(parsers.line)(value))))
    expand(joined)
    return joined


def expand(hosts: str) -> list[str]:
    """Each name once, in the order given."""
    names: list[str] = []
    for pattern in _patterns(hosts):
        if not _PATTERN.fullmatch(pattern):
            raise InputError(f"{pattern!r} names no nodes. Write n1,n2 or nid[001-004,007].")
        names += _names(pattern, room=MAX_HOSTS - len(names))
    return list(dict.fromkeys(names))


def _patterns(hosts: str) -> list[str]:
    return [pattern for pattern in _SEPARATOR.split(hosts) if pattern]


def _names(pattern: str, room: int) -> list[str]:
    brackets: list[list[str]] = []
    for ranges in re.findall(r"\[(.*?)\]", pattern):
        brackets.append([number for each in ranges.split(",") for number in _numbers(each)])
    if math.prod(map(len, brackets)) > room:
        raise InputError(f"the list names more than {MAX_HOSTS:,} nodes.")
    form = re.sub(r"\[.*?\]", "{}", pattern)
    return [form.format(*numbers) for numbers in itertools.product(*brackets)]


def _numbers(span: str) -> list[str]:
    first, _, last = span.partition("-")
    numbers = range(int(first), int(last or first) + 1)
    if not 0 < len(numbers) <= MAX_HOSTS:
        raise InputError(f"[{span}] is not a rising range of at most {MAX_HOSTS:,} nodes.")
    return [str(number).zfill(len(first)) for number in numbers]
