"""Run as root in a mount namespace: saves steps on a loop device, and cuts the power throughout.

A copy of a mounted loop device's backing file holds what a disk would hold after a power cut.
Prints the number of cuts, and fails if a step that was reported done is lost after one.
"""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import orbax.checkpoint as ocp
from orbax.checkpoint import v1

from hpcckpt.direct import DirectCheckpointer, direct_context, standard_handler
from tests.direct_support import described, train_state

STEPS, SHARE_OF_FSYNCS_CUT_AT = 2, 0.5
STATE = {name: leaf for name, leaf in train_state().items() if name != "name"}


def state_at(step):
    return STATE | {"w": STATE["w"] + step, "step": step}


def own_checkpointer(folder):
    with DirectCheckpointer() as checkpointer:
        for step in range(STEPS):
            checkpointer.save(folder / str(step), state_at(step))
            checkpointer.wait()
            yield step
            shutil.rmtree(folder / str(step - 1), ignore_errors=True)


def v1_with_a_commit_file(folder):
    context = direct_context()
    context.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
    for step in range(STEPS):
        with context:
            v1.save(folder / str(step), state_at(step))
        yield step


def v1_training(folder):
    keep = v1.training.preservation_policies.LatestN(1)
    with direct_context():
        checkpointer = v1.training.Checkpointer(
            folder, preservation_policy=keep, custom_metadata={"run": 1}
        )
    with checkpointer:
        for step in range(STEPS):
            checkpointer.save(step, state_at(step), force=True)
            yield step


def v0_manager(folder):
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(
        folder, options=options, item_handlers=standard_handler()
    ) as manager:
        for step in range(STEPS):
            manager.save(step, args=ocp.args.StandardSave(state_at(step)))
            manager.wait_until_finished()
            yield step


def run(*argv):
    subprocess.run(argv, check=True)


@contextlib.contextmanager
def mounted(image):
    os.makedirs("disk", exist_ok=True)
    # These options keep ext4 from making durable anything that was not fsynced.
    run("mount", "-o", "loop,commit=3600,noauto_da_alloc", image, "disk")
    try:
        yield Path("disk/runs/first").absolute()
    finally:
        run("umount", "--lazy", "disk")


def cuts_during(saves):
    """Each image, and the newest step that had been reported done. They are taken at fsyncs."""
    cuts, done, lock, draw, real = [], [None], threading.Lock(), random.Random(0), os.fsync

    def cut():
        cuts.append((f"cut-{len(cuts)}", done[0]))
        run("cp", "--sparse=always", "image", cuts[-1][0])

    def fsync(descriptor):
        with lock:  # No other of our fsyncs goes on during a cut.
            real(descriptor)
            if draw.random() < SHARE_OF_FSYNCS_CUT_AT:
                cut()

    run("truncate", "--size", "32M", "image")
    run("mkfs.ext4", "-qF", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0", "image")
    with mounted("image") as folder:
        os.fsync = fsync
        for done[0] in saves(folder):
            cut()
            with open("disk/other", "w") as other:  # Another program's fsync commits the journal.
                other.write("and with it any deletion")
                other.flush()
                real(other.fileno())
            cut()
        os.fsync = real
    return cuts


def check(image, done, is_managed):
    with mounted(image) as folder:
        steps = [int(file.parent.name) for file in folder.glob("[0-9]/commit_success.txt")]
        if done is not None:
            assert steps and max(steps) >= done, f"{image}: step {done} is lost"
        if steps:  # A restart takes the newest, whether it was reported or not.
            newest = max(steps)
            if is_managed:
                assert v1.training.Checkpointer(folder).latest.step == newest
            restored = DirectCheckpointer().restore(folder / str(newest), STATE)
            assert described(restored) == described(state_at(newest)), image
    os.remove(image)


for name in sys.argv[1:]:
    taken = cuts_during(globals()[name])
    for each in taken:
        check(*each, is_managed=name in ("v1_training", "v0_manager"))
    print(name, len(taken))
