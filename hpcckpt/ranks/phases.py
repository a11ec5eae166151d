"""The write loop and the read loop."""

import time
from collections.abc import Iterator, Set

from hpcckpt.ranks.driver import Driver, release_memory
from hpcckpt.ranks.engines import create_engine
from hpcckpt.ranks.placement import History
from hpcckpt.workload import state
from hpcckpt.workload.layout import lay_out
from hpcckpt.workload.models import Tensor

Done = Set[tuple[str, int, int]]  # Kind, variant and checkpoint of the steps already on record.
_DELETE_LIMIT = 3600.0
_WARM_UP = 0  # The number of the checkpoint that is not timed.


def write(driver: Driver, done: Done) -> None:
    plan, settings = driver.plan, driver.plan.settings
    _warm_up(driver)
    is_first = True
    for variant, number in _interleaved(driver, range(1, settings.checkpoints + 1)):
        must_save = ("save", variant, number) not in done
        if must_save:
            if settings.per_step_interval and not is_first:
                driver.guard.doing("pausing", settings.per_step_interval + settings.timeout)
                driver.world.from_first(lambda: time.sleep(settings.per_step_interval))
            is_first = False
            driver.save(variant, number)
            release_memory()
        # A launch that stopped between a save and its restore has left the restore to this one.
        if settings.restore_in_loop and ("restore", variant, number) not in done:
            driver.restore(variant, number, History(wrote=True, read_before=not must_save))
            release_memory()
        if must_save and (old := number - len(plan.kept_checkpoints)) > 0:
            _delete(driver, variant, old)


def read(driver: Driver, history: History) -> None:
    _rehearse_restores(driver)
    for variant, number in _interleaved(driver, driver.plan.kept_checkpoints):
        driver.restore(variant, number, history)
        release_memory()


def _interleaved(driver: Driver, numbers: range) -> Iterator[tuple[int, int]]:
    """The variants take turns at going first, so that drift in the storage favours none."""
    count = len(driver.engines)
    return (((number - 1 + turn) % count, number) for number in numbers for turn in range(count))


def _delete(driver: Driver, variant: int, number: int) -> None:
    driver.guard.doing(f"deleting checkpoint {number}", _DELETE_LIMIT)
    driver.world.from_first(lambda: driver.folder.remove(driver.path(variant, number)))


def _warm_up(driver: Driver) -> None:
    """An untimed save pays each engine's one-time costs. A rehearsal stays, for the read job's."""
    plan, settings, world = driver.plan, driver.plan.settings, driver.world
    mesh = (settings.devices_per_rank, settings.replicas, settings.tensor_parallel)
    tiny = lay_out([Tensor("warm_up", (1024,))], settings.nodes, settings.ranks_per_node, *mesh)
    for index, variant in enumerate(plan.variants):
        driver.guard.doing(f"warming up {variant.name}", settings.timeout)
        layout = plan.write if plan.rehearses(variant) else tiny
        engine = create_engine(variant, settings, world, layout, layout)
        engine.save(driver.path(index, _WARM_UP), engine.stage(state.make(layout, world.rank, 0)))
        release_memory()
        world.wait_for_all()
        if layout is tiny:
            _delete(driver, index, _WARM_UP)
    if settings.restore_in_loop:
        _rehearse_restores(driver)


def _rehearse_restores(driver: Driver) -> None:
    for index, variant in enumerate(driver.plan.variants):
        if driver.plan.rehearses(variant):
            driver.guard.doing(f"warming up {variant.name}", driver.plan.settings.timeout)
            engine = driver.engines[index]
            engine.prepare_restore()
            engine.restore(driver.path(index, _WARM_UP))
            list(engine.restored())
            release_memory()
