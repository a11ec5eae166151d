"""The command line and environment of a small MaxText run that calls no cloud service."""

import os
import sys
from pathlib import Path

from hpcckpt.config.maxtext.command import TRAINER

ENVIRONMENT = os.environ | {
    "DECOUPLE_GCLOUD": "TRUE",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
}
_SETTINGS = {
    "run_name": "run",
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "dataset_type": "synthetic",
    "attention": "dot_product",
    "enable_tensorboard": False,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "base_emb_dim": 8,
    "base_mlp_dim": 32,
    "base_num_decoder_layers": 2,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "vocab_size": 256,
    "per_device_batch_size": 1,
    "max_target_length": 16,
}


def command(folder: Path, launcher: bool, **settings: object) -> list[str]:
    places = {"base_output_directory": folder, "jax_cache_dir": folder.parent / "compiled"}
    words = [f"{key}={value}" for key, value in (_SETTINGS | places | settings).items()]
    return [sys.executable, "-m", *["hpcckpt.maxtext"] * launcher, TRAINER, *words]
