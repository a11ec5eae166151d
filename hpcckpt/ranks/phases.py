"""The write loop and the read loop."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from mpi4py import MPI

from hpcckpt.ranks.driver import Driver, release_memory
from hpcckpt.ranks.parallel_files import remove_in_parallel
from hpcckpt.ranks.placement import PriorAccess
from hpcckpt.records.checkpoint_folder import CheckpointFolder
from hpcckpt.records.metadata import Checkpoint, Kind, Rehearsal
from hpcckpt.records.run_records import Series
from hpcckpt.workload import state
from hpcckpt.workload.layout import lay_out
from hpcckpt.workload.tensors import Tensor

_WARM_UP = 0  # The number of the checkpoint that is not timed.


def write(driver: Driver, series: Series) -> None:
    """Does the saves, and the restores in the loop, that the series still lacks."""
    plan, settings = driver.plan, driver.plan.settings
    _warm_up(driver)
    has_saved = False
    for checkpoint in _interleaved(driver, _rounds(driver, series)):
        must_save = checkpoint not in series.saved
        if must_save:
            if has_saved:
                _pause(driver)
            driver.save(checkpoint)
            release_memory()
            has_saved = True
        # A launch that stopped between a save and its restore has left the restore to this one.
        if settings.restore_in_loop and checkpoint not in series.restored_in_loop:
            driver.restore(checkpoint, PriorAccess(wrote=True, read_before=not must_save))
            release_memory()
        outdated = checkpoint.number - plan.most_kept
        if must_save and outdated > 0:
            _delete(driver, Checkpoint(checkpoint.variant, outdated))


def _rounds(driver: Driver, series: Series) -> Iterator[int]:
    """Yields the checkpoints' numbers. A time budget ends between rounds, by rank 0's clock."""
    settings, begun = driver.plan.settings, max(1, series.last)
    # A round begins with a pause, and its first save must still start within the budget.
    time_left = settings.time_budget - series.seconds - settings.per_step_interval
    deadline = time.monotonic() + time_left
    for number in itertools.islice(itertools.count(1), settings.checkpoints or None):
        may_stop = settings.time_budget and number > begun
        if may_stop and driver.world.run_on_root(lambda: time.monotonic() >= deadline):
            return
        yield number


def read(driver: Driver, series: Series, prior: PriorAccess) -> None:
    _rehearse_restores(driver)
    read_so_far: set[Path] = set()  # Under --restore-from, several steps may read the same files.
    for checkpoint in _interleaved(driver, driver.plan.kept_of(series.last)):
        path = driver.path(checkpoint)
        is_repeat = prior.read_before or path in read_so_far
        driver.restore(checkpoint, prior._replace(read_before=is_repeat))
        read_so_far.add(path)
        release_memory()


def _interleaved(driver: Driver, numbers: Iterable[int]) -> Iterator[Checkpoint]:
    """The variants take turns at going first, so that drift in the storage favours none."""
    count = len(driver.engines)
    for number in numbers:
        for turn in range(count):
            yield Checkpoint((number - 1 + turn) % count, number)


def _pause(driver: Driver) -> None:
    settings = driver.plan.settings
    if settings.per_step_interval:
        driver.watchdog.begin_task("pausing", settings.per_step_interval + settings.timeout)
        driver.world.run_on_root(lambda: time.sleep(settings.per_step_interval))


def _delete(driver: Driver, checkpoint: Checkpoint) -> None:
    driver.watchdog.begin_task(
        f"deleting checkpoint {checkpoint.number}", driver.plan.slow_task_timeout
    )
    remove_in_parallel(
        driver.world, CheckpointFolder(driver.plan), lambda: [driver.path(checkpoint)]
    )


def _warm_up(driver: Driver) -> None:
    """An untimed save pays each engine's one-time costs.

    It is tiny and is deleted, unless the engine needs a rehearsal. That has the full size, and
    stays, so that restores can be rehearsed on it.
    """
    plan, settings, world = driver.plan, driver.plan.settings, driver.world
    mesh = (settings.devices_per_rank, settings.replicas, settings.tensor_parallel)
    tiny = lay_out([Tensor("warm_up", (1024,))], settings.nodes, settings.ranks_per_node, *mesh)
    for index, variant in enumerate(plan.variants):
        driver.watchdog.begin_task(f"warming up {variant.name}", settings.timeout)
        checkpoint = Checkpoint(index, _WARM_UP)
        is_full = plan.rehearses(variant)
        engine = driver.engines[index] if is_full else driver.new_engine(variant, tiny, tiny)
        held = engine.prepare_save(state.make(engine.written, world.rank, seed=0))
        with _rehearsal(driver, "save", index) if is_full else contextlib.nullcontext():
            engine.begin_save(driver.path(checkpoint), held).wait()
        del held
        release_memory()
        world.barrier()
        if not is_full:
            _delete(driver, checkpoint)
    if settings.restore_in_loop:
        _rehearse_restores(driver)


def _rehearse_restores(driver: Driver) -> None:
    for index, variant in enumerate(driver.plan.variants):
        if not driver.plan.rehearses(variant):
            continue
        driver.watchdog.begin_task(f"warming up {variant.name}", driver.plan.settings.timeout)
        engine, path = driver.engines[index], driver.path(Checkpoint(index, _WARM_UP))
        if driver.world.run_on_root(path.exists):  # The write of an earlier release may leave none.
            target = engine.prepare_restore()
            with _rehearsal(driver, "restore", index):
                restored = engine.restore(path, target)
            del restored
            release_memory()


@contextlib.contextmanager
def _rehearsal(driver: Driver, kind: Kind, variant: int) -> Iterator[None]:
    """Times a rehearsal, and records the slowest rank's seconds apart from the steps."""
    driver.world.spinning_barrier()
    start = time.perf_counter()
    yield
    own = time.perf_counter() - start
    driver.world.barrier()
    slowest = driver.world.comm.allreduce(own, MPI.MAX)
    if driver.recorder:
        driver.recorder.add_rehearsal(Rehearsal(kind=kind, variant=variant, seconds=slowest))
