"""What is particular to torch-dcp. The tests of every engine cover it too."""

import pytest

from hpcckpt.records.rundir import RunDir
from hpcckpt.storage.boxes import whole, within
from hpcckpt.workload import state, values
from tests.support import (
    checkpoint_folder,
    hpcckpt,
    launch,
    needs_torch,
    python_seeing,
    python_with,
    records,
    rendered,
)


@needs_torch
@pytest.mark.starts_jobs
def test_a_stock_reader_loads_what_replicas_and_threads_wrote_under_training():
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    mesh = "--ranks-per-node 4 --replicas 2 --tensor-parallel 2"
    line = f"--engine torch-dcp --writer-threads 2 {mesh} --size 2MiB --weights-only"
    run = rendered(f"{line} --checkpoints 1 --train-step 10ms")
    launch(run, "write").expect(0)
    [step] = records(run)[0]["steps"]
    assert step["blocking_seconds"] < step["seconds"] and step["training"]["trace"]
    [checkpoint] = checkpoint_folder(run).glob("*/*/step-1")
    assert len(list(checkpoint.glob("*.distcp"))) == 4 * 2

    dcp_to_torch_save(checkpoint, "whole.pt")
    tensors, plan = torch.load("whole.pt"), RunDir.open(run).plan
    seed = values.seed_of(plan.run_id, "001-write", 0, 1)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    arrays = [tensors[leaf.name].view(torch.uint16).numpy() for leaf in plan.write.leaves]
    for rank in range(4):
        for (leaf, box), expected in state.make(plan.write, rank, seed).items():
            found = arrays[leaf][within(box, whole(arrays[leaf].shape))]
            assert found.tobytes() == expected.tobytes()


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
