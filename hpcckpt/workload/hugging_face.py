"""The shapes of a Hugging Face model, from its config alone."""

import functools
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from hpcckpt import text
from hpcckpt.commands import call
from hpcckpt.errors import InputError, needs_extra
from hpcckpt.parsing import parsers
from hpcckpt.parsing.files import read_text
from hpcckpt.parsing.keys import located, plain_key
from hpcckpt.workload.models import FoundModel, Llama, TensorModel
from hpcckpt.workload.tensors import Tensor, with_experts_fused

T = TypeVar("T")
_LLAMA_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_MOST_CONFIG_BYTES = 16 * text.MIB  # A quantized model's may list every tensor.
_MOST_LAYERS = 2000
_OLDEST_TRANSFORMERS = "5.1"  # 5.0 counts some tied weights twice.
_TIMEOUT = 300  # Importing PyTorch from a shared file system can take minutes.
_QUANTIZED = "The config is of a quantized model. It stands for its unquantized training state."


def config_from_hub(model_id: str) -> Path:
    """Only the config is fetched. The hub's client keeps to its cache and its offline mode."""
    if not importlib.util.find_spec("huggingface_hub"):
        raise needs_extra(f"--model: there is no file {model_id}, and a hub id", "torch")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model_id, "config.json"))
    except Exception as error:  # Its own errors and its HTTP library's have no common base.
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"--model: there is no file {model_id}, and the hub gives no config of that id "
            f"({reason}). A gated model needs `hf auth login`; or give its config.json."
        ) from None


def read_config(path: Path) -> FoundModel:
    typed = json.loads(read_text(path, _MOST_CONFIG_BYTES))
    config = {plain_key(key): value for key, value in typed.items()}
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    notes = (_QUANTIZED,) if any(part.get("quantization_config") for part in parts) else ()
    with located(str(path)):
        kind = _get(config, "model_type", parsers.line).strip().lower()
        has_experts = any("expert" in key and value for key, value in config.items())
        if kind in _LLAMA_TYPES and not has_experts:
            return FoundModel(_llama(config, kind), notes)
        for part in parts:
            _get(part, "num_hidden_layers", parsers.whole(0, _MOST_LAYERS), 1)
        _check_transformers(f"a {kind!r} config")
        tensors = _built_by_transformers(json.dumps(typed | {"model_type": kind}))
    return FoundModel(TensorModel(with_experts_fused(tensors), may_stack=True), notes)


def _check_transformers(needed_by: str) -> None:
    from importlib.metadata import version  # Slow to import, and few plans need it.

    from packaging.version import Version

    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise needs_extra(needed_by, "torch")
    if (found := Version(version("transformers"))) < Version(_OLDEST_TRANSFORMERS):
        raise needs_extra(f"transformers {found} is too old, so {needed_by}", "torch")


def _get(
    config: Mapping[str, object], key: str, parse: parsers.Parser[T], default: T | None = None
) -> T:
    with located(key):
        if config.get(key) is not None:
            return parse(config[key])
        if default is None:
            raise InputError("missing. Add it, or give the model's safetensors instead.")
        return default


def _llama(config: Mapping[str, object], kind: str) -> Llama:
    """The Llama family is read here, so that it needs no PyTorch."""
    length = parsers.whole(1, 10**7)
    hidden, heads = _get(config, "hidden_size", length), _get(config, "num_attention_heads", length)
    # The other families have their own defaults for a missing key, so those are not guessed.
    head = _get(config, "head_dim", length, None if kind == "qwen3" else hidden // heads or None)
    kv_heads = _get(config, "num_key_value_heads", length, heads if kind == "llama" else None)
    biased: tuple[str, ...] = ("query", "key", "value") if kind == "qwen2" else ()
    if kind in ("llama", "qwen3") and _get(config, "attention_bias", parsers.switch, False):
        biased = ("query", "key", "value", "out")
    if kind == "llama" and _get(config, "mlp_bias", parsers.switch, False):
        biased += ("gate", "up", "down")
    return Llama(
        hidden=hidden,
        ffn=_get(config, "intermediate_size", length),
        layers=_get(config, "num_hidden_layers", parsers.whole(1, _MOST_LAYERS)),
        query_width=heads * head,
        kv_width=kv_heads * head,
        vocab=_get(config, "vocab_size", length),
        tied=_get(config, "tie_word_embeddings", parsers.switch, False),
        biased=biased,
        head_norm=head if kind == "qwen3" else 0,
    )


@functools.cache
def _built_by_transformers(config: str) -> list[Tensor]:
    """Runs in a subprocess, which has few threads and can be stopped if it hangs."""
    limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "HF_HUB_OFFLINE"), "1")
    script = Path(__file__).with_name("meta_model.py")
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(config, file=file, flush=True)
        argv = (sys.executable, "-P", str(script), file.name)
        reply = call(*argv, env=os.environ | limits, timeout=_TIMEOUT)
    if not reply.ok:
        reason = reply.last_error_line[:300]
        raise InputError(f"{reason.rstrip('.')}. Give the model's safetensors instead.")
    shapes = json.loads(reply.out.splitlines()[-1])
    return [Tensor(name, tuple(shape)) for name, shape in shapes.items()]
