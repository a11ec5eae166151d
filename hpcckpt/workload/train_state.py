"""The leaves of a checkpoint: a model's weights, and what the optimizer keeps of each."""

import re
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.errors import InputError
from hpcckpt.workload.models import Llama, TensorModel
from hpcckpt.workload.scaling import UnfitSize, scaled_to
from hpcckpt.workload.tensors import ITEM_SIZES, Tensor, count_parameters, with_layers_stacked

MIN_SIZE = 64 * 2**10
MAX_LEAVES = 100_000
_NOT_HIDDEN = re.compile(r"embed|head|\bwte\b|\bwpe\b")


class Precision(NamedTuple):
    """The state's dtypes and optimizer. The defaults give MLPerf's 14 bytes a parameter."""

    weight_dtype: str = ""  # If empty, the model's own.
    optimizer: str = "adam"
    optimizer_dtype: str = "float32"
    mu_dtype: str = ""  # The first moment's, if it differs.
    master_weights: bool = True

    @property
    def has_master_copy(self) -> bool:
        return self.master_weights and self.weight_dtype != "float32"

    @staticmethod
    def applies_to(weight: Tensor) -> bool:
        return "float" in weight.dtype and weight.trained

    def leaves_of(self, weight: Tensor) -> dict[str, Tensor]:
        """The leaves that one weight adds to the state, by group: params, master, mu and nu."""
        if not self.applies_to(weight):
            return {"params": weight}
        dtypes = {"params": self.weight_dtype or weight.dtype}
        if self.has_master_copy:
            dtypes["master"] = "float32"
        if self.optimizer in ("adam", "muon"):
            dtypes["mu"] = self.mu_dtype or self.optimizer_dtype
        # Muon keeps only a momentum of the hidden matrices, and leaves the others to Adam.
        is_hidden_matrix = len(weight.own_axes) > 1 and not _NOT_HIDDEN.search(weight.name)
        if self.optimizer == "adam" or (self.optimizer == "muon" and not is_hidden_matrix):
            dtypes["nu"] = self.optimizer_dtype
        return {group: weight._replace(dtype=dtype) for group, dtype in dtypes.items()}

    @property
    def bytes_per_parameter(self) -> int:
        return sum(ITEM_SIZES[leaf.dtype] for leaf in self.leaves_of(Tensor("w", ())).values())

    def without_optimizer(self) -> "Precision":
        return Precision(self.weight_dtype, optimizer="sgd", master_weights=False)


def check_size(size: int) -> None:
    if 0 < size < MIN_SIZE:
        raise UnfitSize(f"is below {text.size(MIN_SIZE)}. Is a unit missing?")


def state_of(
    model: Llama | TensorModel, size: int, stacked: bool, precision: Precision
) -> tuple[int, list[Tensor]]:
    """The parameter count, and the leaves of a checkpoint."""
    check_size(size)
    if isinstance(model, Llama):
        if size and precision.optimizer != "muon":
            model, size = model.scaled(size // precision.bytes_per_parameter), 0
        weights = model.tensors(stacked)
    else:
        weights = model.tensors
        weights = with_layers_stacked(weights) if stacked and model.may_stack else weights
        precision = Precision().without_optimizer() if model.is_whole_state else precision

    def nbytes(tensor: Tensor) -> int:
        return sum(leaf.nbytes for leaf in precision.leaves_of(tensor).values())

    if (count := sum(len(precision.leaves_of(weight)) for weight in weights)) > MAX_LEAVES:
        raise InputError(
            f"the state has {count:,} leaves; the limit is {MAX_LEAVES:,}. "
            f"{_how_to_have_fewer(model, stacked, len(weights))}."
        )
    weights = scaled_to(weights, size, nbytes) if size else weights
    groups: dict[str, list[Tensor]] = {"params": [], "master": [], "mu": [], "nu": []}
    for weight in weights:
        for group, leaf in precision.leaves_of(weight).items():
            groups[group].append(leaf._replace(name=f"{group}/{leaf.name}"))
    leaves = [leaf for group in groups.values() for leaf in group]
    return count_parameters(weights), leaves


def _how_to_have_fewer(model: Llama | TensorModel, stacked: bool, weights: int) -> str:
    if isinstance(model, TensorModel) and not model.may_stack:
        cure = "Give the model's config.json, whose layers stack"
    else:
        cure = "Use a model with fewer tensors" if stacked else "Use --stacked"
    return f"{cure}, or use --weights-only" if weights <= MAX_LEAVES else cure
