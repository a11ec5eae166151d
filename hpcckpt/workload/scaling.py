"""Scales a list of tensors to a size. The numbers of tensors, layers and experts stay the same."""

import collections
import math
from collections.abc import Callable, Sequence

from hpcckpt import text
from hpcckpt.errors import InputError
from hpcckpt.workload.tensors import Tensor

_TOLERANCE = 0.05
_NARROWEST, _WIDEST = 1e-6, 1e6
_HALVINGS = 30
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")


class UnfitSize(InputError):
    """The model cannot have that size. The caller puts the option's name before the message."""


def scaled_to(
    tensors: Sequence[Tensor], size: int, nbytes: Callable[[Tensor], int]
) -> list[Tensor]:
    """`nbytes` gives what a tensor adds to the checkpoint."""
    names = {_unnumbered(tensor): tensor.name for tensor in tensors}
    kinds = collections.Counter(
        tensor._replace(name=names[_unnumbered(tensor)]) for tensor in tensors
    )

    def size_at(width: float) -> int:
        return sum(count * nbytes(_narrowed(kind, width)) for kind, count in kinds.items())

    low, high = _NARROWEST, _WIDEST
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if size_at(middle) <= size else (low, middle)
    scaled = [_narrowed(tensor, low) for tensor in tensors]

    # Lengths are rounded, so the tensor with the longest axis makes up the difference.
    index = max(range(len(scaled)), key=lambda n: max(scaled[n].shape, default=0))
    longest, missing = scaled[index], size - sum(map(nbytes, scaled))
    for axis in _widths(longest)[:1] if missing > 0 else ():
        length = longest.shape[axis] * (nbytes(longest) + missing) // nbytes(longest)
        length -= length % 16 if length >= 1024 else 0
        scaled[index] = longest._replace(
            shape=(*longest.shape[:axis], length, *longest.shape[axis + 1 :])
        )
    if abs((found := sum(map(nbytes, scaled))) / size - 1) > _TOLERANCE:
        raise UnfitSize(f"does not suit this model's shape; {text.size(found)} in all would.")
    return scaled


def _unnumbered(tensor: Tensor) -> Tensor:
    """Tensors of one kind, in whichever layer, are scaled alike."""
    return tensor._replace(name=tensor.name.translate(_WITHOUT_DIGITS))


def _widths(tensor: Tensor) -> list[int]:
    """The axes to scale: the two longest, which leaves out an axis of experts."""
    return sorted(tensor.own_axes, key=lambda axis: -tensor.shape[axis])[:2]


def _narrowed(tensor: Tensor, width: float) -> Tensor:
    shape = list(tensor.shape)
    for axis in _widths(tensor):
        length = shape[axis] * width
        step = 16 if length >= 128 else 1
        shape[axis] = max(1, round(length / step) * step) if shape[axis] > 1 else 1
    return tensor._replace(shape=tuple(shape))
