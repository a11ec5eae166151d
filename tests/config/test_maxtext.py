"""MaxText's YAML files and command lines. The files here are small ones of the same form."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import hpcckpt
from tests.workload import maxtext_checkpoints

BASE = """
model_name: "default"  # A comment.
steps: 150_001
checkpoint_period: 10_000
max_num_checkpoints_to_keep: None
weight_dtype: "float32"
mu_dtype: ""
opt_type: "adamw"
scan_layers: true
async_checkpointing: true
base_output_directory: ""
hardware: 'tpu'
dcn_data_parallelism: -1
ici_fsdp_parallelism: -1
mlp_activations: ["silu", "linear"]
logical_axis_rules: [['embed', ['fsdp', 'sequence']], ['heads', ['tensor']]]
lora:
  enable_lora: false
a_key_of_a_newer_maxtext: 1.0e-5
"""
TINY = """
decoder_block: "qwen3_moe"
base_emb_dim: 64
base_moe_mlp_dim: 32
base_num_decoder_layers: 2
base_num_query_heads: 4
base_num_kv_heads: 2
head_dim: 16
vocab_size: 1_000
num_experts: 4
use_qk_norm: true
"""
TINY_PARAMETERS = 2 * 1000 * 64 + 64 + 2 * (64 * 16 * 12 + 2 * 64 + 2 * 16 + 4 * 64 * (3 * 32 + 1))


@pytest.fixture
def configs():
    files = {
        "base.yml": BASE,
        "models/tiny.yml": TINY,
        "models/gemma2-9b.yml": "decoder_block: gemma2",
        "gpu/run.yml": "base_config: base.yml\nmodel_name: tiny\nhardware: gpu\nsteps: 20_000",
    }
    for name, content in files.items():
        Path("configs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("configs", name).write_text(content)


def settings(line):
    return hpcckpt(f"configview --json --site slurm {line}").expect(0).json["settings"]


def sizes(line):
    return hpcckpt(f"datasize --json {line}").expect(0).json


def state_bytes(line):
    """Without the counters and the random number generators, which take under 4 KiB."""
    return pytest.approx(sizes(line)["bytes_per_checkpoint"], abs=4096)


def test_a_command_line_as_it_is_typed():
    line = (
        "model_name=llama3-8b base_output_directory=out weight_dtype=float32 checkpoint_period=100"
    )
    line += " steps=1000 run_name=a per_device_batch_size=4 max_num_checkpoints_to_keep=None"
    found = settings(line)
    assert (found["checkpoints"], found["keep_last"]) == (10, 0)
    assert found["checkpoint_folder"] == str(Path("out").absolute())
    assert state_bytes(line) == 12 * 8_030_261_248
    assert hpcckpt(f"datasize {line}").err.count("per_device_batch_size") == 1


def test_our_own_words_keep_their_meaning():
    found = settings("steps=7 scan_layers=False max_num_checkpoints_to_keep=None")
    assert (found["checkpoints"], found["master_weights"], found["stacked"]) == (7, True, False)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama2-7b", 6_738_415_616),
        ("llama3.1-70b", 70_553_706_496),
        ("mistral-7b", 7_241_732_096),
        ("mixtral-8x7b", 46_702_792_704),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen3-0.6b", 596_049_920),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("qwen3-235b-a22b", 235_093_634_560),
    ],
)
def test_published_parameter_counts(name, parameters):
    assert sizes(f"model_name={name}")["parameters"] == parameters


@pytest.mark.parametrize(
    ("words", "width"),
    [("", 12), ("weight_dtype=bfloat16", 6), ("mu_dtype=bfloat16", 10), ("opt_type=sgd", 4)],
)
@pytest.mark.parametrize("file", ["--config configs/gpu/run.yml", "configs/gpu/run.yml"])
def test_a_file_follows_base_config_and_model_name(configs, file, words, width):
    found = sizes(f"{file} {words}")
    assert found["parameters"] == TINY_PARAMETERS
    assert found["bytes_per_checkpoint"] // TINY_PARAMETERS == width


@pytest.mark.starts_jobs
def test_a_state_sharded_over_replicas_runs_and_its_report_repeats_it_without_the_files(configs):
    words = (
        "configs/gpu/run.yml base_output_directory=out shard_optimizer_over_data=true "
        "ici_data_parallelism=2 --read-ranks-per-node 4 --engine raw --platform cpu"
    )
    found = sizes(words)
    assert found["bytes_per_rank"] < 0.51 * found["bytes_per_checkpoint"]
    report = hpcckpt(f"submit {words} --json").expect(0).json
    read = report["results"][0]["read"]
    assert read["verified"] and len(read["seconds"]) == 3
    assert not any("has no effect" in note for note in report["notes"])
    again = hpcckpt("datasize --json", *shlex.split(report["command"])[2:]).expect(0).json
    assert again["bytes_per_checkpoint"] == report["results"][0]["bytes_per_checkpoint"]


@pytest.mark.parametrize(
    ("words", "replicas", "tensor"),
    [
        ("", 4, 1),  # On GPUs each node is a slice, and by default a replica.
        ("dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_tensor_parallelism=2", 1, 2),
        ("hardware=tpu", 1, 1),
        ("hardware=tpu ici_data_parallelism=-1 ici_fsdp_parallelism=2", 8, 1),
        ("--replicas 2", 2, 1),
        ("num_slices=2", 2, 1),
        ("hardware=tpu num_slices=4", 4, 1),
        ("hardware=tpu compile_topology_num_slices=2", 2, 1),
        ("hardware=tpu ici_context_autoregressive_parallelism=2", 2, 1),
        ("logical_axis_rules=[[norm,fsdp],[activation_embed,[]]]", 4, 1),
        ("logical_axis_rules=[[mlp,[]],[embed,[fsdp]]]", 4, 1),  # The tensor axis has size 1.
    ],
)
def test_the_parallelism(configs, words, replicas, tensor):
    found = settings(f"configs/gpu/run.yml --nodes 4 {words}")
    assert (found["replicas"], found["tensor_parallel"]) == (replicas, tensor)


def test_rules_that_copy_the_weights_are_refused_and_the_cure_works(configs):
    rules = "logical_axis_rules: [[embed, fsdp], [embed_attn, [fsdp]], [embed_vocab, [%s]]]"
    Path("mine.yml").write_text(rules % "fsdp")
    line = "datasize mine.yml --nodes 1 --ranks-per-node 4"
    hpcckpt(line).expect(0)
    hpcckpt(f"{line} ici_tensor_parallelism=2").expect(2, "embed by mlp along tensor")
    Path("mine.yml").write_text(rules % "")
    hpcckpt(line).expect(2, "embed_vocab by vocab along fsdp", "'logical_axis_rules=[]'")
    hpcckpt(f"{line} logical_axis_rules=[]").expect(0)
    hpcckpt(f"{line} logical_axis_rules=[[embed_vocab,fsdp]]").expect(0)


def test_rules_replace_the_earlier_ones_only_where_their_own_source_says_so():
    rules = "logical_axis_rules=[[norm,fsdp]]"
    Path("mine.yml").write_text("override_logical_axis_rules: true")
    hpcckpt(f"datasize mine.yml {rules}").expect(0)
    hpcckpt(f"datasize mine.yml {rules} override_logical_axis_rules=true").expect(2, "along fsdp")


def test_a_models_base_config_does_not_undo_the_runs_file(configs):
    Path("configs/models/tiny.yml").write_text(f"base_config: base.yml{TINY}")
    found = settings("configs/gpu/run.yml")
    assert (found["platform"], found["checkpoints"]) == ("gpu", 3)


def test_a_students_nested_keys_count():
    Path("mine.yml").write_text(
        "student_overrides:\n  model_name: llama3-8b\n  mlp_activations: [silu, linear]\n"
        "  lora: {enable_lora: true, lora_rank: 16}"
    )
    assert sizes("mine.yml")["parameters"] == 41_943_040


def test_a_key_that_is_turned_off_is_not_refused():
    Path("mine.yml").write_text(
        "custom_mesh_and_rule: ep-as-dp\nparameter_memory_host_offload: true"
    )
    cures = "custom_mesh_and_rule=\"''\" parameter_memory_host_offload=False dropout_rate=0.0"
    assert sizes(f"mine.yml model_name=llama3-8b {cures}")["parameters"] == 8_030_261_248


def test_a_real_runs_steps_are_cut_short_and_it_says_so(configs):
    line = "configs/base.yml checkpoint_period=100"
    assert settings(line)["checkpoints"] == 10
    hpcckpt(f"render --site slurm {line}").expect(0, "would save 1,501 times", "--checkpoints")
    assert "would save" not in hpcckpt(f"render --site slurm {line} --checkpoints 20").text


def test_the_note_on_steps_gives_the_runs_own_number():
    Path("mine.yml").write_text("checkpoints: 2")
    hpcckpt("datasize mine.yml").expect(0, "This run saves 2 times")


def test_another_decoder_block_needs_its_config(configs):
    hpcckpt("datasize configs/base.yml model_name=gemma2-9b").expect(2, "'gemma2'", "config.json")
    hpcckpt("datasize model_name=gemma2-9b").expect(2, "config.json")
    hpcckpt("datasize model_name=llama3-8b mtp_num_layers=1").expect(2, "mtp_num_layers")
    found = sizes("configs/base.yml model_name=gemma2-9b --model llama3-8b")
    assert found["bytes_per_checkpoint"] == 12 * 8_030_261_248


def test_a_misspelt_key_is_refused_with_no_far_fetched_hint(configs):
    hpcckpt("datasize checkpoint_peroid=5").expect(2, "Did you mean 'checkpoint_period'")
    assert "Did you mean" not in hpcckpt("datasize colour_of_sky=5").expect(2, "unknown key").text
    Path("mine.yml").write_text("base_config: configs/base.yml\nweight_dtpye: bfloat16")
    hpcckpt("datasize mine.yml").expect(2, "mine.yml", "Did you mean 'weight_dtype'")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_it_is_saved_with_our_own_keys_and_no_base_beside_it(encoding):
    lines = ["base_config: base.yml", "Model_Name: 'Llama3-8B'", "walltime: 01:30:00", "label: no"]
    Path("mine.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    found = settings("--config mine.yaml")
    assert (found["model"], found["walltime"], found["label"]) == ("maxtext:llama3-8b", 5400, "no")


BOMB = "a: &a0 [x, x]\n" + "".join(f"a{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("steps:10", "a space after the colon"),
        ("steps: [1", "not YAML"),
        ("# steps: 1", "holds no settings"),
        ("steps: 1\nsteps: 2", "given twice"),
        ("steps: many", "mine.yml: steps: 'many' is not a whole number"),
        ("base_config: mine.yml", "a loop"),
        ("base_config: other.yml", "other.yml is not beside"),
        ("base_output_directory: gs://bucket/run", "is a URL"),
        ("dcn_fsdp_parallelism: -1", "are both -1"),
        ("steps: !!python/object/apply:os.mkdir [made]", "not a whole number"),
        (BOMB, "over 20,000 keys and values"),
        ("steps:\n" + "- " * 1000, "nested too deeply"),
        (json.dumps({"weight_dtype": "float"}), "unknown dtype"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file(content, words):
    Path("mine.yml").write_text(content)
    hpcckpt("render --config mine.yml").expect(2, words)
    assert [path.name for path in Path().iterdir()] == ["mine.yml"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mine.toml", 'checkpoints = 3\ncheckpoint_folder = "old"\nstacked = true\nkeep = true'),
        ("mine.yml", "checkpoints: 3\ncheckpoint_folder: old\nstacked: true\nkeep: true"),
    ],
)
def test_a_word_wins_over_a_file_that_has_our_name_for_it(name, content):
    Path(name).write_text(content)
    words = "steps=500 checkpoint_period=100 base_output_directory=new scan_layers=false"
    found = settings(f"--config {name} {words}")
    assert (found["checkpoints"], found["stacked"], found["keep"]) == (6, False, True)
    assert found["checkpoint_folder"].endswith("/new")


@pytest.mark.parametrize("hardware", ["gpu", "GPU", "gpu_multiprocess"])
def test_hardware_as_a_word_means_gpus_and_makes_each_node_a_replica(hardware):
    found = settings(f"--nodes 4 model_name=llama3-8b hardware={hardware}")
    assert (found["replicas"], found["platform"]) == (4, "gpu")


@pytest.mark.parametrize("case", maxtext_checkpoints.CASES)
def test_the_mapping_gives_the_arrays_that_maxtext_wrote(case):
    written = json.loads(maxtext_checkpoints.RECORD.read_text())[case]
    assert maxtext_checkpoints.planned(case) == written


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("steps=30 checkpoint_period=10", "checkpoints", 4),
        ("steps=31 checkpoint_period=10", "checkpoints", 4),
        ("steps=3e1 checkpoint_period=10 save_checkpoint_on_start=false", "checkpoints", 3),
        ("steps=30 checkpoint_period=10 save_checkpoint_on_completion=false", "checkpoints", 3),
        ("run_name=a checkpoint_storage_pytree_chunk_size_bytes=None", "chunk_size", 0),
        ("model_name=llama3.1-8b-Instruct", "model", "maxtext:llama3.1-8b"),
        ("src/maxtext/configs/base.yml", "model", "maxtext:default"),
        ("model_name=qwen3-4b student_overrides.model_name=qwen3-8b", "model", "maxtext:qwen3-8b"),
        ("model_name=qwen3-4b generation_configs.greedy=x", "model", "maxtext:qwen3-4b"),
        ("standalone_checkpointer_per_step_interval=1.0", "per_step_interval", 1),
        ("ici_data_parallelism=2", "replica_parallel", True),
        ("ici_data_parallelism=2 --no-replica-parallel", "replica_parallel", False),
    ],
)
def test_a_key_is_read_as_maxtext_reads_it(words, name, value):
    assert settings(words)[name] == value


def test_the_variables_that_maxtext_heeds(monkeypatch):
    monkeypatch.setenv("M_WEIGHT_DTYPE", "bfloat16")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    assert state_bytes("model_name=llama3-8b") == 6 * 8_030_261_248
    assert not settings("ici_data_parallelism=2")["replica_parallel"]
    hpcckpt("datasize model_name=llama3-8b weight_dtype=float32").expect(2, "M_WEIGHT_DTYPE")
    monkeypatch.setenv("M_MODEL_NAME", "llama3-70b")
    assert settings("base_emb_dim=2048")["model"] == "maxtext:default"


def test_an_edited_file_of_a_published_model_counts(configs):
    Path("configs/models/llama3-8b.yml").write_text("decoder_block: llama2\nfused_mlp: true")
    hpcckpt("datasize configs/base.yml model_name=llama3-8b").expect(2, "fused_mlp=true")


def test_base_ymls_keys_for_the_standalone_checkpointer_shape_no_training_run():
    Path("base.yml").write_text("standalone_checkpointer_enable_restore_in_loop: true")
    assert not settings("base.yml")["restore_in_loop"]


def test_lora_saves_only_the_adapters():
    Path("sft.yml").write_text(
        "model_name: llama3-8b\nlora:\n  enable_lora: false\n  lora_rank: 16"
    )
    assert sizes("sft.yml lora.enable_lora=True")["parameters"] == 41_943_040


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--model maxtext:llama3-8b,opt_type=sgd", "opt_type is no part of a model's name"),
        ("hardware=gpus", "unknown hardware"),
        ("lora.enable_lroa=true", "Did you mean 'enable_lora'"),
        ("lora.enable_lora=true", "lora.lora_rank"),
        ("fused_qkv=true", "fused_qkv=true"),
        ("trainable_parameters_mask=[mlp]", "trainable_parameters_mask=[mlp]"),
        ("enable_diloco=true", "enable_diloco=true"),
        ("ici_pipeline_parallelism=2", "ici_pipeline_parallelism=2"),
        ("enable_emergency_checkpoint=true", "with enable_emergency_checkpoint"),
        ("enable_continuous_checkpointing=true", "Add enable_continuous_checkpointing=false"),
        ("optimizer_memory_host_offload=true", "Add optimizer_memory_host_offload=false"),
        ("custom_mesh_and_rule=ep-as-dp", "Add custom_mesh_and_rule=\"''\""),
        ("use_2d_fsdp_sharding=true", "Add use_2d_fsdp_sharding=false"),
        ("logical_axis_rules=[embed]", "must be a list such as"),
        ("dropout_rate=0.1", "dropout_rate=0.1"),
        ("padded_base_moe_mlp_dim=1024", "padded_base_moe_mlp_dim=1024"),
        ("weight_dtype=float8_e4m3fn", "weight_dtype=float8_e4m3fn"),
        ("src/maxtext/configs/post_train/sft.yml", "MaxText is not installed"),
    ],
)
def test_what_cannot_be_planned_is_refused_by_name(words, named):
    hpcckpt(f"datasize model_name=llama3-8b {words}").expect(2, named)


@pytest.fixture
def python_with_maxtext(configs):
    """Stands in for an interpreter whose MaxText has these configs. It notes what it was asked."""
    Path("python").write_text(
        f"""#!{sys.executable} -S
import json, os, sys
if "find_spec" in sys.argv[2]:
    print(os.path.abspath("__init__.py"))
else:
    open("asked", "w").write(" ".join(sys.argv[3:]))
    print(json.dumps({{"params/params/w": ["float32", [8, 16]], "step": ["int32", []]}}))
"""
    )
    Path("python").chmod(0o755)
    return Path("python").absolute()


@pytest.mark.parametrize("way", ["--python {}", "python={}", "--site mine.toml"])
def test_an_installed_maxtext_gives_its_files_and_its_tree(way, python_with_maxtext):
    Path("mine.toml").write_text(f'extends = "local"\npython = "{python_with_maxtext}"')
    words = "src/maxtext/configs/gpu/run.yml model_name=gemma2-9b q_lora_rank=4 hf_access_token=abc"
    found = sizes(f"{words} {way.format(python_with_maxtext)}")
    assert (found["parameters"], found["bytes_per_checkpoint"]) == (128, 516)
    asked = Path("asked").read_text()
    assert "model_name=gemma2-9b" in asked and "q_lora_rank=4" in asked and "=abc" not in asked


def test_maxtext_is_told_how_the_users_model_file_differs_from_its_own(python_with_maxtext):
    packaged = "decoder_block: gemma2\nopt_type: adam_pax\nhead_dim: 256\n"
    Path("configs/models/gemma2-9b.yml").write_text(f"{packaged}q_lora_rank: 4")
    Path("mine/models").mkdir(parents=True)
    Path("mine/models/gemma2-9b.yml").write_text(f"{packaged}q_lora_rank: 8\nbase_emb_dim: 64")
    Path("mine/run.yml").write_text(f"model_name: gemma2-9b\npython: {python_with_maxtext}")
    sizes("mine/run.yml")
    asked = Path("asked").read_text().split()
    assert {"q_lora_rank=8", "base_emb_dim=64", "opt_type=adam_pax"} <= set(asked)
    assert "head_dim=256" not in asked
