"""The manual's Flax and Optax script, on two processes."""

import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, until

# Process 1 dies with its part of step 9 written, and not yet durable.
DIES_IN_A_SAVE = """
import os, runpy, signal, sys
from hpcckpt.storage.transfer import Transfer
real = Transfer.sync
def sync(self, sizes, others):
    if any(part.startswith("9.") for path in sizes for part in path.parts):
        os.kill(os.getpid(), signal.SIGKILL)
    real(self, sizes, others)
Transfer.sync = sync
sys.argv.pop(0)
runpy.run_path(sys.argv[0])
"""


def train(folder, is_killed=False):
    """The losses that process 0 printed, by step."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    words = [ROOT / "docs/train.py", folder, "--coordinator", address, "--processes", "2"]
    with open(f"{folder}.log", "w") as log:
        first = subprocess.Popen([sys.executable, *words, "--process", "0"], stdout=log)
    prefix = ["-c", DIES_IN_A_SAVE] if is_killed else []
    second = subprocess.Popen([sys.executable, *prefix, *words, "--process", "1"])
    try:
        assert second.wait(200) == (-signal.SIGKILL if is_killed else 0)
        if not is_killed:
            assert first.wait(60) == 0
        until(lambda: "step 9" in Path(f"{folder}.log").read_text())
    finally:
        for process in (first, second):
            process.kill()
            process.wait()
    return dict(re.findall(r"step (\d+): loss (\S+)", Path(f"{folder}.log").read_text()))


@pytest.mark.slow
def test_killed_during_a_save_it_resumes_with_the_same_losses(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    before = train("killed", is_killed=True)
    assert list(Path("killed").glob("9.*/state*/ocdbt.process_direct1/d/values"))
    assert not Path("killed/9").exists()
    after = train("killed")
    assert list(after) == [str(step) for step in range(7, 13)] and len(set(after.values())) == 6
    assert [after[step] for step in "789"] == [before[step] for step in "789"]
    assert {"9", "12"} == {path.name for path in Path("killed").iterdir()}
