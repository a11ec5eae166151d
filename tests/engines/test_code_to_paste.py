"""The code that `tune` offers saves as the engine was measured."""

import os
import threading
from pathlib import Path

import jax
import pytest

from hpcckpt.engines import ENGINES
from hpcckpt.engines.options import TRAIN_HERE

WITH_CODE = [name for name, spec in ENGINES.items() if spec().code_to_paste()]


@pytest.mark.parametrize("async_save", [True, False])
@pytest.mark.parametrize("engine", WITH_CODE)
def test_training_goes_on_during_a_background_save(engine, async_save, monkeypatch):
    path, state = Path("step").absolute(), {"w": jax.numpy.arange(5)}
    trained, commits, rename = threading.Event(), [], os.rename

    def commit_after_training(source, target, **options):
        if Path(target) == path:
            commits.append(async_save and trained.wait(10))
        rename(source, target, **options)

    monkeypatch.setattr(os, "rename", commit_after_training)
    code = ENGINES[engine](async_save=async_save).code_to_paste()
    names = {"path": path, "state": state, "abstract_state": state, "train": trained.set}
    exec(code.replace(TRAIN_HERE, "train()"), names)
    assert commits == [async_save] and trained.is_set() == async_save
    assert names["restored"]["w"].tolist() == [0, 1, 2, 3, 4]
