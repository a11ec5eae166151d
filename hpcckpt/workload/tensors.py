"""A tensor's name, shape and type: all that hpcckpt needs of a model."""

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

Shape = tuple[int, ...]
# A tensor is split among the devices of each replica, split among all devices, or not split.
Sharding = Literal["in each replica", "over replicas", "whole"]

ITEM_SIZES = {
    name: size
    for size, names in (
        (1, "bool int8 uint8 float8_e4m3fn float8_e5m2"),
        (2, "int16 uint16 float16 bfloat16"),
        (4, "int32 uint32 float32"),
        (8, "int64 uint64 float64"),
    )
    for name in names.split()
}


class Tensor(NamedTuple):
    name: str
    shape: Shape
    dtype: str = "bfloat16"
    stacked: bool = False  # One of its axes counts layers.
    trained: bool = True  # False for a mask or a table that is stored beside the parameters.
    layer_axis: int = 0
    sharding: Sharding = "in each replica"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def own_axes(self) -> list[int]:
        """Its axes, except the one that counts layers."""
        return [n for n in range(len(self.shape)) if not (self.stacked and n == self.layer_axis)]


def count_parameters(tensors: Sequence[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors if tensor.trained)


def with_layers_stacked(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Stacks the layers as a scan does. The first number in a name is taken to be the layer's."""
    return _joined(tensors, re.compile(r"(?<![^.])\d+\."), stacked=True)


def with_experts_fused(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Joins a layer's experts, as training does. Published files have a tensor for each."""
    return _joined(tensors, re.compile(r"(?<=\bexperts\.)\d+\."), stacked=False)


def _joined(tensors: Sequence[Tensor], number: re.Pattern[str], stacked: bool) -> list[Tensor]:
    """Tensors that differ only in that number become one, with a new first axis."""
    groups: dict[Tensor, list[Tensor]] = {}
    for tensor in tensors:
        like = tensor._replace(name=number.sub("", tensor.name, count=1))
        groups.setdefault(like, []).append(tensor)
    joined, taken = [], {tensor.name for tensor in tensors}
    for like, (first, *others) in groups.items():
        if others:
            # Where layers of two shapes share a name, the second kind keeps its first number.
            name = first.name if like.name in taken else like.name
            taken.add(name)
            first = like._replace(name=name, shape=(1 + len(others), *like.shape), stacked=stacked)
        joined.append(first)
    return joined
