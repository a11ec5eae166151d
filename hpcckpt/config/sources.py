"""Reads the places that settings come from: files, variables, KEY=VALUE words and flags."""

import difflib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.config.maxtext.config import MaxTextConfig
from hpcckpt.config.maxtext.files import entries_of, is_yaml, known_keys
from hpcckpt.config.maxtext.settings import settings_decided_by, settings_of
from hpcckpt.config.settings import KEYS, SPELLINGS, flag, with_files_found
from hpcckpt.config.settings_file import SavedRun, split_saved
from hpcckpt.config.sites import load_profile
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.files import read_toml
from hpcckpt.parsing.keys import Key, Table, located, parse_table, plain_key, without_unset

# The origins that are no file, variable or flag.
FROM_SITE, FROM_MAXTEXT, FROM_WORD = "site profile", "MaxText", "KEY=VALUE"
_PREFIX = "hpcckpt_"
_CONFIG = Key(parsers.path, nulls=(), needs_text=True)


class Layer(NamedTuple):
    """The settings from one place. In a list of layers, later ones win."""

    origin: str
    values: Table


class Sources(NamedTuple):
    defaults: list[Layer]  # The user's config.toml and variables.
    files: list[Layer]  # MaxText's keys, and a TOML --config.
    typed: list[Layer]  # The words and the flags.
    notes: list[str]
    saved: SavedRun | None  # If --config is the settings.toml of a run.
    maxtext: MaxTextConfig | None = None
    python: str = ""  # The interpreter in which MaxText's own files were looked for.


def merged(layers: list[Layer]) -> Table:
    """The values that win. A null takes back what earlier layers gave."""
    return without_unset({name: value for _, values in layers for name, value in values.items()})


def origins_of(layers: list[Layer]) -> dict[str, str]:
    origins = {name: origin for origin, values in layers for name in values}
    return {name: origins[name] for name in merged(layers)}


def read_sources(
    flags: Table, words: Sequence[str], config: str | None, python: str | None = None
) -> Sources:
    """A YAML file, or a key that only MaxText has, makes it a MaxText run."""
    if config is not None:
        with located("--config"):
            config = os.path.expanduser(str(_CONFIG.read(config)))
    yaml_file = _yaml_file(config, words)
    defaults, notes = _read_defaults()
    tables = [(FROM_WORD, _split(word)) for word in words if word != yaml_file]
    saved = None
    if config and config != yaml_file:
        content = read_toml(Path(config))
        with located(config):
            table, saved = split_saved(content)
        tables.insert(0, (config, table))
        if not content:
            notes.append(f"{config} holds no settings.")

    given = {k: e for origin, table in tables for k, e in entries_of(table, origin).items()}
    is_maxtext = bool(yaml_file or given.keys() - SPELLINGS.keys())
    if is_maxtext:
        ours = SPELLINGS.keys() - known_keys()
        given = {key: entry for key, entry in given.items() if key not in ours}
        tables = [(o, {k: v for k, v in t.items() if plain_key(k) in ours}) for o, t in tables]
    files = [_file_layer(origin, table) for origin, table in tables if origin != FROM_WORD]
    typed = [_typed_layer(origin, table) for origin, table in tables if origin == FROM_WORD]
    typed += [_flag_layer(spelling, value) for spelling, value in flags.items()]
    sources = Sources(defaults, files, typed, notes, saved)
    if not is_maxtext:
        return sources

    python = _jobs_python(sources) if python is None else python
    maxtext = MaxTextConfig(yaml_file, given, python)
    # A word wins over the TOML file, also where the two have different names for a setting.
    decided = settings_decided_by([key for key in given if given[key].origin == FROM_WORD])
    files = [Layer(o, {k: v for k, v in values.items() if k not in decided}) for o, values in files]
    values = with_files_found(settings_of(maxtext), Path(yaml_file or "").parent)
    files.insert(0, Layer(FROM_MAXTEXT, values))
    return sources._replace(files=files, maxtext=maxtext, python=python)


def _yaml_file(config: str | None, words: Sequence[str]) -> str | None:
    names = [word for word in words if "=" not in word]
    files = list(filter(is_yaml, [*names, config or ""]))
    if files[1:]:
        raise InputError(f"{' and '.join(files)}: give one YAML file; base_config names others.")
    return files[0] if files else None


def _jobs_python(sources: Sources) -> str:
    """As far as that is known before MaxText's files are read."""
    values = merged(sources.defaults + sources.files + sources.typed)
    profile = sources.saved.profile if sources.saved else load_profile(values.get("site", "local"))
    return str(values.get("python") or profile.table.get("python") or "")


def _split(word: str) -> dict[str, object]:
    key, equals, value = word.partition("=")
    if not equals:
        raise InputError(f"{word!r} is neither an option nor KEY=VALUE. See --help.")
    return {key: value}


def _typed_layer(origin: str, table: dict[str, object]) -> Layer:
    return Layer(origin, with_files_found(parse_table(KEYS, table)))


def _file_layer(path: str, table: dict[str, object]) -> Layer:
    with located(path):
        return Layer(path, with_files_found(parse_table(KEYS, table), Path(path).parent))


def _flag_layer(spelling: str, value: object) -> Layer:
    name = SPELLINGS[spelling]
    with located(flag(spelling)):
        return Layer(flag(name), with_files_found({name: KEYS[name].read(value, spelling)}))


def _read_defaults() -> tuple[list[Layer], list[str]]:
    """The user's config.toml and HPCCKPT_ variables, and notes on variables that are no setting."""
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(folder, "hpcckpt", "config.toml")
    of_file = [_file_layer(str(path), read_toml(path))] if os.path.exists(path) else []
    of_variables, notes = dict[str, Layer](), []
    for variable, typed in sorted(os.environ.items()):
        if not variable.lower().startswith(_PREFIX):
            continue
        origin, spelling = f"${variable}", plain_key(variable).removeprefix(_PREFIX)
        if (name := SPELLINGS.get(spelling)) is None:
            _refuse_if_misspelt(origin, spelling)
            notes.append(f"{origin} has no effect: no setting has that name.")
            continue
        with located(origin):
            values = with_files_found({name: KEYS[name].read(typed, spelling)})
        other = of_variables.setdefault(name, Layer(origin, values))
        if other.values != values:
            raise InputError(
                f"{other.origin} and {origin} give {name} different values. Unset one."
            )
    return of_file + [of_variables[name] for name in KEYS if name in of_variables], notes


def _refuse_if_misspelt(origin: str, spelling: str) -> None:
    """Only a near miss is refused, since module systems set such names as HPCCKPT_ROOT."""
    for nearest in difflib.get_close_matches(spelling, SPELLINGS, n=1, cutoff=0.8):
        meant = (_PREFIX + nearest).upper()
        raise InputError(f"{origin} is no setting. Did you mean {meant}? Rename it, or unset it.")
