"""A rank's peak memory. It never falls within a job, so each engine has a run of its own."""

import json

from benchmarks.figures import HPCCKPT, output_of, row
from benchmarks.runs import Workload, timed_steps
from hpcckpt.text import MIB

_LIMIT, _BEYOND_THE_LIMIT = 128 * MIB, 600 * MIB


def peaks(workload: Workload, rounds: int) -> list[list[str]]:
    """One round is enough, since a peak hardly varies."""
    rows = []
    for engine in ("raw", "orbax-direct", "orbax", "torch-dcp", "hdf5"):
        expected = _datasize(workload, engine)["memory_bytes_per_rank"]
        share = expected / _peak(workload, f"engine={engine}")
        rows.append(row(f"datasize / peak memory, {engine}", [share], 0.75, 1.25))
    limited = _peak(workload, "engine=orbax-direct", f"bytes_in_flight={_LIMIT}", on_gpus=True)
    beyond = limited - _datasize(workload, "orbax-direct")["bytes_per_rank"]
    name = f"MiB beyond the state, orbax-direct as on GPUs, limit {_LIMIT // MIB} MiB"
    return [*rows, row(name, [beyond / MIB], most=(_LIMIT + _BEYOND_THE_LIMIT) / MIB)]


def _datasize(workload: Workload, engine: str) -> dict[str, int]:
    return json.loads(
        output_of(*HPCCKPT, "datasize", *workload.words, "--json", f"engine={engine}")
    )


def _peak(workload: Workload, *words: str, on_gpus: bool = False) -> int:
    patch = "as on GPUs" if on_gpus else ""
    steps = timed_steps(workload, "run", "checkpoints=1", *words, patch=patch)
    return max(step.peak_memory for step in steps)
