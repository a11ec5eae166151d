"""Merges the sources of settings over the site's profile, and remembers which one won."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hpcckpt.config.maxtext.command import MaxTextCommand
from hpcckpt.config.maxtext.config import MaxTextConfig
from hpcckpt.config.maxtext.mesh import mesh_settings
from hpcckpt.config.maxtext.settings import command_of, notes_on, stated_settings
from hpcckpt.config.settings import Settings, flag
from hpcckpt.config.sites import Profile, Site, load_profile, site_of
from hpcckpt.config.sources import (
    FROM_MAXTEXT,
    FROM_SITE,
    FROM_WORD,
    Layer,
    Sources,
    merged,
    origins_of,
    read_sources,
)
from hpcckpt.engines.options import REPLICA_PARALLEL
from hpcckpt.errors import InputError
from hpcckpt.parsing.keys import Table
from hpcckpt.plan.plan import Plan, Source
from hpcckpt.workload.train_state import Precision

# Defaults that place a job on a cluster, or size it for one. Targets and folders hold anywhere.
_FOR_A_CLUSTER = {
    *("site", "daos", "account", "queue", "reservation", "nodelist", "exclude", "avoid_writers"),
    *("nodes", "ranks_per_node", "read_nodes", "read_ranks_per_node", "walltime", "python"),
    *("platform", "devices_per_rank", "replicas", "tensor_parallel"),
    *("model", "size", "size_per_node"),
}
_IMPLIED_BY_MAXTEXT = {*Precision._fields, "checkpoints", REPLICA_PARALLEL}


class KeptRun(NamedTuple):
    """An earlier run whose checkpoints are still on disk."""

    plan: Plan
    source: Source


class Request(NamedTuple):
    """What was asked for, before anything is derived from it."""

    settings: Settings
    origins: dict[str, str]  # Of each setting that is not hpcckpt's default.
    profile: Profile
    site: Site
    site_defaults: Settings
    notes: tuple[str, ...]
    sweep: tuple[str, ...] | None  # Of the `tune` that it repeats.
    kept_run: KeptRun | None = None  # Under --restore-from RUN.
    maxtext: MaxTextCommand | None = None
    implied: frozenset[str] = frozenset()  # Settings that follow from a MaxText run, unasked.

    def chosen(self, name: str) -> bool:
        """Whether the setting comes from the user, and not from the site or a default."""
        return self.origins.get(name, FROM_SITE) != FROM_SITE

    def stated(self, name: str) -> bool:
        """Whether the user has given this very setting, and so expects it to have an effect."""
        return self.chosen(name) and name not in self.implied

    def is_on_command_line(self, name: str) -> bool:
        return self.origins.get(name) in (flag(name), FROM_WORD)


def gather(
    flags: Table, assignments: Sequence[str] = (), config: str | None = None, here: bool = False
) -> Request:
    """With `here`, it runs on this machine even if the user's default site is a cluster."""
    sources = read_sources(flags, assignments, config)
    request = _resolve(sources, here)
    if sources.maxtext and request.settings.python != sources.python:
        # MaxText's YAML file has named another interpreter, which may have other files.
        sources = read_sources(flags, assignments, config, request.settings.python)
        request = _resolve(sources, here)
    return _with_maxtext(request, sources.maxtext, assignments) if sources.maxtext else request


def _resolve(sources: Sources, here: bool) -> Request:
    notes = list(sources.notes)
    if sources.saved:
        layers, profile = _layers_of_a_repeat(sources, sources.saved.profile, notes)
    else:
        layers, profile = _layers_of_a_new_run(sources, here, notes)
    site, site_settings = site_of(profile, merged(layers))
    values = site_settings | merged(layers)
    origins = dict.fromkeys(site_settings, FROM_SITE) | origins_of(layers)
    for name in _superseded(values, origins, [FROM_SITE, *(layer.origin for layer in layers)]):
        del values[name]
        if (origins.pop(name), name) == (FROM_MAXTEXT, "checkpoints"):
            notes.append("--time-budget sets the number of saves, and not MaxText's steps.")
    return Request(
        settings=Settings(**values),
        origins=origins,
        profile=profile,
        site=site,
        site_defaults=Settings(**site_settings),
        notes=tuple(notes),
        sweep=sources.saved.sweep if sources.saved else None,
    )


def _layers_of_a_new_run(
    sources: Sources, here: bool, notes: list[str]
) -> tuple[list[Layer], Profile]:
    defaults, explicit = sources.defaults, sources.files + sources.typed
    values = merged(defaults + explicit)
    profile = load_profile(values.get("site", "local"))
    if here and "site" not in merged(explicit) and not site_of(profile, values)[0].is_local:
        left_out = [name for name in merged(defaults) if name in _FOR_A_CLUSTER]
        notes.append(
            f"This runs here, not on {profile.name}, so without your {', '.join(left_out)}."
        )
        defaults = [
            Layer(origin, {name: value for name, value in own.items() if name not in left_out})
            for origin, own in defaults
        ]
        profile = load_profile("local")
    return defaults + explicit, profile


def _layers_of_a_repeat(
    sources: Sources, profile: Profile, notes: list[str]
) -> tuple[list[Layer], Profile]:
    """A run's settings.toml replaces the user's defaults, except the run folder and the account."""
    if other_site := merged(sources.files + sources.typed).get("site"):
        profile = load_profile(other_site)
        notes.append(f"--site {other_site} takes the place of the profile that the run saved.")
    holding = ("run_dir",) if site_of(profile, {})[0].is_local else ("run_dir", "account")
    defaults, origins = merged(sources.defaults), origins_of(sources.defaults)
    if ignored := [f"{name} (from {origins[name]})" for name in defaults if name not in holding]:
        notes.append(f"This repeats a run, so it ignores your own {', '.join(ignored)}.")
    kept = [Layer(origins[name], {name: defaults[name]}) for name in defaults if name in holding]
    site = Layer(
        sources.files[-1].origin, {} if profile.source == "local" else {"site": profile.source}
    )
    return [*sources.files, site, *kept, *sources.typed], profile


def _superseded(values: Table, origins: dict[str, str], order: list[str]) -> set[str]:
    """The settings that must give way to another one. `order` lists the origins, weakest first."""
    found = set()
    # A site's size goes with its model, and its expected file system with its folder.
    for leader, follower in (("model", "size"), ("checkpoint_folder", "expect_filesystem")):
        replaced = origins.get(leader, FROM_SITE) != FROM_SITE
        if replaced and origins.get(follower) == FROM_SITE and not values.get("daos"):
            found.add(follower)
    if values.get("size") and values.get("size_per_node"):
        first, second = origins["size"], origins["size_per_node"]
        if "size" not in found and (first == second or first[:2] == second[:2] == "--"):
            raise InputError("--size and --size-per-node both set the size. Keep one.")
        found.add(min("size", "size_per_node", key=lambda name: order.index(origins[name])))
    # The closed division needs the default number of checkpoints, which a site may have lowered.
    if values.get("division") == "closed" and origins.get("checkpoints") == FROM_SITE:
        found.add("checkpoints")
    if values.get("time_budget") and origins.get("checkpoints") in (FROM_SITE, FROM_MAXTEXT):
        found.add("checkpoints")
    return found


def _with_maxtext(request: Request, config: MaxTextConfig, words: Sequence[str]) -> Request:
    """Adds what depends on the nodes and the site, which any source may give."""
    settings = request.settings
    mesh = mesh_settings(
        config, settings.nodes, settings.ranks_per_node * settings.devices_per_rank
    )
    # MaxText has no key for replica-parallel saves. Orbax decides by this variable alone.
    platforms = (os.environ | request.site.environment).get("JAX_PLATFORMS", "").lower()
    shares_writing = not ("gpu" in platforms or "cuda" in platforms)
    mesh = {name: size for name, size in mesh.items() if not request.chosen(name)}
    if mesh.get("replicas", settings.replicas) > 1 and not request.chosen(REPLICA_PARALLEL):
        mesh[REPLICA_PARALLEL] = shares_writing
    settings = replace(settings, **mesh)
    origins = request.origins | dict.fromkeys(mesh, FROM_MAXTEXT)
    taken = {name: getattr(settings, name) for name in origins if origins[name] == FROM_MAXTEXT}
    return request._replace(
        settings=settings,
        origins=origins,
        maxtext=replace(command_of(config, words), shares_writing=shares_writing),
        notes=(*request.notes, *notes_on(config, taken)),
        implied=frozenset((taken.keys() & _IMPLIED_BY_MAXTEXT) - stated_settings(config)),
    )
