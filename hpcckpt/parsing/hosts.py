"""Lists of node names, written as Slurm writes them: nid[001-003,007],login2."""

import itertools
import re

from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers

MAX_HOSTS = 100_000
_RANGE = r"\d{1,12}(?:-\d{1,12})?"
_PATTERN = re.compile(rf"\w(?:[\w.-]|\[{_RANGE}(?:,{_RANGE})*\])*", re.ASCII)


def host_list(value: object) -> str:
    """Parses a setting that names nodes. It keeps the short form, and also takes a TOML list."""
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
    return [pattern for item in parsers.split_list(hosts) for pattern in item.split()]


def _names(pattern: str, room: int) -> list[str]:
    brackets = [ranges.split(",") for ranges in re.findall(r"\[(.*?)\]", pattern)]
    count = 1
    for spans in brackets:  # Counted before any name is made.
        count = min(count * sum(len(_numbers(span)) for span in spans), room + 1)
    if count > room:
        raise InputError(f"the list names more than {MAX_HOSTS:,} nodes.")
    form = re.sub(r"\[.*?\]", "{}", pattern)
    choices = ([number for span in spans for number in _padded(span)] for spans in brackets)
    return [form.format(*numbers) for numbers in itertools.product(*choices)]


def _numbers(span: str) -> range:
    first, _, last = span.partition("-")
    numbers = range(int(first), int(last or first) + 1)
    if not 0 < len(numbers) <= MAX_HOSTS:
        raise InputError(f"[{span}] is not a rising range of at most {MAX_HOSTS:,} nodes.")
    return numbers


def _padded(span: str) -> list[str]:
    width = len(span.partition("-")[0])
    return [str(number).zfill(width) for number in _numbers(span)]
