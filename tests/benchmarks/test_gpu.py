"""The benchmark's part for a GPU, with JAX's CPU backend in that GPU's place."""

import importlib.metadata
import os
import re
import sys
from pathlib import Path

import pytest

from benchmarks import gpu
from benchmarks.runs import Workload
from hpcckpt.text import MIB
from tests.support import ROOT, python_with, shell

AS_ON_A_GPU = """
import jax
from hpcckpt.direct import devices
from hpcckpt.engines.jax_common import runtime
start = runtime.start
def start_on_the_cpu(ranks, setup):
    assert (setup.on_gpus, setup.gpu_backend) == (True, "rocm")
    start(ranks, setup._replace(on_gpus=False))
    return "gpu: made up"
runtime.start, devices.has_own_memory = start_on_the_cpu, lambda device: True
jax.Device.memory_stats = lambda device: {"peak_bytes_in_use": (7 if PHASE == "read" else 5) << 20}
"""


def tables_in(output):
    """Of each, the rows by their engine, and the cells by their column."""
    for block in output.split("\n\n"):
        if block.startswith("|"):
            header, _, *rows = (line.strip("| ").split(" | ") for line in block.splitlines())
            yield {row[0].strip("`"): dict(zip(header, row, strict=True)) for row in rows}


@pytest.mark.starts_jobs
def test_it_rehearses_trains_verifies_and_holds_memory_against_the_estimate(monkeypatch):
    site = python_with(AS_ON_A_GPU).parent
    jaxlib = importlib.metadata.version("jaxlib")
    (plugin := site / f"jax_rocm7_plugin-{jaxlib}.dist-info").mkdir()
    (plugin / "METADATA").write_text(f"Version: {jaxlib}")
    monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{ROOT}")

    workload = Workload(Path.cwd(), 4 * MIB, False)
    run = gpu.run_engine(workload, 1, "rocm", "orbax-direct", ["train_step=10ms"])
    output = "\n\n".join(gpu.tables([run], [run]))
    rates, training, memory = (table["orbax-direct"] for table in tables_in(output))
    assert "gpu: made up" in output and rates["State on"] == "GPU"
    assert rates["Verified"] == training["Verified"] == "yes"
    assert float(rates["First save s"]) > 0 < float(rates["First restore s"])
    assert float(training["Training lost s"].split()[0]) >= float(training["Blocked s"])
    assert memory["Device peak"] == "7 MiB"
    assert float(memory["Device estimate"].removesuffix(" MiB")) == pytest.approx(4, rel=0.1)
    assert not Path("run").exists()


def test_a_run_that_fails_is_named_and_stops_no_other(capsys):
    assert not gpu.show(Workload(Path.cwd(), 2**50, False), 1, "cpu", ["raw", "orbax"])
    output = capsys.readouterr().out
    assert re.findall(r"FAILED, (.*?):", output) == ["raw", "orbax", "orbax train_step=100ms"]
    assert "of memory" in output and not list(tables_in(output))


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_exits_2():
    without = os.environ | {"JAX_PLATFORMS": "cpu"}
    outcome = shell(sys.executable, "-m", "benchmarks", "--only", "gpu", cwd=ROOT, env=without)
    assert not outcome.expect(2, "no GPU").out
