"""What is particular to torch-dcp. The tests of every engine cover it too."""

import sys

import pytest

from tests.support import checkpoint_folder, hpcckpt, needs_torch, python_seeing, python_with, shell


@needs_torch
@pytest.mark.starts_jobs
def test_a_stock_reader_loads_what_replicas_and_threads_wrote_under_training():
    mesh = "--ranks-per-node 4 --replicas 2 --tensor-parallel 2 --read-ranks-per-node 4"
    line = f"tune --engine torch-dcp --sweep async_save=true,false --writer-threads 2 {mesh}"
    outcome = hpcckpt(
        f"{line} --size 2MiB --checkpoints 1 --train-step 10ms --keep --run-dir run --json"
    )
    background, synchronous = (result["write"] for result in outcome.expect(0).json["results"])
    assert background["blocking_seconds"] < background["seconds"] and background["step_trace"]
    assert synchronous["blocking_seconds"] == synchronous["seconds"]
    [checkpoint] = checkpoint_folder("run").glob("*/0-*/step-1")
    assert len(list(checkpoint.glob("*.distcp"))) == 4 * 2
    script = """
import sys, torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(sys.argv[1], "whole.pt")
state = torch.load("whole.pt")
assert state["params/embedding"].dtype == torch.bfloat16
print(sum(tensor.nbytes for tensor in state.values()))
"""
    result = outcome.json["results"][0]
    stored = result["bytes_per_checkpoint"] + result["padding_bytes"]
    assert int(shell(sys.executable, "-c", script, checkpoint).expect(0).out) == stored


def test_it_is_refused_without_pytorch_or_with_several_devices(tmp_path):
    (tmp_path / "without").mkdir()
    (tmp_path / "without/sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    line = "run --engine torch-dcp --size 1MiB"
    hpcckpt(f"{line} --python", python_seeing("without")).expect(2, 'pip install ".[torch]"')
    hpcckpt(f"{line} --devices-per-rank 2").expect(2, "one device a rank")


@needs_torch
@pytest.mark.starts_jobs
def test_an_error_in_a_writer_thread_fails_the_save():
    python = python_with("""
import threading, time
real = os.fsync
def fsync(descriptor):
    if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".distcp"):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(28, "No space left on device")
        time.sleep(0.5)  # So that the other thread gets a file.
    real(descriptor)
os.fsync = fsync
""")
    line = "run --engine torch-dcp --no-async-save --writer-threads 2 --ranks-per-node 1"
    outcome = hpcckpt(f"{line} --size 1MiB --json --python", python)
    message = outcome.expect(1).json["findings"][0]["message"]
    assert "a writer thread failed" in message and "No space left on device" in message
    assert outcome.json["results"][0]["write"]["gib_per_s"] is None


@needs_torch
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_synchronous_save_takes_no_stream_on_a_gpu(monkeypatch, tmp_path):
    import torch

    from hpcckpt.engines.torch_dcp.run import _Writer, dcp

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: pytest.fail("it took a stream"))
    writer = _Writer(tmp_path / "saved", 1, lambda _: None)
    dcp.save({"weights": torch.ones(100)}, storage_writer=writer)
    assert writer.nbytes >= 400
