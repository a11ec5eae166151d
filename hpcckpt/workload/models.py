"""Models as lists of tensors, and the state that a checkpoint of one holds."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.errors import InputError

Shape = tuple[int, ...]
MIN_SIZE = 64 * 2**10
MAX_LEAVES = 100_000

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
    stacked: bool = False  # Its first axis counts layers.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


@dataclass(frozen=True)
class Llama:
    hidden: int
    ffn: int
    layers: int
    query_width: int
    kv_width: int
    vocab: int = 128_256
    tied: bool = False
    biased: tuple[str, ...] = ()
    head_norm: int = 0

    def tensors(self, stacked: bool) -> list[Tensor]:
        h = self.hidden
        layer: dict[str, Shape] = {
            "query": (h, self.query_width),
            "key": (h, self.kv_width),
            "value": (h, self.kv_width),
            "out": (self.query_width, h),
            "gate": (h, self.ffn),
            "up": (h, self.ffn),
            "down": (self.ffn, h),
            "attention_norm": (h,),
            "mlp_norm": (h,),
        }
        layer |= {f"{name}_bias": layer[name][1:] for name in self.biased}
        if self.head_norm:
            layer |= dict.fromkeys(("query_norm", "key_norm"), (self.head_norm,))

        tensors = [Tensor("embedding", (self.vocab, h)), Tensor("final_norm", (h,))]
        if not self.tied:
            tensors.append(Tensor("head", (h, self.vocab)))
        if stacked:
            return tensors + [
                Tensor(f"layers/{name}", (self.layers, *shape), stacked=True)
                for name, shape in layer.items()
            ]
        return tensors + [
            Tensor(f"layers_{index}/{name}", shape)
            for index in range(self.layers)
            for name, shape in layer.items()
        ]

    @property
    def parameters(self) -> int:
        return count_parameters(self.tensors(stacked=True))

    def scaled(self, parameters: int) -> "Llama":
        """The same proportions; the vocabulary takes up what rounding leaves."""
        factor = (parameters / self.parameters) ** (1 / 3)
        layers = max(1, round(self.layers * factor))
        width = factor * 1.25

        def narrowed(length: int) -> int:
            step = 16 if length * width >= 128 else 2
            return max(2, round(length * width / step) * step)

        while True:
            shape = replace(
                self,
                layers=layers,
                hidden=narrowed(self.hidden),
                ffn=narrowed(self.ffn),
                query_width=narrowed(self.query_width),
                kv_width=narrowed(self.kv_width),
                head_norm=self.head_norm and narrowed(self.head_norm),
                vocab=0,
            )
            vocab = (parameters - shape.parameters) // (shape.hidden * (1 if self.tied else 2))
            if vocab >= max(2, self.vocab * factor**2 / 2):
                return replace(shape, vocab=vocab - vocab % (16 if vocab >= 1024 else 1))
            width *= 0.99
            if shape.hidden == 2:
                if layers == 1:
                    raise InputError("--size is too small for this model's shape. Raise it.")
                layers //= 2


def _mlperf(hidden: int, ffn: int, layers: int, heads: int, kv_heads: int) -> Llama:
    return Llama(hidden, ffn, layers, hidden, hidden // heads * kv_heads)


# MLPerf Storage's shapes. Its 70b has 128 heads, and its 1t is no real model.
MODELS = {
    "llama3-8b": _mlperf(4096, 14336, 32, 32, 8),
    "llama3-70b": _mlperf(8192, 28672, 80, 128, 8),
    "llama3-405b": _mlperf(16384, 53248, 126, 128, 8),
    "llama3-1t": _mlperf(25872, 98304, 128, 192, 32),
}


class StoredModel(NamedTuple):
    """Tensors read from a user's files."""

    tensors: list[Tensor]
    whole_state: bool  # An Orbax checkpoint already holds whatever optimizer it has.


def count_parameters(tensors: list[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def state_of(
    model: Llama | StoredModel, size: int, stacked: bool, weights_only: bool
) -> tuple[int, list[Tensor]]:
    """The parameter count, and the leaves of a checkpoint."""
    if isinstance(model, StoredModel):
        if size:
            raise InputError("--size scales a built-in model or a config.json. Leave it out.")
        weights, weights_only = model.tensors, weights_only or model.whole_state
    else:
        if 0 < size < MIN_SIZE:
            raise InputError(f"--size {size} is below {text.size(MIN_SIZE)}. Is a unit missing?")
        shape = model.scaled(size // (2 if weights_only else 14)) if size else model
        weights = shape.tensors(stacked)

    leaves = [tensor._replace(name=f"params/{tensor.name}") for tensor in weights]
    for group in () if weights_only else ("master", "mu", "nu"):
        leaves += [
            tensor._replace(name=f"{group}/{tensor.name}", dtype="float32")
            for tensor in weights
            if "float" in tensor.dtype
        ]
    if len(leaves) > MAX_LEAVES:
        raise InputError(f"the state has {len(leaves):,} leaves; the limit is {MAX_LEAVES:,}.")
    return count_parameters(weights), leaves
