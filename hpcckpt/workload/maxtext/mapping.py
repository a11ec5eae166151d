"""Works out the arrays of a MaxText 0.2.7 checkpoint, without MaxText."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import located
from hpcckpt.workload.maxtext.models import EXPERT_BLOCKS, MaxTextModel
from hpcckpt.workload.tensors import Shape, Tensor
from hpcckpt.workload.train_state import Precision

T = TypeVar("T")
WEIGHTS = "params/params/"
_LENGTH = parsers.whole(1, 10**7)
# The module of a layer that holds its random number generators, if not its attention.
_GENERATORS = {"mistral": ""} | {block: f"{name}/" for block, name in EXPERT_BLOCKS.items()}
_NOT_FOR_MUON = re.compile(r"scale$|bias$|embedding$|logits_dense")
_ADAPTED = re.compile(r"(self_attention|mlp)/\w+/kernel$")


def read(keys: Mapping[str, str], key: str, parse: parsers.Parser[T]) -> T:
    with located(key):
        return parse(keys[key])


def layer_axis(keys: Mapping[str, str]) -> int:
    return read(keys, "param_scan_axis", parsers.whole(0, 1))


def weights(keys: Mapping[str, str], stacked: bool, dtype: str) -> list[Tensor]:
    emb = _scales(keys)[1] * read(keys, "base_emb_dim", _LENGTH)
    vocab = read(keys, "vocab_size", _LENGTH)
    shapes: dict[str, Shape] = {
        "token_embedder/embedding": (vocab, emb),
        "decoder/decoder_norm/scale": (emb,),
    }
    if not read(keys, "logits_via_embedding", parsers.switch):
        shapes["decoder/logits_dense/kernel"] = (emb, vocab)
    shapes |= _in_each_layer(keys, _layer(keys, emb), stacked, layer_axis(keys))
    return [Tensor(WEIGHTS + name, shape, dtype) for name, shape in shapes.items()]


def _scales(keys: Mapping[str, str]) -> list[int]:
    """The factors of the heads and the MLP, of the embedding, and of the number of layers.

    MaxText gives the doublings of global_parameter_scale to these three in turn.
    """
    scale = read(keys, "global_parameter_scale", parsers.whole(1, 4096))
    if scale.bit_count() != 1:
        raise InputError(f"global_parameter_scale: {scale} is no power of two.")
    return [2 ** ((scale.bit_length() - 1 + turn) // 3) for turn in (2, 1, 0)]


def _layer(keys: Mapping[str, str], emb: int) -> dict[str, Shape]:
    block, wider, head = keys["decoder_block"], _scales(keys)[0], read(keys, "head_dim", _LENGTH)
    query, kv = (wider * read(keys, f"base_num_{kind}_heads", _LENGTH) for kind in ("query", "kv"))
    heads = {"query": query, "key": kv, "value": kv}
    shapes: dict[str, Shape] = {
        "pre_self_attention_layer_norm/scale": (emb,),
        "post_self_attention_layer_norm/scale": (emb,),
        "self_attention/out/kernel": (query, head, emb),
        **{f"self_attention/{name}/kernel": (emb, count, head) for name, count in heads.items()},
    }
    if read(keys, "attention_bias", parsers.switch):
        shapes |= {f"self_attention/{name}/bias": (count, head) for name, count in heads.items()}
    if read(keys, "use_qk_norm", parsers.switch):
        shapes |= {f"self_attention/{name}_norm/scale": (head,) for name in ("query", "key")}

    has_own_width = block in EXPERT_BLOCKS and keys["base_moe_mlp_dim"] != "-1"
    mlp = wider * read(keys, "base_moe_mlp_dim" if has_own_width else "base_mlp_dim", _LENGTH)
    matrices = {"wi_0": (emb, mlp), "wi_1": (emb, mlp), "wo": (mlp, emb)}
    if block not in EXPERT_BLOCKS:
        return shapes | {f"mlp/{name}/kernel": shape for name, shape in matrices.items()}
    experts, module = read(keys, "num_experts", parsers.whole(1, 10**5)), EXPERT_BLOCKS[block]
    shapes[f"{module}/gate/kernel"] = (emb, experts)
    return shapes | {f"{module}/{name}": (experts, *shape) for name, shape in matrices.items()}


def _in_each_layer(
    keys: Mapping[str, str], shapes: Mapping[str, Shape], stacked: bool, axis: int
) -> dict[str, Shape]:
    count = _scales(keys)[2] * read(keys, "base_num_decoder_layers", parsers.whole(1, 2000))
    if stacked:
        return {f"decoder/layers/{k}": (*v[:axis], count, *v[axis:]) for k, v in shapes.items()}
    return {f"decoder/layers_{n}/{k}": v for n in range(count) for k, v in shapes.items()}


def adapters(keys: Mapping[str, str], stacked: bool, dtype: str) -> list[Tensor]:
    """LoRA's two factors of each matrix of the attention and of a dense MLP."""
    if keys["lora.lora_rank"] == "0":  # MaxText's default.
        raise InputError("lora.enable_lora needs the adapters' rank. Add lora.lora_rank=N.")
    rank, shapes = read(keys, "lora.lora_rank", _LENGTH), {}
    for name, shape in _layer(keys, _scales(keys)[1] * read(keys, "base_emb_dim", _LENGTH)).items():
        if _ADAPTED.search(name):
            inputs = 2 if "/out/" in name else 1
            shapes[f"{name}_lora_a"] = (math.prod(shape[:inputs]), rank)
            shapes[f"{name}_lora_b"] = (rank, math.prod(shape[inputs:]))
    of_layers = _in_each_layer(keys, shapes, stacked, layer_axis(keys))
    return [Tensor(WEIGHTS + name, shape, dtype) for name, shape in of_layers.items()]


def generators(keys: Mapping[str, str], stacked: bool) -> list[Tensor]:
    """The state of the model's random number generators."""
    parts: dict[str, Shape] = {"count": (), "key": (4,)}
    streams = ("aqt", "dropout", "params")
    own = {f"rngs/{stream}/{part}": shape for stream in streams for part, shape in parts.items()}
    module = _GENERATORS.get(keys["decoder_block"], "self_attention/")
    if stacked:
        shapes = {f"decoder/{name}": shape for name, shape in own.items()}
        shapes |= _in_each_layer(keys, {module + k: v for k, v in own.items()}, stacked, axis=0)
    else:  # All modules share one set, which is saved under the first of them.
        shapes = {f"decoder/layers_0/{module}{name}": shape for name, shape in own.items()}
    return [Tensor(f"nnx_aux/model/{name}", shape, "uint32") for name, shape in shapes.items()]


def optimizer_state(
    model: MaxTextModel, trained: list[Tensor], precision: Precision
) -> list[Tensor]:
    """The optimizer's arrays and the step. hpcckpt's own precision may add a master copy."""
    first, second = precision.mu_dtype or precision.optimizer_dtype, precision.optimizer_dtype

    def copies(folder: str, dtype: str, of: Sequence[Tensor] = trained) -> Iterator[Tensor]:
        return (t._replace(name=folder + t.name.removeprefix(WEIGHTS), dtype=dtype) for t in of)

    def counts(*folders: str) -> Iterator[Tensor]:
        return (Tensor(f"{folder}count", (), "int32") for folder in folders)

    state = [Tensor("step", (), "int32")]
    if precision.has_master_copy:
        state += copies("master/", "float32")
    if precision.optimizer == "sgd":
        return [*state, *counts("opt_state/1/")]
    if precision.optimizer == "adam":
        is_pax = model.is_adam_pax(precision.optimizer)
        adam = "opt_state/" if is_pax else "opt_state/0/"
        state += counts(adam) if is_pax else counts(adam, "opt_state/2/")
        state += copies(f"{adam}mu/params/", second if is_pax else first)
        return [*state, *copies(f"{adam}nu/params/", second)]
    adam, muon = (f"opt_state/inner_states/{name}/inner_state/" for name in ("adam", "muon"))
    others = [t for t in trained if _NOT_FOR_MUON.search(t.name)]
    return [
        *state,
        *counts(f"{adam}0/", f"{adam}2/", f"{muon}0/", f"{muon}3/"),
        Tensor(f"{muon}0/ns_coeffs", (3,), "float32"),
        *copies(f"{muon}0/mu/", first, [t for t in trained if not _NOT_FOR_MUON.search(t.name)]),
        *copies(f"{adam}0/mu/", first, others),
        *copies(f"{adam}0/nu/", second, others),
    ]
