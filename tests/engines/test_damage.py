"""No engine restores a damaged checkpoint unnoticed. Each runs as one rank, in this process."""

from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from hpcckpt.engines import ENGINES
from hpcckpt.engines.engine import engine_class
from hpcckpt.engines.runtime import Rendezvous, RuntimeSetup
from hpcckpt.parsing.keys import keys_of
from hpcckpt.workload import state
from hpcckpt.workload.layout import lay_out
from hpcckpt.workload.tensors import Tensor
from tests.support import each_engine, files_below, flip_a_bit, truncate

ONE_RANK = SimpleNamespace(rank=0, size=1, barrier=lambda: None, run_on_root=lambda work: work())


@pytest.fixture
def started(engine, monkeypatch):
    # The jobs of other tests save in the background.
    spec = ENGINES[engine](**dict.fromkeys({"async_save"} & keys_of(ENGINES[engine]).keys(), False))
    devices = jax.device_count() if spec.can_use_gpus else 1
    layout = lay_out([Tensor("w", (512, 1024))], 1, 1, devices)
    if engine == "torch-dcp":
        from hpcckpt.engines.torch_dcp import runtime

        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # So that it is unset again afterwards.
        with runtime.listen("127.0.0.1") as probe:
            rendezvous = Rendezvous("127.0.0.1", probe.getsockname()[1], "127.0.0.1")
        runtime.start(ONE_RANK, RuntimeSetup(rendezvous, False, False, 1, "", ()))
    yield engine_class(spec)(spec, ONE_RANK, layout, layout, lambda _: None, 60, False)
    if engine == "torch-dcp":
        runtime.mesh_of.cache_clear()
        runtime.dist.destroy_process_group()


@each_engine
@pytest.mark.slow
def test_a_restore_raises_or_fails_to_verify(started):
    path, layout = Path("step").absolute(), started.written

    def is_restored():
        try:
            shards = started.restore(path, started.prepare_restore()).shards
        except Exception:
            return False
        return not state.wrong_leaves(shards, layout, layout, 0, 1)

    started.begin_save(path, started.prepare_save(state.make(layout, 0, 1))).wait()
    file = max(files_below(path), key=lambda file: file.stat().st_size)
    original = file.read_bytes()
    # With an even number of devices, the file's middle is the padding between two shards.
    for damage in (Path.unlink, truncate, lambda file: flip_a_bit(file, at=1 / 3)):
        assert is_restored()
        damage(file)
        assert not is_restored(), damage
        file.write_bytes(original)
