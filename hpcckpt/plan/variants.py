"""Variants: an engine with its options. Several engines, or a sweep, share the same two jobs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hpcckpt.config.axes import parse_axes, with_defaults
from hpcckpt.config.settings import ENGINE_KEYS, Settings, typed_form
from hpcckpt.engines import ENGINES
from hpcckpt.engines.spec import EngineSpec, Options
from hpcckpt.errors import InputError
from hpcckpt.parsing.keys import keys_of
from hpcckpt.workload.layout import Layout

MAX_VARIANTS = 64


class Variant(msgspec.Struct, frozen=True):
    name: str
    engine: str
    options: Options

    @property
    def spec(self) -> EngineSpec:
        return ENGINES[self.engine](**self.options)


class Change(NamedTuple):
    """One point of a sweep: how it differs from the run's settings."""

    options: Options
    engines: Sequence[str] = ()  # If empty, the run's own.


def variants_for(settings: Settings, changes: Sequence[Change]) -> tuple[Variant, ...]:
    """Each engine with each change. Variants with equal options run only once."""
    variants: list[Variant] = []
    for change in changes:
        for engine in change.engines or settings.engine:
            usual = _options_of(engine, settings)
            options = {name: change.options.get(name, value) for name, value in usual.items()}
            if not any(v.engine == engine and v.options == options for v in variants):
                label = [f"{k}={typed_form(k, v)}" for k, v in options.items() if v != usual[k]]
                variants.append(Variant(" ".join([engine, *label]), engine, options))
    if len(variants) > MAX_VARIANTS:
        raise InputError(f"the sweep has {len(variants):,} variants; the limit is {MAX_VARIANTS}.")
    # `tune` compares the variants with the user's own settings, so those must run too.
    for engine in settings.engine:
        swept = [variant.name for variant in variants if variant.engine == engine]
        if swept and engine not in swept:
            variants.append(Variant(engine, engine, _options_of(engine, settings)))
    return tuple(variants)


def default_sweep(settings: Settings, written: Layout, copies_that_fit: float) -> list[Change]:
    """The run's settings, each change that its engines propose, and the engines always tried."""
    changes = [Change({})]
    for engine in settings.engine:
        spec = ENGINES[engine](**_options_of(engine, settings))
        on_gpus = spec.sweep_on_gpus(written) if settings.platform == "gpu" else []
        for options in spec.sweep(written) + on_gpus:
            changed = msgspec.structs.replace(spec, **options)
            fits = changed.copies_on_gpu <= max(copies_that_fit, spec.copies_on_gpu)
            if fits and (changed.uses_o_direct or not settings.o_direct):
                changes.append(Change(options, [engine]))
    joining = [name for name, spec in ENGINES.items() if spec.joins_default_sweep]
    return [*changes, Change({}, joining)]


def parse_sweep(axes: Sequence[str], defaults: Settings) -> list[Change]:
    """Every combination of `KEY=A,B` axes."""
    choices = parse_axes("--sweep", axes, MAX_VARIANTS)
    for name in choices.keys() - {"engine", *ENGINE_KEYS}:
        raise InputError(
            f"--sweep {name}: only engine, {', '.join(ENGINE_KEYS)} can be swept. "
            "hpcckpt study --vary takes the other settings."
        )
    changes = []
    for values in itertools.product(*choices.values()):
        chosen = with_defaults(dict(zip(choices, values, strict=True)), defaults)
        engines = chosen.pop("engine", ())
        changes.append(Change(chosen, engines))
    return changes


def _options_of(engine: str, settings: Settings) -> Options:
    return {name: getattr(settings, name) for name in keys_of(ENGINES[engine])}
