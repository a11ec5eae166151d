"""Asks the MaxText that the jobs' interpreter has, in a subprocess, for its files and arrays."""

import functools
import json
import os
import tempfile
from pathlib import Path

from hpcckpt.commands import call
from hpcckpt.errors import InputError
from hpcckpt.parsing.parsers import python_command
from hpcckpt.workload.tensors import Tensor

_TIMEOUT = 600.0  # Its imports alone can take minutes on a shared file system.
_FIND = "import importlib.util as u; print(getattr(u.find_spec('maxtext'), 'origin', '') or '')"
# So that it calls no cloud service, waits for no other process and takes no GPU.
_OFFLINE = {"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
_FEW_THREADS = {"JAX_NUM_CPU_DEVICES": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_ON_ONE_CPU = (
    *("run_name=shapes", "hardware=cpu", "skip_jax_distributed_system=true", "log_config=false"),
    *("attention=dot_product", "dataset_type=synthetic", "override_model_config=true"),
)


@functools.cache
def package_folder(python: str) -> Path | None:
    """None if that interpreter has no MaxText, or does not run on this node."""
    reply = call(*python_command(python), "-c", _FIND)
    file = Path(reply.out.rstrip("\n").rpartition("\n")[2])
    return file.parent if reply.ok and file.name == "__init__.py" else None


@functools.cache
def saved_arrays(python: str, *words: str) -> list[Tensor]:
    """The arrays of the checkpoint that MaxText saves with these KEY=VALUE words."""
    # The script is passed as text, since an interpreter in a container may not see this file.
    script = Path(__file__).with_name("print_tree.py").read_text()
    # The words hold the M_ variables already, and MaxText refuses a key that comes twice.
    own = {k: v for k, v in os.environ.items() if not k.startswith("M_") and k != "XLA_FLAGS"}
    with tempfile.TemporaryDirectory() as folder:
        places = (f"base_output_directory={folder}", f"jax_cache_dir={folder}")
        argv = (*python_command(python), "-c", script, *words, *_ON_ONE_CPU, *places)
        reply = call(*argv, env=own | _OFFLINE | _FEW_THREADS, timeout=_TIMEOUT)
    if not reply.ok:
        # Pydantic appends its input.
        reason = reply.last_error_line.partition(" [type=")[0][:400].rstrip(".")
        raise InputError(f"MaxText could not give its tree: {reason}.")
    arrays = json.loads(reply.out.splitlines()[-1])
    return [Tensor(name, tuple(shape), dtype) for name, (dtype, shape) in arrays.items()]
