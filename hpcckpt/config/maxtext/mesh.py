"""Turns MaxText's axes of parallelism into --replicas and --tensor-parallel."""

import math
import re
from collections.abc import Collection

from hpcckpt.config.maxtext.config import MaxTextConfig
from hpcckpt.config.maxtext.files import Entry
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import Table

AXIS_KEY = re.compile(r"(ici|dcn)_(\w+)_parallelism")
# Under MaxText's default rules, weights are copied along the data axes. Every axis that is in
# neither set shards them as FSDP does.
DATA_AXES = {"data", "diloco", "context_autoregressive"}
TENSOR_AXES = {"tensor", "tensor_sequence", "autoregressive"}
_DEFAULT_SIZES = {"dcn_data_parallelism": -1, "ici_fsdp_parallelism": -1}
_SIZE = parsers.whole(-1, 10**6)
_SLICE_KEYS = ("num_slices", "compile_topology_num_slices")
_HARDWARE = parsers.choice("hardware", "tpu", "gpu", "gpu-multiprocess", "cpu")
_RULES = "logical_axis_rules"
# What the rules call the dimensions of each large weight. Tensor parallelism splits the last.
_DENSE_WEIGHTS = (("embed", "mlp"), ("embed_attn", "q_heads"), ("embed_vocab", "vocab"))
_EXPERT_WEIGHTS = ("exp", "embed_moe", "mlp_moe")


def hardware(config: MaxTextConfig) -> str:
    """tpu, gpu or cpu."""
    return config.get("hardware", _HARDWARE, "tpu").partition("-")[0]


def mesh_settings(config: MaxTextConfig, nodes: int, devices_per_node: int) -> Table:
    """An axis of size -1 takes the devices that are left, so the mesh depends on the nodes."""
    keys = list(filter(AXIS_KEY.fullmatch, config.entries))
    if not (keys or config.file or config.entries.keys() & {"hardware", _RULES, *_SLICE_KEYS}):
        return {}
    devices = nodes * devices_per_node
    sizes = _DEFAULT_SIZES | {key: config.get(key, _SIZE, 1) for key in keys}
    between = {key: size for key, size in sizes.items() if key.startswith("dcn")}
    within = {key: size for key, size in sizes.items() if key.startswith("ici")}
    slices = _slices(config, nodes, between)
    sizes = _filled(between, slices) | _filled(within, devices // slices)
    if (wanted := math.prod(sizes.values())) != devices:
        config.notes.append(
            f"MaxText's parallelism is for {wanted:,} devices, and this run has {devices:,}. "
            "FSDP takes up the difference."
        )

    def size_of(axes: Collection[str]) -> int:
        keys = [f"{level}_{axis}_parallelism" for level in ("ici", "dcn") for axis in axes]
        return math.prod(sizes.get(key, 1) for key in keys)

    axes = {found[2] for found in map(AXIS_KEY.fullmatch, sizes) if found}
    _check_rules(config, {axis for axis in axes if size_of([axis]) > 1})
    return {"replicas": size_of(DATA_AXES), "tensor_parallel": size_of(TENSOR_AXES)}


def _slices(config: MaxTextConfig, nodes: int, dcn_sizes: dict[str, int]) -> int:
    """Unless a key gives their number, each GPU node is one. Else only the dcn axes can tell."""
    for key in _SLICE_KEYS:
        if (slices := config.get(key, _SIZE, -1)) > 0:
            return slices
    if hardware(config) == "gpu":
        return nodes
    return math.prod(size for size in dcn_sizes.values() if size > 0)


def _filled(sizes: dict[str, int], total: int) -> dict[str, int]:
    """With the size of -1 replaced by what the others leave of the total."""
    fixed = math.prod(size for size in sizes.values() if size > 0)
    unset = [key for key, size in sizes.items() if size <= 0]
    if len(unset) > 1:
        raise InputError(f"{' and '.join(unset)} are both -1. Give one of them a size.")
    return sizes | dict.fromkeys(unset, max(1, total // fixed))


def _check_rules(config: MaxTextConfig, axes: set[str]) -> None:
    """hpcckpt shards each large weight along all `axes` but the data axes. MaxText must too."""
    if config.get_text(_RULES) in ("", "[]") or config.entries[_RULES].is_default:
        return
    sharding = axes - DATA_AXES
    has_experts = config.get("num_experts", parsers.whole(1, 10**5), 1) > 1
    weights = (*_DENSE_WEIGHTS, _EXPERT_WEIGHTS) if has_experts else _DENSE_WEIGHTS
    rules = {names[-2]: sharding - TENSOR_AXES for names in weights}
    rules |= {names[-1]: TENSOR_AXES for names in weights}
    origins = []
    for source in (config.files.entries, config.of_model, config.overrides):
        if (entry := source.get(_RULES)) and not entry.is_default:
            # The run's file replaces base.yml's list. The others add to it, unless they say not.
            override = source.get("override_logical_axis_rules")
            replaces = source is config.files.entries or (override and override.text == "true")
            rules = ({} if replaces else rules) | _parse_rules(entry)
            origins.append(entry.origin)
    for names in weights:
        along = {axis for name in names for axis in rules.get(name, ())}
        if other := sorted((along & axes) ^ sharding):
            raise InputError(
                f"{' and '.join(origins)}: {_RULES} shards the weights of {' by '.join(names)} "
                f"along {' and '.join(other)} in a way that hpcckpt does not measure. "
                f"Add '{_RULES}=[]' to measure MaxText's usual sharding."
            )


def _parse_rules(entry: Entry) -> dict[str, set[str]]:
    """The mesh axes that shard each named dimension. Of several rules for one, the first counts."""
    import yaml

    try:
        rules = yaml.load(entry.text or "[]", yaml.BaseLoader)
        return {name: {to} if isinstance(to, str) else set(to) for name, to in reversed(rules)}
    except (yaml.YAMLError, RecursionError, TypeError, ValueError):
        raise InputError(
            f"{entry.origin}: {entry.spelling} must be a list such as [[embed,[fsdp]]]."
        ) from None
