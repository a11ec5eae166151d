"""Models as MaxText describes them.

Each has a name that --model takes: `maxtext:llama3-8b` for a published model, and otherwise that
name with the keys that differ, as in `maxtext:llama3-8b,vocab_size=50000`. A model is "mapped" if
mapping.py can work out its arrays without MaxText.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from hpcckpt.errors import InputError, unknown

PREFIX = "maxtext:"
EXPERT_BLOCKS = {"mixtral": "MoeBlock_0", "qwen3_moe": "moe_block"}  # With the experts' module.
BLOCKS = ("llama2", "mistral", "qwen2", "qwen3", *EXPERT_BLOCKS)  # Those that are mapped.
_NEXT_KEY = re.compile(r",(?=[\w.]+=)")

# MaxText's keys that shape a model, with their defaults.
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
    "param_scan_axis": "1",
    "opt_type": "adamw",  # Or adam_pax. The other optimizers are settings of hpcckpt's.
    "shard_optimizer_over_data": "false",
    "lora.enable_lora": "false",
    "lora.lora_rank": "0",
}
# Any other value of one of these changes the tree in a way that only MaxText itself can tell.
UNMAPPED = {
    "mlp_activations": "[silu,linear]",
    "attention_type": "global",
    "prng_impl": "unsafe_rbg",
    "muon_type": "optax_muon",
    **dict.fromkeys(("quantization", "weight_sparsity_n", "padded_base_moe_mlp_dim"), ""),
    **dict.fromkeys(("trainable_parameters_mask", "engram_layers"), "[]"),
    **dict.fromkeys(("trainable_position_size", "attention_output_dim"), "-1"),
    **dict.fromkeys(("moe_expert_input_dim", "moe_router_input_dim"), "-1"),
    **dict.fromkeys(("mtp_num_layers", "shared_experts", "dropout_rate"), "0"),
    **dict.fromkeys(("inhomogeneous_layer_cycle_interval", "mhc_expansion_rate"), "1"),
    **dict.fromkeys(("qk_norm_with_scale", "muon_include_routers"), "true"),
    **dict.fromkeys(("use_multimodal", "use_audio", "use_m3_model", "use_indexer"), "false"),
    **dict.fromkeys(("mlp_bias", "routed_bias", "attention_sink", "fp8_moe"), "false"),
    **dict.fromkeys(("fused_qkv", "fused_mlp", "share_kv_projections"), "false"),
    **dict.fromkeys(("prefuse_moe_weights", "moe_flat_fsdp_weights"), "false"),
    **dict.fromkeys(("checkpoint_is_quantized", "skip_step_on_spikes"), "false"),
}
# Any other value of one of these changes it in a way that is not planned, even with MaxText.
UNSUPPORTED = {
    "enable_diloco": "false",
    "ici_pipeline_parallelism": "1",
    "dcn_pipeline_parallelism": "1",
    "student_params_to_update": "[]",
    "lora.lora_module_path": "",
}
SHAPING = DEFAULTS | UNMAPPED | UNSUPPORTED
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
    """The keys that each model's file sets."""
    models: dict[str, dict[str, str]] = {"default": {}}
    for names, *values in map(str.split, _TABLE.strip().splitlines()):
        shape = dict(zip(DEFAULTS, values, strict=False)) | {"head_dim": "128"}
        shape |= {"use_qk_norm": "true"} if values[0].startswith("qwen3") else {}
        shape |= {"attention_bias": "true"} if values[0] == "qwen2" else {}
        models |= dict.fromkeys(names.split(","), shape)
    return models


PUBLISHED = _published()


class MaxTextModel(NamedTuple):
    base: str  # MaxText's model_name.
    changes: Mapping[str, str]  # The keys that win over its file.

    @classmethod
    def named(cls, name: str) -> "MaxTextModel":
        base, *changes = _NEXT_KEY.split(name.removeprefix(PREFIX))
        return cls(base, {key: value for key, _, value in (c.partition("=") for c in changes)})

    @property
    def name(self) -> str:
        return PREFIX + ",".join([self.base, *map("=".join, self.changes.items())])

    @property
    def keys(self) -> dict[str, str]:
        """The keys that shape its checkpoint. Unless it is in PUBLISHED, its file's are missing."""
        return {**SHAPING, **PUBLISHED.get(self.base, {}), **self.changes}

    def is_adam_pax(self, optimizer: str) -> bool:
        return optimizer == "adam" and self.keys["opt_type"] == "adam_pax"

    def first_changed(self, usual: Mapping[str, str]) -> str | None:
        """The first key that does not have its usual value, as KEY=VALUE."""
        keys = self.keys
        return next((f"{key}={keys[key]}" for key in usual if keys[key] != usual[key]), None)

    def why_unmapped(self) -> InputError | None:
        """Why mapping.py cannot give its arrays. None if it can."""
        if (block := self.keys["decoder_block"]) not in BLOCKS:
            return InputError(f"hpcckpt does not map MaxText's decoder_block {block!r}.")
        # Some blocks ignore these two keys, so only each block's usual values are mapped.
        own = {"use_qk_norm": block.startswith("qwen3"), "attention_bias": block == "qwen2"}
        if change := self.first_changed(UNMAPPED | {k: str(v).lower() for k, v in own.items()}):
            return InputError(f"hpcckpt does not map a MaxText model with {change}.")
        if self.base not in PUBLISHED:
            return unknown("MaxText model", self.base, PUBLISHED)
        others = (key for key in self.changes if key not in SHAPING)
        return next(
            (unknown("key of a mapped MaxText model", key, SHAPING) for key in others), None
        )


def model_with(model_name: str, keys: Mapping[str, str]) -> MaxTextModel:
    """The model with these keys, which must include those of the model's own file."""
    base = model_name if model_name in PUBLISHED else "default"
    usual = SHAPING | PUBLISHED[base]
    return MaxTextModel(base, {k: keys[k] for k in usual if keys.get(k, usual[k]) != usual[k]})
