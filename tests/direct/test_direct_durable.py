"""A save of hpcckpt.direct that was reported done survives a power cut."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from orbax.checkpoint import v1

from tests.support import ROOT, shell, with_own_mounts

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
ENTRY_POINTS = ["own_checkpointer", "v1_with_a_commit_file", "v1_training", "v0_manager"]
# Each save is in a fork, so that Orbax is imported only once.
KILLED_AT_EACH_STAGE = """
import os, jax
from hpcckpt.direct import DirectCheckpointer
def save_and_die(call, name):
    real = getattr(os, call)
    def die(first, *rest):
        real(first, *rest)
        if name in str(first if call == "rename" else os.readlink(f"/proc/self/fd/{first}")):
            os.kill(os.getpid(), 9)
    setattr(os, call, die)
    with DirectCheckpointer() as checkpointer:
        checkpointer.save(f"after-{call}", {"w": jax.numpy.arange(2**18), "step": 7})
    os._exit(0)
for moment in [("pwritev", "values"), ("fsync", "manifest"), ("rename", "orbax-checkpoint")]:
    child = os.fork() or save_and_die(*moment)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -9
"""
# The first process is slow to make the commit durable. The second says what it then finds.
TWO_PROCESSES = """
import os, sys, time, jax, numpy
port, process = sys.argv[1], int(sys.argv[2])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
from hpcckpt.direct import DirectCheckpointer
real = os.fsync
def fsync(descriptor):
    name = os.path.relpath(os.readlink(f"/proc/self/fd/{descriptor}"))
    time.sleep(0.5 * (name == "."))
    real(descriptor)
    with open("fsynced", "a") as log:
        log.write(name + "\\n")
os.fsync = fsync
mesh = jax.sharding.Mesh(numpy.array(jax.devices()), ("a",))
def on(spec, data):
    sharding = jax.sharding.NamedSharding(mesh, spec)
    return jax.make_array_from_callback(data.shape, sharding, lambda index: data[index])
key = jax.random.wrap_key_data(on(jax.P(), numpy.array([0, 7], "uint32")))
state = {"w": on(jax.P("a"), numpy.arange(8.0, dtype="float32")), "key": key, "step": 1}
with DirectCheckpointer() as checkpointer:
    checkpointer.save("step", state)
    checkpointer.wait()
    print(open("fsynced").read())
    restored = checkpointer.restore("step", state | {"w": on(jax.P(), numpy.zeros(8, "float32"))})
    checkpointer.save("by/stock", {"key": key})
# Orbax compares these lists where it writes every array.
assert os.listdir("step/array_metadatas") == ["process_0"]
assert sorted(os.listdir("by/stock/array_metadatas")) == ["process_0", "process_1"]
assert restored["key"].dtype == key.dtype and list(restored["w"].addressable_data(0)) == [*range(8)]
"""


@pytest.mark.slow
def test_the_newest_step_restores_after_a_power_cut_at_any_moment(monkeypatch):
    Path("probe").write_bytes(bytes(2**16))
    if (probe := with_own_mounts("-c", "losetup --find --show probe")).code:
        pytest.skip("needs a loop device")
    shell("losetup", "--detach", probe.out.strip()).expect(0)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    line = f"{sys.executable} -m tests.power_cuts {' '.join(ENTRY_POINTS)}"
    cuts = dict(map(str.split, with_own_mounts("-c", line).expect(0).out.splitlines()))
    assert list(cuts) == ENTRY_POINTS and min(map(int, cuts.values())) >= 8


@pytest.mark.slow
def test_wait_returns_on_no_process_before_the_commit_is_durable():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        argv = [sys.executable, "-c", TWO_PROCESSES, str(probe.getsockname()[1])]
    processes = [subprocess.Popen([*argv, n], stdout=subprocess.PIPE, text=True) for n in "01"]
    fsynced = [process.communicate(timeout=120)[0].split() for process in processes][1]
    assert [process.returncode for process in processes] == [0, 0]
    before_rename = [name.partition("/")[2] for name in fsynced if "checkpoint-tmp/" in name]
    assert {"_METADATA", "_CHECKPOINT_METADATA", "array_metadatas/process_0"} <= {*before_rename}
    assert "." in fsynced


@pytest.mark.slow
def test_a_save_that_is_killed_at_any_stage_is_whole_or_absent():
    shell(sys.executable, "-c", KILLED_AT_EACH_STAGE).expect(0)
    assert [name for name in os.listdir() if "checkpoint-tmp" not in name] == ["after-rename"]
    assert len(os.listdir()) == 3
    state = v1.load(Path("after-rename").absolute())
    assert state["step"] == 7 and np.array_equal(state["w"], np.arange(2**18))
