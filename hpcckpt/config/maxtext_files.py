"""Reads MaxText's YAML files, and knows the names of its keys."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.files import read_yaml
from hpcckpt.parsing.keys import located, plain_key

MAX_BASE_CONFIGS = 8
_BASE = "base.yml"


class Entry(NamedTuple):
    value: object
    origin: str
    typed_key: str


Entries = dict[str, Entry]


class Config(NamedTuple):
    """A YAML file over the files that it is based on."""

    entries: Entries
    folders: list[Path]  # In which MaxText's own files may be.
    declared: set[str]  # The keys of its base.yml, which may be newer than our list.

    def model_file(self, name: str) -> Path | None:
        files = (folder / "models" / f"{name}.yml" for folder in self.folders)
        return next(filter(os.path.isfile, files), None)


@functools.cache
def known_keys() -> frozenset[str]:
    lines = Path(__file__).with_name("maxtext_keys.txt").read_text().splitlines()
    return frozenset(key for line in lines if not line.startswith("#") for key in line.split())


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yml", ".yaml"))


def entries_of(table: dict[str, object], origin: str) -> Entries:
    return {plain_key(key): Entry(value, origin, key) for key, value in table.items()}


def load_run(path: Path) -> Config:
    """A model's file may be empty, but a run's would silently stand for base.yml's small model."""
    if not (table := read_yaml(path)):
        raise InputError(f"{path} holds no settings. Give the run's own file, or leave it out.")
    return _over_its_bases(path, table, depth=0)


def load(path: Path, depth: int = 0) -> Config:
    return _over_its_bases(path, read_yaml(path), depth)


def _over_its_bases(path: Path, table: dict[str, object], depth: int) -> Config:
    entries = entries_of(table, str(path))
    folders = list(path.absolute().parents)[:4]  # As deep as MaxText nests its files.
    declared = set(entries) if path.name == _BASE else set()
    base = entries.pop("base_config", None)
    if base is None or base.value is None:
        return Config(entries, folders, declared)
    with located(f"{path}: base_config"):
        name = parsers.line(base.value)
        if depth == MAX_BASE_CONFIGS:
            raise InputError(f"a loop, or a chain of more than {MAX_BASE_CONFIGS} files.")
        found = next(filter(os.path.isfile, (folder / name for folder in folders)), None)
        if found is None and Path(name).name != _BASE:
            raise InputError(f"{name} is not beside this file or above it. Give its whole path.")
    if found is None:  # Its defaults for the keys that count here are built in.
        return Config(entries, folders, declared)
    below = load(found, depth + 1)
    return Config(below.entries | entries, below.folders + folders, below.declared | declared)
