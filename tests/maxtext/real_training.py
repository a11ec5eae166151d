"""Real MaxText under the launcher. `make maxtext` runs these; `make test` does not collect them."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from maxtext.input_pipeline.protos import example_pb2

from tests.maxtext.on_cpus import ENVIRONMENT, command

STEPS = 7  # With checkpoints at 0, 2, 4 and 6.
# The first process writes this file while the arrays are being written, and before the commit.
DIES_IN_THE_SAVE_OF_STEP_4 = """
import os, re, signal, sys

def die(event, args):
    if event == "open" and re.search(r"/checkpoints/4[./].*_hpcckpt_catalogue", str(args[0])):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
"""


def train(folder: Path, processes: int = 1, *, launcher: bool, is_killed: bool = False, **keys):
    """Gives the loss of each step that this run took."""
    folder.mkdir(exist_ok=True)
    environment = dict(ENVIRONMENT)
    settings = {"steps": STEPS, "checkpoint_period": 2, "learning_rate": 0.01} | keys
    # NumPy imports pytest if it can, and MaxText then runs each process on its own.
    (folder / "pytest.py").write_text("raise ModuleNotFoundError")
    (folder / "sitecustomize.py").write_text(DIES_IN_THE_SAVE_OF_STEP_4 if is_killed else "")
    paths = [str(folder), *filter(None, [os.getenv("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    if processes > 1:  # Two devices in each, so that arrays are both sharded and replicated.
        settings |= {"skip_jax_distributed_system": False, "ici_data_parallelism": processes}
        environment |= {
            "JAX_NUM_CPU_DEVICES": "2",
            # Only the first process would find its programs there, and Gloo waits only 30 s.
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",
            "JAX_COORDINATOR_ADDRESS": "127.0.0.1",
            "JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:1234",  # MaxText fixes the port.
            "JAX_PROCESS_COUNT": str(processes),
            "PROCESSES_IN_JOB": str(processes),
            "JOB_INDEX": "0",
        }
    metrics = folder / "metrics-0"
    metrics.write_text("")
    started = []
    try:
        for rank in range(processes):
            words = command(folder, launcher, metrics_file=folder / f"metrics-{rank}", **settings)
            own = environment | {"JOB_COMPLETION_INDEX": str(rank)}
            with (folder / f"log-{rank}").open("w") as log:
                started.append(subprocess.Popen(words, env=own, stdout=log, stderr=log))
        for rank, process in enumerate(started[:1] if is_killed else started):
            code = process.wait(timeout=600)
            said = (folder / f"log-{rank}").read_text()
            assert code == (-signal.SIGKILL if is_killed else 0), said[-3000:]
            assert said.count("hpcckpt.direct is on") == launcher
            assert "hpcckpt.direct leaves the writing" not in said
    finally:
        for process in started:
            process.kill()
            process.wait()
    rows = map(json.loads, metrics.read_text().splitlines())
    return {int(row["step"]): row["learning/loss"] for row in rows}


def checkpoint(folder: Path, step: int) -> Path:
    return folder / "run/checkpoints" / str(step)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_killed_during_a_save_resumes_with_the_same_losses(tmp_path, processes):
    plain, direct = tmp_path / "plain", tmp_path / "direct"
    unbroken = train(plain, processes, launcher=False)
    assert len(set(unbroken.values())) == STEPS

    def losses_after(saved: int):
        return {step: loss for step, loss in unbroken.items() if step > saved}

    train(direct, processes, launcher=True, is_killed=True)
    assert not checkpoint(direct, 4).exists()
    assert list(checkpoint(direct, 4).parent.glob("4.*tmp*"))
    assert train(direct, processes, launcher=True) == losses_after(2)
    assert len(list(checkpoint(direct, 4).glob("items/ocdbt.process_direct*"))) == processes

    # Each resumes from what the other wrote.
    for folder, launcher in ((direct, False), (plain, True)):
        shutil.rmtree(checkpoint(folder, 6))
        assert train(folder, processes, launcher=launcher) == losses_after(4)


def test_grain_resumes_where_it_was_in_the_data(tmp_path):
    """Its iterator is saved beside the arrays, by a handler of MaxText's own."""
    data = ArrayRecordWriter(str(tmp_path / "tokens.array_record"), "group_size:1")
    for row in range(64):
        example = example_pb2.Example()
        example.features.feature["text"].int64_list.value.extend(range(1 + row, 17 + row))
        data.write(example.SerializeToString())
    data.close()
    keys = {
        "dataset_type": "grain",
        "grain_train_files": tmp_path / "tokens.array_record",
        "grain_worker_count": 0,
        "tokenize_train_data": False,
    }
    unbroken = train(tmp_path / "direct", launcher=True, **keys)
    assert list(checkpoint(tmp_path / "direct", 4).glob("iter/*.json"))
    for launcher in (True, False):
        shutil.rmtree(checkpoint(tmp_path / "direct", 6))
        resumed = train(tmp_path / "direct", launcher=launcher, **keys)
        assert resumed == {step: unbroken[step] for step in (5, 6)}


def test_a_new_run_starts_from_the_weights_alone(tmp_path):
    """It takes the partial restore that MaxText asks Orbax for."""
    first = train(tmp_path / "first", launcher=True)
    weights = checkpoint(tmp_path / "first", 4) / "items"
    second = train(tmp_path / "second", launcher=True, load_parameters_path=weights, steps=1)
    assert second == {0: first[5]}  # The synthetic batch is always the same.


def test_an_option_that_needs_stock_orbax_is_named(tmp_path):
    words = command(tmp_path / "out", launcher=True, steps=1, checkpoint_storage_use_zarr3=False)
    said = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True, check=True).stderr
    assert "hpcckpt.direct is off because of checkpoint_storage_use_zarr3=false" in said
    assert list(checkpoint(tmp_path / "out", 0).glob("items/ocdbt.process_0"))
    assert not list(checkpoint(tmp_path / "out", 0).glob("items/ocdbt.process_direct*"))
