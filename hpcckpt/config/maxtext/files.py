"""Reads MaxText's YAML files, and knows the names of its keys."""

import functools
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.files import read_text, read_yaml
from hpcckpt.parsing.keys import located, plain_key

MAX_BASE_CONFIGS = 8
_BASE = "base.yml"
_IN_A_CHECKOUT = "src/maxtext/configs/"


class Entry(NamedTuple):
    value: object
    origin: str
    typed_key: str

    @property
    def is_default(self) -> bool:
        """base.yml sets every key, so nobody has chosen what stands there."""
        return Path(self.origin).name == _BASE


Entries = dict[str, Entry]


class Config(NamedTuple):
    """A YAML file over the files that it is based on."""

    entries: Entries
    folders: list[Path]  # In which MaxText's own files may be.
    declared: set[str]  # The keys of its base.yml, which may be newer than our list.

    def model_file(self, name: str) -> Path | None:
        kinds = ("models", "models/deprecated")
        files = (folder / kind / f"{name}.yml" for kind in kinds for folder in self.folders)
        return next(filter(os.path.isfile, files), None)


@functools.cache
def known_keys() -> frozenset[str]:
    lines = Path(__file__).with_name("keys.txt").read_text().splitlines()
    return frozenset(key for line in lines if not line.startswith("#") for key in line.split())


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yml", ".yaml"))


def entries_of(table: dict[str, object], origin: str) -> Entries:
    return {plain_key(key): Entry(value, origin, key) for key, value in table.items()}


def dotted(entries: Entries) -> Entries:
    """With the keys of MaxText's tables as a command line has them: lora.enable_lora."""
    found: Entries = {}
    for key, entry in entries.items():
        if key in known_keys() and isinstance(entry.value, dict):
            table = {f"{entry.typed_key}.{name}": own for name, own in entry.value.items()}
            found |= entries_of(table, entry.origin)
        else:
            found[key] = entry
    return found


def axis_rules(entry: Entry) -> dict[str, set[str]]:
    """The mesh's axes for each name of a dimension. Of several rules for one, the first counts."""
    import yaml

    try:
        if is_yaml(entry.origin):  # read_yaml has left out what is nested.
            rules = yaml.load(read_text(Path(entry.origin)), yaml.BaseLoader)[entry.typed_key]
        else:
            rules = yaml.load(str(entry.value), yaml.BaseLoader)
        return {name: {to} if isinstance(to, str) else set(to) for name, to in reversed(rules)}
    except (yaml.YAMLError, RecursionError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{entry.origin}: {entry.typed_key} must be a list such as [[embed,[fsdp]]]."
        ) from None


def variables(keys: Collection[str]) -> Entries:
    """MaxText takes the variable M_KEY for a key."""
    names = {name: name[2:].lower() for name in os.environ if name[:2] == "M_" and name.isupper()}
    return {
        key: Entry(os.environ[name], "the environment", name)
        for name, key in names.items()
        if key in keys
    }


def load_run(name: str | None, package: Path | None) -> Config:
    """The run's file, if it has one, with what the installed `package` of MaxText's adds."""
    installed = [package / "configs"] if package else []
    config = Config({}, [], set())
    if path := name and _run_file(name, installed):
        # A model's file may be empty, but a run's would silently stand for base.yml's small model.
        if not (table := read_yaml(path)):
            raise InputError(f"{path} holds no settings. Give the run's own file, or leave it out.")
        config = _over_its_bases(path, table, 0, installed)
    declared = config.declared
    if installed and not declared and (installed[0] / _BASE).is_file():
        declared = load(installed[0] / _BASE).declared
    return Config(config.entries, config.folders + installed, declared)


def _run_file(name: str, installed: list[Path]) -> Path | None:
    """Without a checkout, MaxText looks in its package. None stands for the built-in base.yml."""
    if os.path.exists(name) or not name.startswith(_IN_A_CHECKOUT):
        return Path(name)
    if installed:
        return installed[0] / name.removeprefix(_IN_A_CHECKOUT)
    if name == _IN_A_CHECKOUT + _BASE:
        return None
    raise InputError(
        f"{name} is not here, and MaxText is not installed. Give the file's whole path, or give "
        "--python an interpreter that has MaxText."
    )


def load(path: Path) -> Config:
    return _over_its_bases(path, read_yaml(path), 0, [])


def _over_its_bases(
    path: Path, table: dict[str, object], depth: int, installed: list[Path]
) -> Config:
    entries = dotted(entries_of(table, str(path)))
    folders = list(path.absolute().parents)[:4]  # As deep as MaxText nests its files.
    declared = set(entries) if path.name == _BASE else set()
    base = entries.pop("base_config", None)
    if base is None or base.value is None:
        return Config(entries, folders, declared)
    with located(f"{path}: base_config"):
        name = parsers.line(base.value)
        if depth == MAX_BASE_CONFIGS:
            raise InputError(f"a loop, or a chain of more than {MAX_BASE_CONFIGS} files.")
        files = (folder / name for folder in folders + installed)
        found = next(filter(os.path.isfile, files), None)
        if found is None and Path(name).name != _BASE:
            raise InputError(f"{name} is not beside this file or above it. Give its whole path.")
    if found is None:  # Its defaults for the keys that count here are built in.
        return Config(entries, folders, declared)
    below = _over_its_bases(found, read_yaml(found), depth + 1, installed)
    return Config(below.entries | entries, below.folders + folders, below.declared | declared)
