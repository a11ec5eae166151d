"""What a renamed event or metric would have told is unknown, and is never taken for a zero."""

from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from hpcckpt.engines.orbax import internals
from hpcckpt.engines.orbax.run import Orbax
from hpcckpt.engines.orbax.spec import OrbaxSpec
from hpcckpt.errors import Failure
from hpcckpt.ranks.clock import Clock
from hpcckpt.ranks.step_stats import StepStats, step_of
from hpcckpt.records.metadata import Checkpoint, now
from hpcckpt.records.samples import CacheEvidence, Eviction, NodeSample
from hpcckpt.results.judged.cold_rules import NodeRead, deciding_rule
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import Mount
from hpcckpt.storage.stages import Stage
from hpcckpt.workload import state
from hpcckpt.workload.layout import lay_out
from hpcckpt.workload.tensors import Tensor


def save_and_restore():
    """Each one's step, as one rank in this process records it."""
    layout, clock = lay_out([Tensor("w", (64, 64))], 1, 1, jax.device_count()), Clock()
    ranks, path = SimpleNamespace(rank=0, size=1), Path("step").absolute()
    engine = Orbax(OrbaxSpec(), ranks, layout, layout, clock.begin_stage, 60, False)

    def recorded(kind, moved):
        figures = StepStats.combine([StepStats.of_rank(clock.stop(), moved)])
        return step_of(kind, Checkpoint(0, 1), now(), 1, [figures])

    held = engine.prepare_save(state.make(layout, 0, 0))
    save = recorded("save", engine.begin_save(path, held).wait())
    clock.start(Stage.TRANSFER)
    return save, recorded("restore", engine.restore(path, engine.prepare_restore()).moved)


@pytest.mark.parametrize(
    ("renamed", "has_stages", "has_bytes"),
    [
        (None, True, True),
        ("_OWN_IO_EVENT", False, True),
        ("_BYTES_METRIC", True, False),
        ("_COLLECT_METRICS", True, False),
    ],
)
def test_only_what_the_name_would_have_told_is_lost(renamed, has_stages, has_bytes, monkeypatch):
    if renamed:
        monkeypatch.setattr(internals, renamed, "another_name")
    save, restore = save_and_restore()
    assert save.fsynced
    for step in (save, restore):
        assert (bool(step.stages), bool(step.moved_bytes)) == (has_stages, has_bytes)


def test_a_save_that_tensorstore_does_not_fsync_is_recorded_so(monkeypatch):
    monkeypatch.setattr(internals, "tensorstore_fsyncs", lambda ocdbt: False)
    assert save_and_restore()[0].fsynced is False


def test_it_is_an_error_not_to_know_whether_tensorstore_fsyncs(monkeypatch):
    monkeypatch.setattr(internals, "_FSYNC_SETTING", "another_name")
    with pytest.raises(Failure, match="orbax-direct"):
        save_and_restore()


@pytest.mark.parametrize(("fetched", "verdict"), [(780, "cold"), (400, "warm")])
def test_a_read_is_still_judged_if_only_the_saves_bytes_are_unknown(fetched, verdict):
    cache = CacheEvidence(800, 0, 1000, fetched, Eviction.FADVISE, True, False, least_bytes=775)
    sample = NodeSample(1.0, 780, 0, cache)
    read = NodeRead.of(sample, cache, kind_of(Mount("ext4")), stored_share=0)
    assert deciding_rule(read).verdict == verdict
