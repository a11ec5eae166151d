"""Layers the places that settings come from, and remembers which one won."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.config.settings import KEYS, Settings, flag, with_files_beside
from hpcckpt.config.sites import Site, load_site
from hpcckpt.errors import InputError
from hpcckpt.parsing.files import read_toml
from hpcckpt.parsing.keys import Table, located, parse_table

Layer = tuple[str, Table]
FROM_SITE = "site profile"


class Request(NamedTuple):
    """What was asked for, before anything is derived from it."""

    settings: Settings
    site: Site
    origins: dict[str, str]

    def chosen(self, name: str) -> bool:
        return self.origins.get(name, FROM_SITE) != FROM_SITE


def user_config_path() -> Path:
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(base) / "hpcckpt" / "config.toml"


def gather(
    flags: Table,
    assignments: Sequence[str] = (),
    config: str | None = None,
    here: bool = False,
) -> Request:
    """With `here`, a default site that has a scheduler gives way to the local one."""
    ambient = _ambient_layers()
    explicit = [_file_layer(Path(config))] if config else []
    explicit += _assignment_layers(assignments)
    for name, value in flags.items():
        with located(flag(name)):
            explicit.append((flag(name), {name: KEYS[name].parse(value)}))

    wanted, _ = _flatten(ambient + explicit)
    site, site_settings = load_site(wanted.get("site", "local"), wanted)
    if here and not site.is_local and "site" not in _flatten(explicit)[0]:
        ambient = []  # Their folder and node counts were meant for that cluster.
        site, site_settings = load_site("local", _flatten(explicit)[0])

    values, origins = _flatten([(FROM_SITE, site_settings), *ambient, *explicit])
    # A site's size goes with its model, and its expected file system with its folder.
    for leader, follower in (("model", "size"), ("checkpoint_folder", "expect_filesystem")):
        replaced = origins.get(leader, FROM_SITE) != FROM_SITE
        if replaced and origins.get(follower) == FROM_SITE and not values.get("daos"):
            del values[follower], origins[follower]
    _keep_one_size(values, origins, [FROM_SITE, *(origin for origin, _ in ambient + explicit)])
    # The closed division needs the default number of checkpoints, which a site may have lowered.
    if values.get("division") == "closed" and origins.get("checkpoints") == FROM_SITE:
        del values["checkpoints"], origins["checkpoints"]
    return Request(Settings(**values), site, origins)


def _keep_one_size(values: Table, origins: dict[str, str], order: list[str]) -> None:
    """Of --size and --size-per-node, the one from the later source counts."""
    names = ["size", "size_per_node"]
    if not all(values.get(name) for name in names):
        return
    first, second = (origins[name] for name in names)
    if first == second or (first.startswith("--") and second.startswith("--")):
        raise InputError("--size and --size-per-node say the same thing twice. Keep one.")
    earlier = min(names, key=lambda name: order.index(origins[name]))
    del values[earlier], origins[earlier]


def _flatten(layers: list[Layer]) -> tuple[Table, dict[str, str]]:
    values = {name: value for _, layer in layers for name, value in layer.items()}
    return values, {name: origin for origin, layer in layers for name in layer}


def _file_layer(path: Path) -> Layer:
    table = read_toml(path)
    with located(str(path)):
        return str(path), with_files_beside(parse_table(KEYS, table), path)


def _ambient_layers() -> list[Layer]:
    path = user_config_path()
    layers = [_file_layer(path)] if os.path.exists(path) else []
    for name, key in KEYS.items():
        variable = f"HPCCKPT_{name.upper()}"
        if value := os.environ.get(variable):
            with located(f"${variable}"):
                layers.append((f"${variable}", {name: key.parse(value)}))
    return layers


def _assignment_layers(assignments: Sequence[str]) -> list[Layer]:
    layers = []
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"{assignment!r} is neither an option nor KEY=VALUE. See --help.")
        layers.append(("KEY=VALUE", parse_table(KEYS, {key: value})))
    return layers
