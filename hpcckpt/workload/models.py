"""Models: the Llama family by its lengths, and any other as a list of tensors."""

from typing import NamedTuple

from hpcckpt.workload.maxtext.models import MaxTextModel
from hpcckpt.workload.scaling import UnfitSize
from hpcckpt.workload.tensors import Shape, Tensor, count_parameters


class Llama(NamedTuple):
    """A dense model of the Llama family, by the lengths of its weights."""

    hidden: int
    ffn: int
    layers: int
    query_width: int
    kv_width: int
    vocab: int = 128_256
    tied: bool = False  # The embedding also serves as the output's matrix.
    biased: tuple[str, ...] = ()  # The matrices that have a bias.
    head_norm: int = 0  # The length of the query's and the key's norms, if it has them.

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
        """A model of that size in the same proportions. The vocabulary makes up for rounding."""
        factor = (parameters / self.parameters) ** (1 / 3)
        layers = max(1, round(self.layers * factor))
        width = factor * 1.25

        def narrowed(length: int) -> int:
            step = 16 if length * width >= 128 else 2
            return max(2, round(length * width / step) * step)

        while True:
            shape = self._replace(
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
                return shape._replace(vocab=vocab - vocab % (16 if vocab >= 1024 else 1))
            width *= 0.99
            if shape.hidden == 2:
                if layers == 1:
                    raise UnfitSize("is too small for this model's shape. Raise it.")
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


class TensorModel(NamedTuple):
    """Any model, as the list of its tensors."""

    tensors: list[Tensor]
    may_stack: bool = False  # False for stored tensors, whose layers stay as they are.
    is_whole_state: bool = False  # An Orbax checkpoint already holds its optimizer's state.


Model = Llama | TensorModel | MaxTextModel


class FoundModel(NamedTuple):
    model: Model
    notes: tuple[str, ...] = ()  # What the user should know about how it was read.
