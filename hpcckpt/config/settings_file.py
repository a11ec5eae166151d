"""Writes and reads a run's settings.toml, which --config takes to repeat the run."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from hpcckpt.config.settings import KEYS, Settings, typed_value
from hpcckpt.config.sites import NAMED_TABLES, OVERLAYS, PROFILE_KEYS, Profile, parse_flat_profile
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import Key, Table, as_table, keys_of, located, plain_key, without_unset

SETTINGS_FILE = "settings.toml"
_PROFILE, _SOURCE, _SWEEP = "profile", "copied_from", "sweep"
_HEADER = """\
# To repeat this run: hpcckpt submit --config settings.toml
# The settings that were chosen come first. [profile] is the site's profile as it was, with the
# defaults of that release of hpcckpt. Options beside --config override both.

"""


class SavedRun(NamedTuple):
    """What the file holds besides the settings that were chosen."""

    profile: Profile
    sweep: tuple[str, ...] | None  # The lists of `tune`. An empty tuple is its default sweep.


def as_toml(chosen: Table, saved: SavedRun) -> str:
    usual = msgspec.structs.asdict(Settings())
    defaults = {name: value for name, value in usual.items() if value or value is False}
    own = {name: value for name, value in without_unset(saved.profile.table).items() if value != ()}
    profile = own | {name: value for name, value in defaults.items() if name not in own}
    document = _typed(chosen, KEYS)
    if saved.sweep is not None:
        document[_SWEEP] = saved.sweep
    document[_PROFILE] = {_SOURCE: saved.profile.source} | _typed(profile, PROFILE_KEYS)
    return _HEADER + msgspec.toml.encode(document).decode()


def _typed(table: Table, keys: Mapping[str, Key]) -> Table:
    """Parsed values as a user would type them. A repeat has a folder and a profile of its own."""
    typed: Table = {}
    for name, value in table.items():
        if name in ("site", "run_dir"):
            continue
        if name in OVERLAYS:
            typed[name] = _typed(value, PROFILE_KEYS)
        elif name in NAMED_TABLES:
            own_keys = keys_of(NAMED_TABLES[name])
            typed[name] = {title: _typed(own, own_keys) for title, own in value.items()}
        elif isinstance(value, bool | tuple | dict):
            typed[name] = value
        else:
            words = typed_value(keys[name], value)
            typed[name] = value if words == str(value) and isinstance(value, int) else words
    return typed


def split_saved(table: Mapping[str, object]) -> tuple[dict[str, object], SavedRun | None]:
    """Splits a --config file into its settings and, for a run's settings.toml, the rest."""
    settings = dict(table)
    profile = _take(settings, _PROFILE)
    if profile is None:
        return settings, None
    with located(_PROFILE):
        copy = dict(as_table(profile))
        if not (source := parsers.path(_take(copy, _SOURCE) or "").strip()):
            raise InputError(f'it names no site. Add {_SOURCE} = "NAME".')
        flat = Profile(source, parse_flat_profile(copy))
    with located(_SWEEP):
        axes = _take(settings, _SWEEP)
        sweep = None if axes is None else parsers.many(parsers.line)(axes)
    return settings, SavedRun(flat, sweep)


def _take(table: dict[str, object], name: str) -> object:
    """Removes that key, however it is spelt."""
    spelt = [key for key in table if plain_key(key) == name]
    if spelt[1:]:
        raise InputError(f"{name} is given twice. Keep one.")
    return table.pop(spelt[0]) if spelt else None
