"""Layers the places that settings come from, and remembers which one won."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from hpcckpt.config.maxtext import run as maxtext
from hpcckpt.config.maxtext.command import MaxTextCommand
from hpcckpt.config.maxtext.files import entries_of, is_yaml, known_keys, load_run
from hpcckpt.config.settings import KEYS, Settings, flag, with_files_found
from hpcckpt.config.settings_file import SavedRun, split_saved
from hpcckpt.config.sites import Profile, Site, load_profile, site_of
from hpcckpt.config.variables import read_variables
from hpcckpt.engines.options import REPLICA_PARALLEL
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.files import read_toml
from hpcckpt.parsing.keys import (
    Key,
    Table,
    located,
    name_of,
    parse_table,
    plain_key,
    spellings,
    without_unset,
)
from hpcckpt.workload.maxtext.installed import package_folder
from hpcckpt.workload.train_state import Precision

Layer = tuple[str, Table]
FROM_SITE = "site profile"
_WORD = "KEY=VALUE"
_CONFIG = Key(parsers.path, nulls=(), needs_text=True)
# Defaults that place a job on a cluster, or size it for one. Targets and folders hold anywhere.
_FOR_A_CLUSTER = {
    *("site", "daos", "account", "queue", "reservation", "nodelist", "exclude", "avoid_writers"),
    *("nodes", "ranks_per_node", "read_nodes", "read_ranks_per_node", "walltime", "python"),
    *("platform", "devices_per_rank", "replicas", "tensor_parallel"),
    *("model", "size", "size_per_node"),
}
# The only defaults of the user's own that hold when a run is repeated.
_OWN_IN_A_REPEAT = ("account", "run_dir")
_BROUGHT_BY_MAXTEXT = {*Precision._fields, "checkpoints", REPLICA_PARALLEL}


class Request(NamedTuple):
    """What was asked for, before anything is derived from it."""

    settings: Settings
    site: Site
    origins: dict[str, str]
    site_defaults: Settings
    notes: tuple[str, ...] = ()
    implied: frozenset[str] = frozenset()  # The settings that a MaxText run brings unasked.
    profile: Profile | None = None  # From which `site` was made.
    sweep: tuple[str, ...] | None = None  # Of the `tune` that it repeats.
    kept_run: Any = None  # Under --restore-from RUN, a plan.source.KeptRun from that run's records.
    maxtext: MaxTextCommand | None = None

    def chosen(self, name: str) -> bool:
        return self.origins.get(name, FROM_SITE) != FROM_SITE

    def stated(self, name: str) -> bool:
        """Whether the user has given this very setting, and so expects it to have an effect."""
        return self.chosen(name) and name not in self.implied

    def is_on_command_line(self, name: str) -> bool:
        return self.origins.get(name) in (flag(name), _WORD)


def user_config_path() -> Path:
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(base) / "hpcckpt" / "config.toml"


def gather(
    flags: Table,
    assignments: Sequence[str] = (),
    config: str | None = None,
    here: bool = False,
    python: str | None = None,
) -> Request:
    """With `here`, a default site that has a scheduler gives way to the local one.

    MaxText's own files are looked for in `python`, which is the jobs' once that is known.
    """
    of_variables, notes = read_variables()
    ambient = [*_user_config(), *of_variables]
    if config is not None:
        with located("--config"):
            config = os.path.expanduser(str(_CONFIG.read(config)))
    table, saved = _read_config(config)
    guess = str(flags.get("python") or _flatten(ambient)[0].get("python", ""))
    explicit, of_maxtext = _typed_layers(config, table, assignments, python or guess)
    if (config, {}) in explicit and not (of_maxtext or saved):
        notes.append(f"{config} holds no settings.")
    for spelling, value in flags.items():
        name = name_of(KEYS, spelling)
        with located(flag(spelling)):
            explicit.append(
                (flag(name), with_files_found({name: KEYS[name].read(value, spelling)}))
            )

    if saved:
        explicit, profile = _layers_of_a_repeat(saved, ambient, explicit, notes)
        ambient = []
    else:
        profile = load_profile(_flatten(ambient + explicit)[0].get("site", "local"))
    site, site_settings = site_of(profile, _flatten(ambient + explicit)[0])
    if here and not site.is_local and "site" not in _flatten(explicit)[0]:
        left_out = [name for name in _flatten(ambient)[0] if name in _FOR_A_CLUSTER]
        notes.append(f"This runs here, not on {site.name}, so without your {', '.join(left_out)}.")
        ambient = [
            (origin, {name: value for name, value in layer.items() if name not in left_out})
            for origin, layer in ambient
        ]
        profile = load_profile("local")
        site, site_settings = site_of(profile, _flatten(ambient + explicit)[0])

    values, origins = _flatten(ambient + explicit)
    values, origins = site_settings | values, dict.fromkeys(site_settings, FROM_SITE) | origins
    # A site's size goes with its model, and its expected file system with its folder.
    for leader, follower in (("model", "size"), ("checkpoint_folder", "expect_filesystem")):
        replaced = origins.get(leader, FROM_SITE) != FROM_SITE
        if replaced and origins.get(follower) == FROM_SITE and not values.get("daos"):
            del values[follower], origins[follower]
    _keep_one_size(values, origins, [FROM_SITE, *(origin for origin, _ in ambient + explicit)])
    # The closed division needs the default number of checkpoints, which a site may have lowered.
    if values.get("division") == "closed" and origins.get("checkpoints") == FROM_SITE:
        del values["checkpoints"], origins["checkpoints"]
    if values.get("time_budget") and origins.get("checkpoints") in (FROM_SITE, maxtext.ORIGIN):
        del values["checkpoints"]
        if origins.pop("checkpoints") == maxtext.ORIGIN:
            notes.append("--time-budget sets the number of saves, and not MaxText's steps.")
    request = Request(Settings(**values), site, origins, Settings(**site_settings), tuple(notes))
    request = request._replace(profile=profile, sweep=saved.sweep if saved else None)
    if of_maxtext and python is None and request.settings.python not in ("", guess):
        return gather(flags, assignments, config, here, request.settings.python)
    if not of_maxtext:
        return request
    line = of_maxtext.line(next(iter(_yaml_files(config, assignments)), None), assignments)
    return _with_mesh_and_notes(request, of_maxtext, line)


def _read_config(config: str | None) -> tuple[dict[str, object], SavedRun | None]:
    if not config or is_yaml(config):
        return {}, None
    table = read_toml(Path(config))
    with located(config):
        return split_saved(table)


def _layers_of_a_repeat(
    saved: SavedRun, ambient: list[Layer], explicit: list[Layer], notes: list[str]
) -> tuple[list[Layer], Profile]:
    """The user's own defaults give way to a run's settings.toml. `notes` gains what did."""
    own, origins = _flatten(ambient)
    profile = saved.profile
    if other_site := _flatten(explicit)[0].get("site"):
        profile = load_profile(other_site)
        notes.append(f"--site {other_site} takes the place of the profile that the run saved.")
    holding = _OWN_IN_A_REPEAT if not site_of(profile, {})[0].is_local else ("run_dir",)
    if aside := [f"{name} (from {origins[name]})" for name in own if name not in holding]:
        notes.append(f"This repeats a run, so it leaves aside your own {', '.join(aside)}.")
    kept = [(origins[name], {name: own[name]}) for name in own if name in holding]
    of_file = [layer for layer in explicit if not _is_typed(layer[0])]
    typed = [layer for layer in explicit if _is_typed(layer[0])]
    named = (of_file[-1][0], {"site": profile.source} if profile.source != "local" else {})
    return [*of_file, named, *kept, *typed], profile


def _is_typed(origin: str) -> bool:
    return origin == _WORD or origin.startswith("--")


def _yaml_files(config: str | None, assignments: Sequence[str]) -> list[str]:
    names = [word for word in assignments if "=" not in word]
    return list(filter(is_yaml, [*names, config or ""]))


def _typed_layers(
    config: str | None, of_config: dict[str, object], assignments: Sequence[str], python: str
) -> tuple[list[Layer], maxtext.MaxTextRun | None]:
    """Of --config and of the words. A YAML file, or a key of MaxText's alone, adds one."""
    yaml_files = _yaml_files(config, assignments)
    tables = [(_WORD, _split(word)) for word in assignments if word not in yaml_files]
    if config and not is_yaml(config):
        tables.insert(0, (config, of_config))
    if yaml_files[1:]:
        raise InputError(
            f"{' and '.join(yaml_files)}: give one YAML file; base_config names others."
        )

    typed = {k: e for origin, table in tables for k, e in entries_of(table, origin).items()}
    ours = spellings(KEYS)
    if not (yaml_files or typed.keys() - ours.keys()):
        return [_layer(origin, table) for origin, table in tables], None
    theirs = {key: entry for key, entry in typed.items() if key in known_keys() or key not in ours}
    file = yaml_files[0] if yaml_files else None
    run = maxtext.MaxTextRun(load_run(file, package_folder(python)), theirs, is_whole=bool(file))
    layers = [
        _layer(origin, {k: v for k, v in table.items() if plain_key(k) not in theirs})
        for origin, table in tables
    ]
    # A word wins over the TOML file, also where the two have different names for a setting.
    words = [key for key, entry in theirs.items() if entry.origin == _WORD]
    for name in maxtext.settings_decided_by(words):
        for origin, layer in layers:
            if origin != _WORD:
                layer.pop(name, None)
    found = with_files_found(run.settings(), Path(file).parent if file else Path())
    return [(maxtext.ORIGIN, found), *layers], run


def _with_mesh_and_notes(
    request: Request, run: maxtext.MaxTextRun, line: MaxTextCommand
) -> Request:
    """MaxText's axes of -1 depend on the nodes, which any source may give."""
    settings, origins = request.settings, request.origins
    mesh = run.mesh(settings.nodes, settings.ranks_per_node * settings.devices_per_rank)
    mesh = {name: size for name, size in mesh.items() if not request.chosen(name)}
    # MaxText leaves this to Orbax, which goes by the variable alone.
    platforms = (os.environ | request.site.environment).get("JAX_PLATFORMS", "").lower()
    shares_writing = not ("gpu" in platforms or "cuda" in platforms)
    if mesh.get("replicas", settings.replicas) > 1 and not request.chosen(REPLICA_PARALLEL):
        mesh[REPLICA_PARALLEL] = shares_writing
    origins |= dict.fromkeys(mesh, maxtext.ORIGIN)
    from_maxtext = {name for name, origin in origins.items() if origin == maxtext.ORIGIN}
    checkpoints = settings.checkpoints if "checkpoints" in from_maxtext else None
    return request._replace(
        settings=replace(settings, **mesh),
        origins=origins,
        maxtext=replace(line, shares_writing=shares_writing),
        notes=(*request.notes, *run.notes(checkpoints, "model" in from_maxtext)),
        implied=frozenset((from_maxtext & _BROUGHT_BY_MAXTEXT) - run.stated()),
    )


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
    """The values that win, and their origins. A null takes back what earlier layers gave."""
    values = without_unset({name: value for _, layer in layers for name, value in layer.items()})
    return values, {name: origin for origin, layer in layers for name in layer if name in values}


def _layer(origin: str, table: dict[str, object]) -> Layer:
    if origin == _WORD:
        return origin, with_files_found(parse_table(KEYS, table))
    with located(origin):
        return origin, with_files_found(parse_table(KEYS, table), Path(origin).parent)


def _user_config() -> list[Layer]:
    path = user_config_path()
    return [_layer(str(path), read_toml(path))] if os.path.exists(path) else []


def _split(assignment: str) -> dict[str, object]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise InputError(f"{assignment!r} is neither an option nor KEY=VALUE. See --help.")
    return {key: value}
