"""Models as MaxText describes them.

One goes by a name that --model takes too: `maxtext:llama3-8b` for a published shape, and otherwise
with MaxText's keys that differ from it, as in `maxtext:llama3-8b,vocab_size=50000`.
"""

from collections.abc import Mapping
from typing import TypeVar

from hpcckpt.errors import InputError, unknown
from hpcckpt.parsing import parsers
from hpcckpt.parsing.keys import located
from hpcckpt.workload.models import Llama

T = TypeVar("T")
PREFIX = "maxtext:"
# The decoder blocks whose parameter counts have been checked against published ones.
_DENSE_BLOCKS, _EXPERT_BLOCKS = ("llama2", "mistral", "qwen2", "qwen3"), ("mixtral", "qwen3_moe")
_CURE = "Add --model with the model's Hugging Face config.json or hub id."

# MaxText's keys that shape a model, with their defaults. A list is given by its length.
DEFAULTS = {
    "decoder_block": "llama2",
    "base_emb_dim": "2048",
    "base_mlp_dim": "7168",
    "base_num_decoder_layers": "16",
    "base_num_query_heads": "16",
    "base_num_kv_heads": "16",
    "vocab_size": "32000",
    "logits_via_embedding": "false",
    "num_experts": "1",
    "base_moe_mlp_dim": "-1",
    "head_dim": "128",
    "use_qk_norm": "false",
    "attention_bias": "false",
    "global_parameter_scale": "1",
}
# Any other value of one of these adds parameters that are not mapped.
UNMAPPED = {
    "mlp_activations": "2",
    "mlp_bias": "false",
    "mtp_num_layers": "0",
    "shared_experts": "0",
    "trainable_position_size": "-1",
    "use_multimodal": "false",
}
_TABLE = """
llama2-7b                               llama2     4096 11008  32  32 32  32000 false
llama2-13b                              llama2     5120 13824  40  40 40  32000 false
llama2-70b                              llama2     8192 28672  80  64  8  32000 false
llama3-8b,llama3.1-8b                   llama2     4096 14336  32  32  8 128256 false
llama3-70b,llama3.1-70b,llama3.3-70b    llama2     8192 28672  80  64  8 128256 false
llama3-405b,llama3.1-405b               llama2    16384 53248 126 128  8 128256 false
mistral-7b                              mistral    4096 14336  32  32  8  32000 false
mixtral-8x7b                            mixtral    4096 14336  32  32  8  32000 false   8 14336
mixtral-8x22b                           mixtral    6144 16384  56  48  8  32768 false   8 16384
qwen2.5-1.5b                            qwen2      1536  8960  28  12  2 151936 true
qwen2.5-7b                              qwen2      3584 18944  28  28  4 152064 false
qwen2.5-14b                             qwen2      5120 13824  48  40  8 152064 false
qwen3-0.6b                              qwen3      1024  3072  28  16  8 151936 true
qwen3-1.7b,qwen3-1.7b-base              qwen3      2048  6144  28  16  8 151936 true
qwen3-4b,qwen3-4b-base,qwen3-4b-thinking-2507 qwen3 2560 9728  36  32  8 151936 true
qwen3-8b,qwen3-8b-base                  qwen3      4096 12288  36  32  8 151936 false
qwen3-14b,qwen3-14b-base                qwen3      5120 17408  40  40  8 151936 false
qwen3-32b                               qwen3      5120 25600  64  64  8 151936 false
qwen3-30b-a3b,qwen3-30b-a3b-base        qwen3_moe  2048   768  48  32  4 151936 false 128   768
qwen3-235b-a22b                         qwen3_moe  4096  1536  94  64  4 151936 false 128  1536
qwen3-480b-a35b                         qwen3_moe  6144  2560  62  96  8 151936 false 160  2560
"""  # The columns after the names are the first keys of DEFAULTS.


def _published() -> dict[str, dict[str, str]]:
    models = {"default": DEFAULTS}
    for names, *values in map(str.split, _TABLE.strip().splitlines()):
        shape = DEFAULTS | dict(zip(DEFAULTS, values, strict=False))
        shape["use_qk_norm"] = str(values[0].startswith("qwen3")).lower()
        shape["attention_bias"] = str(values[0] == "qwen2").lower()
        models |= dict.fromkeys(names.split(","), shape)
    return models


PUBLISHED = _published()


def name_of(model_name: str, keys: Mapping[str, str]) -> str:
    """Of the model that has these keys, where MaxText's file for that name is among them."""
    base = model_name if model_name in PUBLISHED else "default"
    usual = PUBLISHED[base] | UNMAPPED
    changed = [f"{key}={keys[key]}" for key in usual if keys.get(key, usual[key]) != usual[key]]
    return PREFIX + ",".join([base, *changed])


def model_named(name: str) -> Llama:
    base, *changes = name.removeprefix(PREFIX).split(",")
    if base not in PUBLISHED:
        raise InputError(f"{unknown('MaxText model', base, PUBLISHED)} {_CURE}")
    keys = PUBLISHED[base] | UNMAPPED
    for key, _, value in (change.partition("=") for change in changes):
        if key not in keys:
            raise unknown("key of a MaxText model", key, keys)
        keys[key] = value
    block = keys["decoder_block"]
    if block not in _DENSE_BLOCKS + _EXPERT_BLOCKS:
        raise InputError(f"hpcckpt does not map MaxText's decoder_block {block!r}. {_CURE}")
    for key, usual in UNMAPPED.items():
        if keys[key] != usual:
            raise InputError(f"hpcckpt does not map a MaxText model with another {key}. {_CURE}")
    return _llama(keys, has_experts=block in _EXPERT_BLOCKS)


def _llama(keys: Mapping[str, str], has_experts: bool) -> Llama:
    def get(key: str, parse: parsers.Parser[T]) -> T:
        with located(key):
            return parse(keys[key])

    length = parsers.whole(1, 10**7)
    scale = get("global_parameter_scale", parsers.whole(1, 4096))
    if scale.bit_count() != 1:
        raise InputError(f"global_parameter_scale: {scale} is no power of two.")
    # Doublings go in turn to the heads and the MLP, to the embedding, and to the layers.
    wider, hidden, deeper = (2 ** ((scale.bit_length() - 1 + turn) // 3) for turn in (2, 1, 0))
    head = get("head_dim", length)
    has_own_width = has_experts and keys["base_moe_mlp_dim"] != "-1"
    return Llama(
        hidden=hidden * get("base_emb_dim", length),
        ffn=wider * get("base_moe_mlp_dim" if has_own_width else "base_mlp_dim", length),
        layers=deeper * get("base_num_decoder_layers", parsers.whole(1, 2000)),
        query_width=wider * head * get("base_num_query_heads", length),
        kv_width=wider * head * get("base_num_kv_heads", length),
        vocab=get("vocab_size", length),
        tied=get("logits_via_embedding", parsers.switch),
        biased=("query", "key", "value") if get("attention_bias", parsers.switch) else (),
        head_norm=head if get("use_qk_norm", parsers.switch) else 0,
        experts=get("num_experts", parsers.whole(1, 10**5)) if has_experts else 0,
    )
