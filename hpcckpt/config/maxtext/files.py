"""Finds and reads MaxText's YAML files, and knows the names of its keys."""

import functools
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.files import read_yaml
from hpcckpt.parsing.keys import NULLS, located, plain_key

MAX_BASE_CONFIGS = 8
_BASE = "base.yml"
_IN_A_CHECKOUT = "src/maxtext/configs/"


class Entry(NamedTuple):
    """The value of one key, and where it was given."""

    value: object
    origin: str
    spelling: str  # The key as it was typed.

    @property
    def is_default(self) -> bool:
        """base.yml sets every key, so a value there is nobody's choice."""
        return Path(self.origin).name == _BASE

    @property
    def text(self) -> str:
        """The value as in a KEY=VALUE word. Equal values, such as 1_000 and 1000, read the same."""
        text = "" if self.value is None else str(self.value).strip()
        if isinstance(self.value, list):
            text = json.dumps(self.value)
        if text.startswith("["):
            return re.sub(r"""['"](\w+)['"]""", r"\1", re.sub(r",\s+", ",", text))
        if text.lower() in (*NULLS, "''", '""'):
            return ""
        if text.lower() in ("true", "false"):
            return text.lower()
        number = re.fullmatch(r"([\d_]+)(\.0*)?", text)
        return number[1].replace("_", "") if number else text


Entries = dict[str, Entry]


@functools.cache
def known_keys() -> frozenset[str]:
    lines = Path(__file__).with_name("keys.txt").read_text().splitlines()
    return frozenset(key for line in lines if not line.startswith("#") for key in line.split())


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yml", ".yaml"))


def entries_of(table: dict[str, object], origin: str) -> Entries:
    """Nested tables become dotted keys, as on MaxText's command line: lora.enable_lora."""
    entries: Entries = {}
    for spelling, value in table.items():
        key = plain_key(spelling)
        if isinstance(value, dict) and key.rpartition(".")[2] in known_keys():
            entries |= entries_of({f"{spelling}.{k}": v for k, v in value.items()}, origin)
        else:
            entries[key] = Entry(value, origin, spelling)
    return entries


class ConfigFiles:
    """A run's YAML file, if it has one, merged over the files that base_config names.

    `package` is the folder of the installed MaxText. Its files serve where the user has none.
    """

    def __init__(self, name: str | None, package: Path | None) -> None:
        self._packaged = [package / "configs"] if package else []
        path = self._find_run_file(name) if name else None
        chain = self._read_with_bases(path, depth=0) if path else []
        self._folders = [folder for file, _ in chain for folder in _folders_above(file)]
        self.entries = {key: entry for _, own in reversed(chain) for key, entry in own.items()}
        # A base.yml may be newer than our list of keys.
        bases = [own for file, own in chain if file.name == _BASE]
        self.known_keys = known_keys().union(*bases or [_read_first(self._packaged, _BASE)])

    def of_model(self, name: str) -> Entries:
        """The keys in the model's file. There are none if it has no file."""
        return _read_model(self._folders + self._packaged, name)

    def packaged_defaults(self, model: str) -> Entries:
        """The keys of the installed MaxText when it is given only the model's name."""
        return _read_first(self._packaged, _BASE) | _read_model(self._packaged, model)

    def _find_run_file(self, name: str) -> Path | None:
        """Without a checkout, MaxText looks in its package. None means our built-in base.yml."""
        if os.path.exists(name) or not name.startswith(_IN_A_CHECKOUT):
            return Path(name)
        if self._packaged:
            return self._packaged[0] / name.removeprefix(_IN_A_CHECKOUT)
        if name == _IN_A_CHECKOUT + _BASE:
            return None
        raise InputError(
            f"{name} is not here, and MaxText is not installed. Give the file's whole path, or "
            "give --python an interpreter that has MaxText."
        )

    def _read_with_bases(self, path: Path, depth: int) -> list[tuple[Path, Entries]]:
        """The file, then its base_config, and so on."""
        entries = entries_of(read_yaml(path), str(path))
        if not entries and depth == 0:  # Else base.yml's small model would be measured.
            raise InputError(f"{path} holds no settings. Give the run's own file, or leave it out.")
        base = entries.pop("base_config", None)
        if base is None or base.value is None:
            return [(path, entries)]
        with located(f"{path}: base_config"):
            name = parsers.line(base.value)
            if depth == MAX_BASE_CONFIGS:
                raise InputError(f"a loop, or a chain of more than {MAX_BASE_CONFIGS} files.")
            found = _find(_folders_above(path) + self._packaged, name)
            # The defaults in base.yml that matter here are built in.
            if found is None and Path(name).name != _BASE:
                raise InputError(f"{name} is not beside this file or above it. Give its full path.")
        return [(path, entries), *(self._read_with_bases(found, depth + 1) if found else ())]


def _folders_above(file: Path) -> list[Path]:
    return list(file.absolute().parents)[:4]  # MaxText nests its files no deeper.


def _find(folders: list[Path], *names: str) -> Path | None:
    files = (folder / name for name in names for folder in folders)
    return next(filter(os.path.isfile, files), None)


def _read_first(folders: list[Path], *names: str) -> Entries:
    """Without the file's base_config, which MaxText follows only from a run's own file."""
    path = _find(folders, *names)
    entries = entries_of(read_yaml(path), str(path)) if path else {}
    entries.pop("base_config", None)
    return entries


def _read_model(folders: list[Path], name: str) -> Entries:
    return _read_first(folders, f"models/{name}.yml", f"models/deprecated/{name}.yml")
