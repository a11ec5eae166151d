"""Reads tables of keys into structs whose fields carry their own parser and help."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing.parsers import Parser


@dataclass(frozen=True)
class Key:
    """Annotates a struct field with how to read it and what it means."""

    parse: Parser
    help: str = ""
    metavar: str = ""
    aliases: tuple[str, ...] = ()


def keys_of(struct: type) -> dict[str, Key]:
    return {
        name: annotation.__metadata__[0]
        for name, annotation in struct.__annotations__.items()
        if hasattr(annotation, "__metadata__")
    }


def plain_key(key: str) -> str:
    return re.sub(r"[-\s]+", "_", key.strip().lower())


@contextmanager
def located(where: str) -> Iterator[None]:
    """Says where the bad input of the block stands."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def as_table(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{value!r} is not a table. Write it as a [section] of keys.")
    return value


def parse_table(keys: Mapping[str, Key], table: Any) -> dict[str, Any]:
    names = {alias: name for name, key in keys.items() for alias in (name, *key.aliases)}
    parsed: dict[str, Any] = {}
    for typed, value in as_table(table).items():
        name = names.get(plain_key(typed))
        if name is None:
            raise unknown("key", typed, names)
        with located(typed):
            result = keys[name].parse(value)
            if parsed.setdefault(name, result) != result:
                raise InputError(f"{name} is given twice, with different values. Keep one.")
    return parsed
