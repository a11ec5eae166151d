"""Reads tables of keys into structs whose fields carry their own parser and help."""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing import parsers

Table = dict[str, Any]  # Parsed values by key; each has the type of its struct field.


@dataclass(frozen=True)
class Key:
    """Annotates a struct field with how to read it and what it means."""

    parse: parsers.Parser[object]
    help: str = ""
    metavar: str = ""
    aliases: tuple[str, ...] = ()
    alias_in_gb: str = ""  # Another name for a size, under which it is a bare number of GB.


def switch(help: str, *aliases: str) -> Key:
    return Key(parsers.switch, help, aliases=aliases)


def keyed_fields(struct: type[msgspec.Struct]) -> list[msgspec.structs.FieldInfo]:
    fields = msgspec.structs.fields(struct)
    return [field for field in fields if hasattr(field.type, "__metadata__")]


@functools.cache
def keys_of(struct: type[msgspec.Struct]) -> dict[str, Key]:
    return {field.name: field.type.__metadata__[0] for field in keyed_fields(struct)}


def plain_key(key: str) -> str:
    return re.sub(r"[-\s]+", "_", key.strip().lower())


@contextmanager
def located(where: str) -> Iterator[None]:
    """Says where the bad input of the block stands."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def as_table(value: object) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise InputError(f"{value!r} is not a table. Write it as a [section] of keys.")
    return value


def spellings(keys: Mapping[str, Key]) -> dict[str, str]:
    """Each way to write a key, with its own name."""
    return {
        alias: name
        for name, key in keys.items()
        for alias in filter(None, (name, *key.aliases, key.alias_in_gb))
    }


def parse_table(keys: Mapping[str, Key], table: object) -> Table:
    names = spellings(keys)
    parsed: Table = {}
    for typed, value in as_table(table).items():
        spelling = plain_key(typed)
        name = names.get(spelling)
        if name is None:
            raise unknown("key", typed, names)
        with located(typed):
            result = keys[name].parse(f"{value}GB" if spelling == keys[name].alias_in_gb else value)
            if parsed.setdefault(name, result) != result:
                raise InputError(f"{name} is given twice, with different values. Keep one.")
    return parsed
