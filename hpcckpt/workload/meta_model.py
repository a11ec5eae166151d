"""Prints the shapes of a model's parameters as JSON: python meta_model.py CONFIG

transformers builds the model on PyTorch's meta device, which allocates nothing. It uses only its
own code, never a model's. On failure, the last line of stderr says why.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

# These name code to fetch, or a format for inference. Neither shapes the training state.
_LEFT_OUT = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation")


def plain(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # How transformers writes an infinity.
        return float(value["__float__"])
    return {key: plain(each) for key, each in value.items() if key not in _LEFT_OUT}


def build(typed: dict[str, Any]) -> Any:
    kind = typed.pop("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        sys.exit(
            f"transformers {transformers.__version__} has no model of type {kind!r}, and a "
            "model's own code is never run"
        )
    config = transformers.AutoConfig.for_model(kind, **typed)
    # The class that the config names has all of the model: its head, and any vision tower.
    # If the config leaves out a part, only the rest is built. No default fills it in.
    is_whole = config.sub_configs.keys() <= typed.keys()
    for name in (typed.get("architectures") or ()) if is_whole else ():
        named = getattr(transformers, str(name), None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        if is_model and named.config_class is type(config):  # type: ignore[union-attr]
            return named(config)  # type: ignore[misc]
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    return auto.from_config(config, trust_remote_code=False)


if __name__ == "__main__":
    try:
        with torch.device("meta"):
            model = build(plain(json.loads(Path(sys.argv[1]).read_text())))
    except Exception as error:
        reason = " ".join(str(error).split())
        sys.exit(f"transformers cannot build it ({type(error).__name__}: {reason[:200]})")
    print(json.dumps({name: list(each.shape) for name, each in model.named_parameters()}))
