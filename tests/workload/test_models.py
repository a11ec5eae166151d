"""Built-in models, and the user's own."""

import itertools
import json
import math
import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import ALL_ENGINES, files_below, hpcckpt

# The published config of HuggingFaceTB/SmolLM2-135M-Instruct, as far as shapes depend on it.
SMOL = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
    "tie_word_embeddings": True,
    "vocab_size": 49152,
}


def datasize(line):
    return hpcckpt(f"datasize --json {line}").expect(0).json


@pytest.mark.parametrize(
    ("options", "measured_mib"),
    [
        ("", 4130),
        ("", 5102),
        ("compression=false", 4084),
        ("bytes_in_flight=512MiB", 3467),
        ("bytes_in_flight=512MiB compression=false", 3420),
    ],
)
def test_the_memory_of_stock_orbax_is_predicted_within_a_quarter(options, measured_mib):
    predicted = datasize(f"size=4GiB {options}")["memory_bytes_per_rank"]
    assert predicted / 2**20 == pytest.approx(measured_mib, rel=0.25)


def write_safetensors(path, tensors):
    header = {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in tensors.items()}
    encoded = json.dumps(header | {"__metadata__": {}}).encode()
    Path(path).write_bytes(len(encoded).to_bytes(8, "little") + encoded)


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 69_882_617_856),
        ("llama3-405b", 405_853_388_800),
        ("llama3-1t", 1_183_035_102_480),
    ],
)
def test_mlperfs_parameter_counts(model, parameters):
    for options, width in (("", 14), ("--no-stacked", 14), ("--weights-only", 2)):
        sizes = datasize(f"--model {model} {options}")
        assert sizes["parameters"] == parameters
        assert sizes["bytes_per_checkpoint"] == width * parameters


@pytest.mark.parametrize("model", ["llama3-8b", "llama3-1t"])
def test_a_size_is_met_within_five_percent(model):
    for size in (int(2**16 * 3.7**power) for power in range(17)):
        found = datasize(f"--model {model} --size {size}")["bytes_per_checkpoint"]
        assert found == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize(
    ("change", "parameters"),
    [
        ({}, 134_515_008),
        ({"tie_word_embeddings": False}, 134_515_008 + 49152 * 576),
        ({"head_dim": 128}, 134_515_008 + 30 * 576 * 64 * (9 + 3 + 3 + 9)),
        ({"hidden_size": "576", "model_type": "Llama"}, 134_515_008),
    ],
)
def test_a_llama_config(change, parameters):
    Path("config.json").write_bytes(json.dumps(SMOL | change).encode("utf-8-sig"))
    assert datasize("--model config.json")["parameters"] == parameters
    assert datasize("--model .")["parameters"] == parameters


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (json.dumps({"model_type": "gpt2", "num_hidden_layers": 10**9}), "num_hidden_layers"),
        (json.dumps(SMOL | {"vocab_size": None}), "vocab_size: missing"),
        (json.dumps(SMOL | {"hidden_size": -1}), "hidden_size"),
        ("[1]", "cannot read"),
        ("{", "cannot read"),
    ],
)
def test_a_config_that_cannot_be_mapped_is_refused(content, words):
    Path("config.json").write_text(content)
    hpcckpt("datasize --model config.json").expect(2, "config.json", words)


def test_sharded_safetensors_follow_their_index():
    write_safetensors("a.safetensors", {"x": ("BF16", [4, 5])})
    write_safetensors("b.safetensors", {"y": ("F32", [3])})
    write_safetensors("consolidated.safetensors", {"x": ("BF16", [4, 5]), "y": ("F32", [3])})
    hpcckpt("datasize --model .").expect(2, "more than once")
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    Path("model.safetensors.index.json").write_text(json.dumps(index))
    assert datasize("--model . --weights-only")["bytes_per_checkpoint"] == 52
    os.remove("b.safetensors")
    hpcckpt("datasize --model .").expect(2, "b.safetensors")


def test_one_model_twice_under_other_names_is_not_counted_double():
    write_safetensors("model.safetensors", {"model.embed_tokens.weight": ("BF16", [4, 5])})
    write_safetensors("consolidated.safetensors", {"tok_embeddings.weight": ("BF16", [4, 5])})
    hpcckpt("datasize --model .").expect(2, "more than once", "Name one file")


def test_dtypes_that_engines_lack_keep_their_stored_size():
    kinds = {"scales": ("F8_E8M0", [6, 10]), "packed": ("F4", [6, 10]), "waves": ("C64", [3])}
    write_safetensors("a.safetensors", kinds)
    assert datasize("--model a.safetensors")["bytes_per_checkpoint"] == 60 + 30 + 24


def test_an_int4_leaf_is_as_large_as_orbax_stores_it():
    import ml_dtypes
    from orbax.checkpoint import v1

    context = v1.Context()
    context.array.saving.use_compression = context.array.saving.use_ocdbt = False
    with context:
        v1.save(Path("step").absolute(), {"w": np.ones((100, 100), ml_dtypes.int4)})
    stored = sum(path.stat().st_size for path in files_below("step/state/w/c"))
    assert datasize("--model step")["bytes_per_checkpoint"] == pytest.approx(stored, rel=0.01)


def test_masks_are_no_parameters():
    tensors = {"h.0.attn.bias": ("F32", [1, 1, 32, 32]), "h.0.attn.c_attn.bias": ("F32", [96])}
    write_safetensors("gpt2.safetensors", tensors)
    found = (
        hpcckpt("datasize --model gpt2.safetensors --json").expect(0, "1,024 stored values").json
    )
    assert (found["parameters"], found["bytes_per_checkpoint"]) == (96, 96 * 16 + 1024 * 4)


def test_a_tensor_for_each_expert_is_joined_and_scaled():
    names = itertools.product(range(6), range(128), ("gate", "up", "down"))
    tensors = {
        f"layers.{n}.mlp.experts.{e}.{w}.weight": ("BF16", [1536, 4096]) for n, e, w in names
    }
    write_safetensors("moe.safetensors", tensors)
    found = datasize("--model moe.safetensors")
    assert (found["parameters"], found["leaves"]) == (len(tensors) * 1536 * 4096, 6 * 3 * 4)
    scaled = datasize("--model moe.safetensors --size 8GiB")["bytes_per_checkpoint"]
    assert scaled == pytest.approx(2**33, rel=0.05)


@pytest.mark.parametrize(
    ("count", "shape", "words"),
    [
        (101, [1], "over 100 tensors"),
        (1, [2**48] * 30, "such a shape"),
        (1, [-1], "such a shape"),
    ],
)
def test_an_absurd_header_is_refused(count, shape, words, monkeypatch):
    monkeypatch.setattr("hpcckpt.workload.stored_models.MAX_TENSORS", 100)
    write_safetensors("a.safetensors", {str(n): ("F32", shape) for n in range(count)})
    hpcckpt("datasize --model a.safetensors").expect(2, words)


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ("--weight-dtype float32", 12),
        ("--weight-dtype FP16 --no-master-weights", 10),
        ("--optimizer-dtype bf16", 10),
        ("--optimizer sgd", 6),
        ("--weight-dtype float32 --weights-only", 4),
    ],
)
def test_precision(options, width):
    assert datasize(f"--model llama3-8b {options}")["bytes_per_checkpoint"] == width * 8_030_261_248
    scaled = datasize(f"{options} --size 1GiB")["bytes_per_checkpoint"]
    assert scaled == pytest.approx(2**30, rel=0.05)
    hpcckpt(f"render --site slurm --division open {options}").expect(2, "a reduced llama3-8b")


def test_muon_has_one_moment_of_the_hidden_matrices():
    with_adam = 2 * 128_256 * 4096 + (2 * 32 + 1) * 4096
    assert (
        datasize("model=llama3-8b optimizer=muon")["bytes_per_checkpoint"]
        == 10 * 8_030_261_248 + 4 * with_adam
    )
    hpcckpt("render --site slurm --division open --optimizer muon").expect(2, "a reduced llama3-8b")


def test_a_git_lfs_pointer_is_named():
    Path("model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    hpcckpt("datasize --model model.safetensors").expect(2, "Git LFS")


@pytest.mark.parametrize("ocdbt", [True, False])
def test_an_orbax_checkpoint_is_taken_as_the_whole_state(ocdbt):
    from orbax.checkpoint import v1

    context = v1.Context()
    context.array.saving.use_ocdbt = ocdbt
    with context:
        v1.save(Path("step").absolute(), {"w": [np.zeros((6, 7), "f2")], "step": np.array(3, "i4")})
    assert datasize("--model step")["bytes_per_checkpoint"] == 6 * 7 * 2 + 4
    assert "made-up values in the shapes of" in hpcckpt("datasize --model step").out


@pytest.mark.starts_jobs
def test_every_engine_takes_every_dtype_and_odd_shapes_onto_other_ranks():
    kinds = [
        "BOOL",
        "U8",
        "I8",
        "I16",
        "I32",
        "I64",
        "F8_E4M3",
        "F8_E5M2",
        "F16",
        "BF16",
        "F32",
        "F64",
    ]
    tensors = {f"h.0.{kind}": (kind, [211, 67]) for kind in kinds}
    tensors |= {"scalar": ("F32", []), "one": ("I64", [1]), "mask": ("F32", [1, 1, 5, 7])}
    write_safetensors("odd.safetensors", tensors | {"empty": ("F32", [0, 4])})
    line = "--model odd.safetensors --weights-only --checkpoints 1 --read-ranks-per-node 3"
    assert datasize(line)["parameters"] == sum(math.prod(shape) for _, shape in tensors.values())
    report = hpcckpt(f"run {line} {ALL_ENGINES} --json").expect(0).json
    assert {result["read"]["verified"] for result in report["results"]} == {True}
