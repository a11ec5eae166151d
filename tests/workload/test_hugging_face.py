"""Models beyond the Llama family, whose shapes come from transformers."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support import hpcckpt, needs_torch, plan_of, shell
from tests.workload.test_models import SMOL, datasize

# The published configs, as far as shapes depend on them.
MIXTRAL = {
    "model_type": "mixtral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "num_local_experts": 8,
    "vocab_size": 32000,
}
GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_embd": 768, "n_layer": 12}


def write(config):
    Path("config.json").write_text(json.dumps(config))


@needs_torch
@pytest.mark.slow
def test_a_quantized_mixture_of_experts_stacks_and_scales():
    write(MIXTRAL | {"quantization_config": {"quant_method": "awq", "bits": 4}})
    stacked, apart = datasize("--model ."), datasize("--model . --no-stacked")
    assert stacked["parameters"] == apart["parameters"] == 46_702_792_704
    assert (stacked["leaves"], apart["leaves"]) == (4 * 12, 4 * 291)
    assert stacked["bytes_per_checkpoint"] == 14 * 46_702_792_704
    for size in (2**22, 2**30, 2**43):
        found = datasize(f"--model . --size {size}")["bytes_per_checkpoint"]
        assert found == pytest.approx(size, rel=0.05)
    experts = [
        leaf for leaf in plan_of("model=.", "size=1GiB").write.leaves if "experts" in leaf.name
    ]
    assert {leaf.shape[:2] for leaf in experts} == {(32, 8)}
    hpcckpt("datasize --model .").expect(0, "unquantized training state")


@needs_torch
@pytest.mark.slow
def test_a_models_own_code_is_never_run():
    Path("mine.py").write_text(f"open({os.path.abspath('ran')!r}, 'w')")
    own_code = {"auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    write(GPT2 | own_code)
    assert datasize("--model .")["parameters"] == 124_439_808  # The tied head counts once.
    write({"model_type": "mine"} | own_code)
    hpcckpt("datasize --model .").expect(2, "no model of type 'mine'", "never run", "safetensors")
    assert not Path("ran").exists()


@needs_torch
def test_a_hub_id_keeps_to_the_cache_and_offline_mode():
    folder = Path("hub/models--org--name")
    (folder / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (folder / "snapshots" / ("0" * 40) / "config.json").write_text(json.dumps(SMOL))
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("0" * 40)
    env = os.environ | {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1"}
    shell("hpcckpt", "datasize", "--model", "org/name", env=env).expect(
        0, "134,515,008", "org/name"
    )
    shell("hpcckpt", "datasize", "--model", "org/other", env=env).expect(
        2, "the hub gives no config"
    )


@needs_torch
def test_a_transformers_that_would_count_wrongly_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "5.0.0")
    write(GPT2)
    hpcckpt("datasize --model .").expect(2, "5.0.0 is too old", 'pip install ".[torch]"')


def test_without_the_extra_llama_works_and_the_rest_name_the_install_line(monkeypatch):
    for module in ("torch", "transformers", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, module, None)
    write(SMOL | {"quantization_config": {"bits": 4}})
    assert datasize("--model .")["parameters"] == 134_515_008
    write(MIXTRAL)
    for model in (".", "org/name"):
        hpcckpt("datasize --model", model).expect(2, 'pip install ".[torch]"')
