"""What is particular to the engine orbax-direct. The tests of every engine cover it too."""

from pathlib import Path
from types import SimpleNamespace

import jax

from hpcckpt.engines.orbax_direct.run import OrbaxDirect
from hpcckpt.engines.orbax_direct.spec import OrbaxDirectSpec
from hpcckpt.workload import state
from hpcckpt.workload.layout import lay_out
from hpcckpt.workload.tensors import Tensor


def test_a_restore_that_pads_one_leaf_counts_all_its_bytes_and_waits_for_nobody():
    def layout(rows):
        return lay_out([Tensor("a", (64, 64)), Tensor("b", (rows, 64))], 1, 1, jax.device_count())

    written, stages, path = layout(64), [], Path("step").absolute()
    ranks = SimpleNamespace(rank=0, size=1)
    engine = OrbaxDirect(OrbaxDirectSpec(), ranks, written, layout(128), stages.append, 60, False)
    held = engine.prepare_save(state.make(written, 0, 0))
    assert engine.begin_save(path, held).wait().bytes == written.padded_bytes
    assert stages[-2:] == ["wait", "commit"]

    stages.clear()
    assert engine.restore(path, engine.prepare_restore()).moved.bytes == written.padded_bytes
    assert stages == []
