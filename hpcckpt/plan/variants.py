"""Variants: an engine with its options. Several engines, or a sweep, share the same two jobs."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import msgspec

from hpcckpt import text
from hpcckpt.config.engines import ENGINES, ORBAX_OPTIONS
from hpcckpt.config.settings import Settings, parse_settings, typed_form
from hpcckpt.errors import InputError
from hpcckpt.parsing.keys import located

MAX_VARIANTS = 64
Change = dict[str, Any]


class Variant(msgspec.Struct, frozen=True):
    name: str
    engine: str
    options: dict[str, bool | int]


def variants_for(settings: Settings, changes: Sequence[Change]) -> tuple[Variant, ...]:
    """Each engine with each change. Those that come to the same thing run once."""
    variants: list[Variant] = []
    for change in changes:
        for engine in change.get("engine", settings.engine):
            own = {name: getattr(settings, name) for name in ENGINES[engine].options}
            options = {name: change.get(name, value) for name, value in own.items()}
            if not any(v.engine == engine and v.options == options for v in variants):
                label = [f"{k}={typed_form(k, v)}" for k, v in options.items() if v != own[k]]
                variants.append(Variant(" ".join([engine, *label]), engine, options))
    _check_count(len(variants))
    return tuple(variants)


def default_sweep(settings: Settings, largest_shard: int) -> list[Change]:
    """One change at a time, with sizes that differ in effect for shards of this size."""
    power = 1 << largest_shard.bit_length()
    changes: list[Change] = [
        {},
        {"compression": not settings.compression},
        {"ocdbt": not settings.ocdbt},
        {"chunk_size": min(max(power // 8, text.MIB), 64 * text.MIB)},
        {"target_file_size": min(max(power // 2, text.MIB), 256 * text.MIB)},
        {"bytes_in_flight": 0},
        {"engine": ("orbax-direct",)},
    ]
    if settings.replicas > 1:
        changes.append({"replica_parallel": not settings.replica_parallel})
    return changes


def parse_sweep(axes: Sequence[str]) -> list[Change]:
    """Every combination of `KEY=A,B` axes."""
    choices = []
    for axis in axes:
        with located(f"--sweep {axis}"):
            key, _, values = axis.partition("=")
            if not values:
                raise InputError("write KEY=A,B such as compression=true,false.")
            choices.append([parse_settings({key: value}) for value in values.split(",")])
            if not choices[-1][0].keys() <= {"engine", *ORBAX_OPTIONS}:
                raise InputError(f"only engine, {', '.join(ORBAX_OPTIONS)} can be swept.")
    _check_count(math.prod(map(len, choices)))
    return [
        {key: value for change in combination for key, value in change.items()}
        for combination in itertools.product(*choices)
    ]


def _check_count(number: int) -> None:
    if number > MAX_VARIANTS:
        raise InputError(f"the sweep has {number:,} variants; the limit is {MAX_VARIANTS}.")
