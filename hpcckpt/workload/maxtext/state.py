"""The leaves of a MaxText checkpoint: from MaxText where it is installed, and else as mapped."""

import re
from collections.abc import Sequence

from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.workload.maxtext import installed, mapping
from hpcckpt.workload.maxtext.mapping import WEIGHTS, optimizer_state, read
from hpcckpt.workload.maxtext.models import UNSUPPORTED, MaxTextModel
from hpcckpt.workload.scaling import scaled_to
from hpcckpt.workload.tensors import ITEM_SIZES, Tensor, count_parameters
from hpcckpt.workload.train_state import MAX_LEAVES, Precision, check_size

_GIVE_ANOTHER_MODEL = "add --model with the model's config.json, hub id or a checkpoint of it"
_SET_BY_OPTIONS = {"scan_layers", "weight_dtype", "mu_dtype", "opt_type"}
_SCANNED = re.compile(r"(layers|scanned_blocks)/")
_NEVER_SHARDED = re.compile(r"/rngs/|/ns_coeffs$")


def maxtext_state_of(
    model: MaxTextModel,
    size: int,
    stacked: bool,
    precision: Precision,
    weights_only: bool,
    python: str,
) -> tuple[int, list[Tensor], tuple[str, ...]]:
    """The parameter count, the leaves, and notes on them. `python` is the jobs' interpreter."""
    check_size(size)
    if change := model.first_changed(UNSUPPORTED):
        raise InputError(
            f"hpcckpt cannot plan MaxText's checkpoint under {change}. Leave that out, or "
            f"{_GIVE_ANOTHER_MODEL}."
        )
    for key in model.changes.keys() & _SET_BY_OPTIONS:
        if (key, model.changes[key]) != ("opt_type", "adam_pax"):
            raise InputError(f"--model: {key} is no part of a model's name. Give it as an option.")
    precision = precision._replace(weight_dtype=precision.weight_dtype or "bfloat16")
    arrays, notes = _arrays(model, stacked, precision, python)
    arrays = [_with_sharding(array, model, stacked) for array in arrays if 0 not in array.shape]
    if weights_only:
        arrays = _weights_of(arrays)
    if len(arrays) > MAX_LEAVES:
        raise InputError(
            f"the state has {len(arrays):,} leaves; the limit is {MAX_LEAVES:,}. Use --stacked."
        )
    for array in arrays:
        if array.dtype not in ITEM_SIZES:
            raise InputError(f"MaxText's {array.name} is {array.dtype}; {_GIVE_ANOTHER_MODEL}.")
    if size:
        small = [array for array in arrays if array.sharding == "whole"]
        large = [array for array in arrays if array.sharding != "whole"]
        arrays = scaled_to(large, size, lambda array: array.nbytes) + small
    return count_parameters(_weights_of(arrays)), arrays, notes


def _arrays(
    model: MaxTextModel, stacked: bool, precision: Precision, python: str
) -> tuple[list[Tensor], tuple[str, ...]]:
    reason, notes = model.why_unmapped(), []
    if precision.weight_dtype.startswith("float8"):  # MaxText adds scales to such weights.
        reason = InputError(
            f"hpcckpt does not map MaxText's weight_dtype={precision.weight_dtype}."
        )
    if read(model.keys, "lora.enable_lora", parsers.switch):
        if reason:
            raise InputError(f"{reason} Leave out lora.enable_lora, or {_GIVE_ANOTHER_MODEL}.")
        adapters = mapping.adapters(model.keys, stacked, precision.weight_dtype)
        note = "With lora.enable_lora, only the adapters and their optimizer's state are saved."
        return adapters + optimizer_state(model, adapters, precision), (note,)
    if installed.package_folder(python):
        try:
            return _from_maxtext(model, stacked, precision, python), ("The tree is MaxText's own.",)
        except InputError as error:
            if reason:
                raise InputError(f"{error} Correct that, or {_GIVE_ANOTHER_MODEL}.") from None
            notes.append(f"{error} This run uses hpcckpt's mapping of it.")
    elif reason:
        raise InputError(
            f"{reason} Give --python an interpreter that has MaxText, or {_GIVE_ANOTHER_MODEL}."
        )
    weights = mapping.weights(model.keys, stacked, precision.weight_dtype)
    state = optimizer_state(model, weights, precision)
    return weights + state + mapping.generators(model.keys, stacked), tuple(notes)


def _from_maxtext(
    model: MaxTextModel, stacked: bool, precision: Precision, python: str
) -> list[Tensor]:
    adam = "adam_pax" if model.is_adam_pax(precision.optimizer) else "adamw"
    keys = {
        "model_name": model.base,
        **model.changes,
        "scan_layers": str(stacked),
        "weight_dtype": precision.weight_dtype,
        "mu_dtype": precision.mu_dtype or precision.weight_dtype,
        "opt_type": adam if precision.optimizer == "adam" else precision.optimizer,
        "shard_optimizer_over_data": "false",  # It changes no shape, and wants a real mesh.
    }
    arrays = installed.saved_arrays(python, *map("=".join, keys.items()))
    if precision.optimizer_dtype == precision.weight_dtype and not precision.has_master_copy:
        return arrays
    # MaxText has no keys for a master copy or for the moments' own dtype, so those are mapped.
    of_model = [array for array in arrays if array.name.startswith((WEIGHTS, "nnx_aux/"))]
    return of_model + optimizer_state(model, _weights_of(arrays), precision)


def _weights_of(arrays: Sequence[Tensor]) -> list[Tensor]:
    return [array for array in arrays if array.name.startswith(WEIGHTS)]


def _with_sharding(array: Tensor, model: MaxTextModel, stacked: bool) -> Tensor:
    """Marks the array's axis of layers, and how devices share it."""
    keys = model.keys
    if not array.shape or _NEVER_SHARDED.search(array.name):
        return array._replace(sharding="whole")
    if stacked and len(array.shape) > 1 and _SCANNED.search(array.name):
        array = array._replace(stacked=True, layer_axis=mapping.layer_axis(keys))
    # Between steps, which is when it saves, MaxText shards the weights as it does their moments.
    if read(keys, "shard_optimizer_over_data", parsers.switch):
        return array._replace(sharding="over replicas")
    return array
