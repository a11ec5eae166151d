"""Trains tiny models with real MaxText, and records the arrays of the checkpoints that it wrote.

    tests/own-network .venv/bin/python -m tests.workload.maxtext_checkpoints MAXTEXT_PYTHON

It rewrites maxtext_checkpoints.json, which the suite holds hpcckpt's mapping against. It fails if
the tree that hpcckpt gets by asking that MaxText is not the one that was written.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hpcckpt.plan.build import draft_plan
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.request import gather
from hpcckpt.workload.orbax_checkpoints import arrays_in

RECORD = Path(__file__).with_suffix(".json")
DEVICES = 2
TINY = (
    "override_model_config=true base_emb_dim=24 base_mlp_dim=40 base_num_decoder_layers=3 "
    "base_num_query_heads=4 base_num_kv_heads=2 head_dim=8 vocab_size=56"
)
CASES = {
    "dense": "model_name=llama3-8b",
    "experts": "model_name=mixtral-8x7b base_moe_mlp_dim=40 megablox=false sparse_matmul=false",
    "unscanned": "model_name=qwen2.5-1.5b scan_layers=false opt_type=sgd weight_dtype=bfloat16",
    "muon": "model_name=qwen3-0.6b opt_type=muon",
    "adam_pax": "model_name=mistral-7b opt_type=adam_pax mu_dtype=bfloat16",
    "sharded optimizer": (
        "model_name=llama3-8b shard_optimizer_over_data=true "
        f"ici_data_parallelism={DEVICES} ici_fsdp_parallelism=1"
    ),
}
ON_CPUS = (
    "run_name=t hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic steps=1 "
    "attention=dot_product per_device_batch_size=1 max_target_length=16 sharding_tolerance=1 "
    "enable_tensorboard=false enable_goodput_recording=false monitor_goodput=false"
)


def words_of(case: str) -> list[str]:
    return f"{CASES[case]} {TINY} {ON_CPUS}".split()


def described(dtype: str, shape: tuple[int, ...], spans_replicas: bool) -> str:
    return f"{dtype}{list(shape)}{' over data' if spans_replicas else ''}"


def planned(case: str, python: str = "") -> dict[str, str]:
    """Each array's dtype and shape, by the name that Orbax gives it."""
    leaves = plan_of(case, python).write.leaves
    return {
        leaf.name.replace("/", "."): described(leaf.dtype, leaf.shape, leaf.spans_replicas)
        for leaf in leaves
    }


def plan_of(case: str, python: str = "") -> Plan:
    flags = {"nodes": "1", "ranks_per_node": str(DEVICES), "python": python}
    return draft_plan(gather(flags, words_of(case)))


def written(case: str, python: str) -> dict[str, str]:
    variables = {"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
    variables["JAX_NUM_CPU_DEVICES"] = str(DEVICES)
    with tempfile.TemporaryDirectory() as folder:
        places = [f"base_output_directory={folder}", f"jax_cache_dir={folder}/cache"]
        argv = [python, "-m", "maxtext.trainers.pre_train.train", *words_of(case), *places]
        subprocess.run(argv, env=os.environ | variables, check=True)
        return stored_in(Path(folder, "t/checkpoints/0/items"))


def stored_in(tree: Path) -> dict[str, str]:
    specs = {
        base64.urlsafe_b64decode(name).decode(): json.loads(sharding).get("partition_spec")
        for name, sharding in json.loads((tree / "_sharding").read_text()).items()
    }
    return {
        array.name: described(array.dtype, array.shape, "'data'" in str(specs.get(array.name)))
        for array in arrays_in(tree)
    }


def main(python: str) -> None:
    found = {case: written(case, python) for case in CASES}
    RECORD.write_text(json.dumps(found, indent=0, sort_keys=True) + "\n")
    for case in CASES:
        assert "The tree is MaxText's own." in plan_of(case, python).notes, case
        assert planned(case, python) == found[case], case


if __name__ == "__main__":
    main(sys.argv[1])
