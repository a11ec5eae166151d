"""Site profiles: a machine's scheduler, launcher, nodes and queues, and its default settings."""

import functools
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from hpcckpt import data_folder
from hpcckpt.config import settings
from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing import parsers as p
from hpcckpt.parsing.files import read_toml
from hpcckpt.parsing.keys import (
    Key,
    Table,
    as_table,
    keys_of,
    located,
    parse_table,
    plain_key,
    without_unset,
)
from hpcckpt.schedulers import SCHEDULERS, scheduler_class
from hpcckpt.schedulers.base import Scheduler
from hpcckpt.schedulers.launchers import LAUNCHERS

MAX_EXTENDS = 8
_LINES = Key(p.many(p.line))
_COUNT = Key(p.whole(0, 10**6))


class Queue(msgspec.Struct, frozen=True, kw_only=True):
    """A queue and its limits, of which zero means none."""

    name: str
    submit_to: Annotated[str, Key(p.name)] = ""
    directive: Annotated[str, Key(p.line)] = ""
    min_nodes: Annotated[int, _COUNT] = 1
    max_nodes: Annotated[int, _COUNT] = 0
    max_walltime: Annotated[int, Key(p.long_duration)] = 0
    max_queued: Annotated[int, _COUNT] = 0
    max_jobs: Annotated[int, _COUNT] = 0
    preemptible: Annotated[bool, Key(p.switch)] = False
    only_if_named: Annotated[bool, Key(p.switch)] = False

    @property
    def target(self) -> str:
        """The name to submit to, which may be that of a routing queue."""
        return self.submit_to or self.name

    @property
    def takes_two(self) -> bool:
        """Whether the read job can be queued while the write job still is."""
        return self.max_queued != 1 and self.max_jobs != 1


class Caution(msgspec.Struct, frozen=True, kw_only=True):
    """A site's rule that hpcckpt cannot enforce. It is shown to the runs that it concerns."""

    name: str
    text: Annotated[str, Key(p.line)] = ""
    min_nodes: Annotated[int, _COUNT] = 1
    unless_below: Annotated[str, Key(p.line)] = ""  # A folder to submit from.
    unless_container: Annotated[bool, Key(p.switch)] = False


def _without_nulls(keys: dict[str, Key]) -> dict[str, Key]:
    """Only a setting can be unset. For a site's own key, such as gpu_backend, "none" is a value."""
    return {name: replace(key, nulls=()) for name, key in keys.items()}


def _named_tables(struct: type[msgspec.Struct]) -> Key:
    def parse(value: object) -> Table:
        tables = {}
        for name, table in as_table(value).items():
            with located(name):
                tables[p.name(name)] = parse_table(_without_nulls(keys_of(struct)), table)
        return tables

    return Key(parse)


def _script(value: object) -> tuple[str, ...]:
    """A list of lines, or one string of several, which can be pasted straight from the file."""
    return p.many(p.line)(value.splitlines() if isinstance(value, str) else value)


def _environment(value: object) -> dict[str, str]:
    for name in as_table(value):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise InputError(f"{name!r} is not the name of a variable.")
    return {name: p.line(content) for name, content in as_table(value).items()}


def cpu_range(typed: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,6})-(\d{1,6})", typed, re.ASCII)
    if not found or int(found[1]) > int(found[2]):
        raise InputError(f'{typed!r} is no range of CPUs. Write it as in "1-51".')
    return int(found[1]), int(found[2])


def _checked_range(value: object) -> str:
    cpu_range(typed := p.line(value))
    return typed


class Site(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    description: Annotated[str, Key(p.line)] = ""
    source: Annotated[str, Key(p.line)] = ""
    install: Annotated[tuple[str, ...], Key(_script)] = ()

    scheduler: Annotated[str, Key(p.choice("scheduler", *SCHEDULERS))]
    needs_account: Annotated[bool, Key(p.switch)] = False
    min_walltime: Annotated[int, Key(p.long_duration)] = 60
    queue_option: Annotated[str, Key(p.choice("queue option", "partition", "qos"))] = "partition"
    chunk_resources: Annotated[str, Key(p.line)] = ""
    directives: Annotated[tuple[str, ...], _LINES] = ()
    queues: Annotated[tuple[Queue, ...], _named_tables(Queue)] = ()
    cautions: Annotated[tuple[Caution, ...], _named_tables(Caution)] = ()

    launcher: Annotated[str, Key(p.choice("launcher", "auto", *LAUNCHERS))] = "auto"
    launcher_command: Annotated[str, Key(p.line)] = ""
    launcher_args: Annotated[tuple[str, ...], Key(p.arguments)] = ()
    host_suffix: Annotated[str, Key(p.line)] = ""

    setup: Annotated[tuple[str, ...], _LINES] = ()
    mount: Annotated[tuple[str, ...], _LINES] = ()
    environment: Annotated[dict[str, str], Key(_environment)] = {}
    template: Annotated[str, Key(p.line)] = ""

    node_memory: Annotated[int, Key(p.size)] = 0
    node_cpus: Annotated[int, _COUNT] = 0
    socket_cpus: Annotated[tuple[str, ...], Key(p.many(_checked_range))] = ()
    gpu_order: Annotated[tuple[int, ...], Key(p.many(p.whole(0, 63)))] = ()
    gpu_memory: Annotated[int, Key(p.size)] = 0
    gpu_backend: Annotated[str, Key(p.choice("GPU backend", "cuda", "rocm", "none"))] = "cuda"
    gpu_directive: Annotated[str, Key(p.line)] = ""
    gpu_resource: Annotated[str, Key(p.line)] = ""

    @property
    def traits(self) -> type[Scheduler]:
        return scheduler_class(self.scheduler)

    @property
    def is_local(self) -> bool:
        return self.traits.is_local


class Profile(NamedTuple):
    """A profile with all that it extends merged in. Its [with_...] tables are not yet applied."""

    source: str  # A shipped site's name, or the file's absolute path.
    table: Table

    @property
    def name(self) -> str:
        return Path(self.source).stem


NAMED_TABLES: dict[str, type[msgspec.Struct]] = {"queues": Queue, "cautions": Caution}
_SITE_KEYS = keys_of(Site)
_APPENDED = ("setup", "directives", "launcher_args")
OVERLAYS = ("with_daos", "with_gpus")
# A profile may clear its parent's folder.
_DEFAULTS = {k: replace(key, needs_text=False) for k, key in settings.KEYS.items()}
PROFILE_KEYS = _DEFAULTS | _without_nulls(
    _SITE_KEYS
    | {f"extra_{name}": _SITE_KEYS[name] for name in _APPENDED}
    | {"extends": Key(p.line)}
    | dict.fromkeys(OVERLAYS, Key(lambda table: _parse_overlay(table)))
)


@functools.cache
def shipped_sites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(data_folder("site_profiles").glob("*.toml"))}


def profile_path(name: str, base: Path = Path()) -> Path:
    shipped = shipped_sites()
    if known := shipped.get(plain_key(name).replace("_", "-")):
        return known
    path = base / Path(name).expanduser()
    if "/" in name or name.lower().endswith(".toml") or path.is_file():
        return path.absolute()
    raise unknown("site", name, shipped)


def load_profile(name: str) -> Profile:
    path = profile_path(name)
    source = path.stem if path in shipped_sites().values() else str(path)
    return Profile(source, _load(path, depth=0))


def parse_flat_profile(table: object) -> Table:
    """Parses the copy of a profile in settings.toml, which may depend on no other file."""
    profile = _parse_profile(table)
    if "extends" in profile:
        raise InputError("a copy extends nothing. Remove extends, or give a profile with --site.")
    if "scheduler" not in profile:
        raise InputError('it names no scheduler. Add scheduler = "slurm", "pbs" or "local".')
    return _merge({}, profile)


def load_site(name: str, wanted: Table) -> tuple[Site, Table]:
    return site_of(load_profile(name), wanted)


def site_of(loaded: Profile, wanted: Table) -> tuple[Site, Table]:
    """The site and its default settings, with the [with_...] tables that `wanted` turns on."""
    profile = dict(loaded.table)
    with_daos, with_gpus = profile.pop("with_daos", None), profile.pop("with_gpus", {})
    asked = profile | wanted
    if asked.get("platform") == "gpu":
        if "queues" in with_gpus:  # GPU nodes have queues of their own.
            profile.pop("queues", None)
        profile = _merge(profile, with_gpus)
    if asked.get("daos"):
        if with_daos is None:
            raise InputError(f"site {loaded.name} has no [with_daos] table. Leave out --daos.")
        profile = _merge(profile, with_daos)
    if "scheduler" not in profile:
        raise InputError(
            f'{loaded.source}: names no scheduler. Add extends = "slurm", "pbs" or a site.'
        )
    own = {key: profile.pop(key) for key in _SITE_KEYS if key in profile}
    queues = tuple(Queue(name=name, **limits) for name, limits in own.pop("queues", {}).items())
    cautions = tuple(Caution(name=name, **keys) for name, keys in own.pop("cautions", {}).items())
    return Site(name=loaded.name, queues=queues, cautions=cautions, **own), without_unset(profile)


def _parse_profile(table: object) -> Table:
    return parse_table(PROFILE_KEYS, table)


def _parse_overlay(table: object) -> Table:
    if {"extends", *OVERLAYS} & set(map(plain_key, as_table(table))):
        raise InputError("extends and [with_...] tables belong at the top of a profile.")
    return _parse_profile(table)


def _load(path: Path, depth: int) -> Table:
    table = read_toml(path)
    with located(str(path)):
        profile = _parse_profile(table)
        profile = settings.with_files_found(profile, path.parent)
        if profile.get("template"):
            profile["template"] = str(path.parent / Path(profile["template"]).expanduser())
        parent = profile.pop("extends", "")
        if parent and depth == MAX_EXTENDS:
            raise InputError(f"extends: a loop, or a chain of more than {MAX_EXTENDS} profiles.")
        parent_path = profile_path(parent, path.parent) if parent else None
    inherited = _load(parent_path, depth + 1) if parent_path else {}
    _add_extras_to_overlays(inherited, profile)
    return _merge(inherited, profile)


def _add_extras_to_overlays(parent: Table, child: Table) -> None:
    """Keeps the extra_... lists of both profiles from being lost when [with_...] tables merge."""
    for overlay in OVERLAYS:
        inherited, own = parent.get(overlay, {}), child.get(overlay, {})
        for name in _APPENDED:
            extra = f"extra_{name}"
            if name in inherited:  # It replaces the plain list, and the child's extras with it.
                inherited[name] += child.get(extra, ())
            if extra in own:
                own[extra] = inherited.get(extra, ()) + own[extra]


def _merge(base: Table, own: Table) -> Table:
    merged = _merge_tables(base, own)
    for name in _APPENDED:
        merged[name] = merged.get(name, ()) + merged.pop(f"extra_{name}", ())
    # An expected type describes one folder, so it does not carry over to another.
    if "checkpoint_folder" in own and "expect_filesystem" not in own:
        merged.pop("expect_filesystem", None)
    return merged


def _merge_tables(base: Table, own: Table) -> Table:
    return base | {
        key: _merge_tables(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in own.items()
    }
