"""Reads tables of keys into structs whose fields carry their own parser and help."""

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing import parsers

Table = dict[str, Any]  # Parsed values by key; each has the type of its struct field.
NULLS = ("null", "none")  # As YAML and Python write "no value".
_LONGEST_MESSAGE = 400


class Key(msgspec.Struct, frozen=True):
    """Annotates a struct field with how to read it and what it means."""

    parse: parsers.Parser[object]
    help: str = ""
    metavar: str = ""
    aliases: tuple[str, ...] = ()
    alias_in_gb: str = ""  # Another name for a size, under which it is a bare number of GB.
    nulls: tuple[str, ...] = NULLS  # The words that unset it.
    is_verbatim: bool = False  # Spaces around the text are kept.
    needs_text: bool = False  # Empty text is refused, since something else would be measured.
    needs_gpus: bool = False  # An engine's option that does nothing on CPUs.

    def read(self, value: object, spelling: str = "") -> object:
        """Parses a value from any source. A result of None unsets the key."""
        if isinstance(value, str) and not self.is_verbatim:
            value = value.strip()
        if value is None or (isinstance(value, str) and value.lower() in self.nulls):
            return None
        is_in_gb = spelling and spelling == self.alias_in_gb
        try:
            parsed = self.parse(f"{value}GB" if is_in_gb else value)
        except InputError as error:
            raise InputError(_shortened(str(error))) from None
        if self.needs_text and parsed == "":
            raise InputError("it is empty; is a variable unset? Give a value, or leave it out.")
        return parsed


def _shortened(message: str) -> str:
    """A message quotes the value, which may be most of a file."""
    half = _LONGEST_MESSAGE // 2
    is_short = len(message) <= _LONGEST_MESSAGE
    return message if is_short else f"{message[:half]} ... {message[-half:]}"


def switch(help: str, *aliases: str) -> Key:
    return Key(parsers.switch, help, aliases=aliases)


def keyed_fields(struct: type[msgspec.Struct]) -> list[msgspec.structs.FieldInfo]:
    fields = msgspec.structs.fields(struct)
    return [field for field in fields if hasattr(field.type, "__metadata__")]


@functools.cache
def keys_of(struct: type[msgspec.Struct]) -> dict[str, Key]:
    return {field.name: field.type.__metadata__[0] for field in keyed_fields(struct)}


@functools.cache
def plain_key(key: str) -> str:
    """In lower case, with underscores for dashes and spaces."""
    return re.sub(r"[-\s]+", "_", key.strip().lower())


@contextmanager
def located(where: str) -> Iterator[None]:
    """Puts `where` before the message of any InputError in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def as_table(value: object) -> Mapping[str, object]:
    if not isinstance(value, Mapping):
        raise InputError(f"{value!r} is not a table. Write it as a [section] of keys.")
    return value


def spellings(keys: Mapping[str, Key]) -> dict[str, str]:
    """Maps every name and alias to the name of its key."""
    return {
        alias: name
        for name, key in keys.items()
        for alias in filter(None, (name, *key.aliases, key.alias_in_gb))
    }


def name_of(keys: Mapping[str, Key], typed: str) -> str:
    """The name of a key, however it was spelt."""
    if (plain := plain_key(typed)) in keys:
        return plain
    if plain not in (names := spellings(keys)):
        raise unknown("key", typed, names)
    return names[plain]


def parse_table(keys: Mapping[str, Key], table: object) -> Table:
    parsed: Table = {}
    for typed, value in as_table(table).items():
        name = name_of(keys, typed)
        with located(typed):
            result = keys[name].read(value, plain_key(typed))
            if parsed.setdefault(name, result) != result:
                raise InputError(f"{name} is given twice, with different values. Keep one.")
    return parsed


def without_unset(table: Table) -> Table:
    return {name: value for name, value in table.items() if value is not None}
