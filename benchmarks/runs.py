"""Runs hpcckpt on two ranks, fsynced and cold, and reads each checkpoint's figures."""

import json
import math
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import HPCCKPT, output_of
from hpcckpt.text import GIB

PHASES = ("write", "read")
_LARGE = 4 * GIB


class Workload(NamedTuple):
    scratch: Path
    size: int
    has_many_leaves: bool

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE

    @property
    def words(self) -> list[str]:
        words = [*self.state_words, "require_cold=true"]
        if self.is_large:  # Unlimited, stock Orbax would need over twice that in memory.
            words.append(f"bytes_in_flight={self.size // 10}")
        return words

    @property
    def state_words(self) -> list[str]:
        words = [f"size={self.size}"]
        if self.has_many_leaves:
            words += ["stacked=false", f"model={self._deep_model()}"]
        return words

    def _deep_model(self) -> Path:
        """A Llama of about this size with 30 layers, which unstacked is over 1,000 leaves."""
        layers, bytes_per_parameter = 30, 14
        hidden = round(math.sqrt(self.size / bytes_per_parameter / (13 * layers + 8)) / 16) * 16
        config = {
            "model_type": "llama",
            "hidden_size": hidden,
            "intermediate_size": 3 * hidden,
            "num_attention_heads": 1,
            "num_hidden_layers": layers,
            "vocab_size": 4 * hidden,
        }
        (self.scratch / "config.json").write_text(json.dumps(config))
        return self.scratch / "config.json"


class Timed(NamedTuple):
    """One save or restore."""

    variant: str
    phase: str
    gib_per_s: float
    cpu_seconds_per_gib: float
    peak_memory: int  # Of a rank, so far.


def timed_steps(workload: Workload, *words: str, patch: str = "") -> list[Timed]:
    """Of `hpcckpt WORDS`, in the order of the checkpoints."""
    run, verb, options = workload.scratch / "run", words[0], [*workload.words, *words[1:]]
    path = filter(None, [str(Path(__file__).with_name("patches")), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "BENCHMARK_PATCH": patch}
    environment["BENCHMARK_READS"] = str(workload.scratch / "reads")
    output_of(*HPCCKPT, verb, *options, "--run-dir", run, env=environment)
    variants = json.loads((run / "plan.json").read_text())["variants"]
    found = []
    for phase in PHASES:
        [record] = run.glob(f"invocations/*-{phase}/metadata.json")
        for step in json.loads(record.read_text())["steps"]:
            gib, name = step["logical_bytes"] / GIB, variants[step["variant"]]["name"]
            figures = gib / step["seconds"], step["cpu_seconds"] / gib, step["peak_rank_memory"]
            found.append(Timed(name, phase, *figures))
    clear(run)
    return found


def clear(folder: Path) -> None:
    shutil.rmtree(folder)
    os.sync()
