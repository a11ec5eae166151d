"""Brings a launch from MPI's start to its loop, checking what can be checked before timing."""

import contextlib
import gc
import importlib
import os
import time
from collections.abc import Iterator, Sequence

from mpi4py import MPI

from hpcckpt import text
from hpcckpt.engines.engine import RuntimeSetup, engine_class
from hpcckpt.errors import Failure, InputError
from hpcckpt.plan.plan import Phase, Plan
from hpcckpt.ranks import phases, placement, series
from hpcckpt.ranks.driver import Driver
from hpcckpt.ranks.guard import Guard
from hpcckpt.ranks.meeting import find_meeting_point
from hpcckpt.ranks.observer import Observer
from hpcckpt.ranks.recorder import Recorder
from hpcckpt.ranks.trees import remove_together
from hpcckpt.ranks.world import World, unlink_shared_memory
from hpcckpt.records.checkpoint_folder import CheckpointFolder, SourceFolder, folder_to_read
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.samples import Eviction
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import Mount, mount_of
from hpcckpt.storage.locks import exclusively

_MARK_WAIT = 10.0  # A network file system may show rank 0's new folder this late.
_TOOL_CALLS = 4  # To check a pool, to set a layout, and to read it before and after.
# Where launchers tell a rank how many they have started.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
Seconds = dict[str, float]


def run_phase(run: RunDir, phase: Phase, guard: Guard) -> None:
    plan, layout = run.plan, run.plan.layout(phase)
    if phase not in plan.phases:
        raise InputError(f"this run has no {phase} phase.")
    world = _join_world(plan, phase, guard, run)
    launch = guard.launch
    assert launch is not None
    start_up = {"python_and_mpi": time.monotonic() - guard.started}
    folder = folder_to_read(plan)
    check_limit = plan.settings.timeout + _MARK_WAIT

    with contextlib.ExitStack() as held:
        with _timed(start_up, "checks"):
            if phase == "read" and not plan.source:
                guard.doing("waiting for the write's record", series.LONGEST_LAG + check_limit)
                world.from_first(lambda: series.wait_for_the_write(run))
            checking = f"checking the checkpoint folder {folder.path.parent}"
            guard.doing(checking, check_limit)
            check_limit += _TOOL_CALLS * kind_of(mount_of(folder.path)).tool_patience
            guard.doing(checking, check_limit)
            if world.rank == 0 and not held.enter_context(exclusively(run.launch_lock)):
                raise Failure("another launch of this run is at work. Wait for it, or cancel it.")
            records = RunRecords.of(run) if world.rank == 0 else RunRecords(run)
            if isinstance(folder, SourceFolder):
                opened = world.from_first(lambda: series.open_source(records, folder))
            elif phase == "write":
                opened = world.from_first(lambda: series.open_for_writing(records, launch, folder))
            else:
                opened = world.from_first(lambda: series.open_for_reading(records, folder))
            mount = _shared_mount(plan, world, folder)

            guard.doing("placing the ranks", plan.slow_task_timeout)
            earlier = series.launches_of_source(plan) if world.rank == 0 else []
            earlier += [each.record for each in records.in_series]
            world, familiarity = placement.place(plan, phase, world, earlier)
            guard.rank = world.rank

        clients = placement.clients(plan, world)
        recorder = Recorder(plan, launch) if world.rank == 0 else None
        if recorder:
            recorder.begin(opened, clients, mount)
        if phase == "write":
            _prepare_folder(plan, world, guard, CheckpointFolder(plan), opened)

        guard.doing("starting the engines", plan.start_up_timeout)
        gc.disable()  # Collections would take a quarter of the time of the imports.
        device = _start_engines(plan, phase, world, start_up)
        guard.take_signals()
        guard.doing(f"trying the cache probes in {folder.path.parent}", check_limit)
        eviction = Eviction(plan.settings.evict)
        observer = Observer(world, [folder.path, run.path], folder.mark, eviction, opened.striping)
        held.callback(observer.close)
        of_nodes = world.by_node(start_up, _slowest)
        if recorder:
            recorder.started(device, _slowest(of_nodes))

        gc.freeze()  # Later collections then skip everything that the imports made.
        gc.enable()
        guard.doing("setting up the engines", plan.start_up_timeout)
        driver = Driver(plan, layout, world, guard, opened.series.name, observer, recorder)
        if phase == "write":
            phases.write(driver, opened.series)
        else:
            phases.read(driver, opened.series, familiarity)
        guard.doing("finishing", plan.settings.timeout)
        held.close()  # The read may start as soon as the record says ok.
        if recorder:
            recorder.finish()
        world.wait_for_all()


def _join_world(plan: Plan, phase: Phase, guard: Guard, run: RunDir) -> World:
    guard.abort_job, guard.rank = MPI.COMM_WORLD.Abort, MPI.COMM_WORLD.rank
    guard.is_waiting = World.waiting.is_set
    guard.take_signals()
    world, planned = World(MPI.COMM_WORLD), plan.layout(phase).ranks
    if plan.site.is_local and world.leads_node:
        unlink_shared_memory()
    guard.launch = guard.launch or world.from_first(lambda: run.new_launch(phase))
    if world.size != planned:
        raise InputError(_why_the_size_differs(world.size, planned))
    return world


def _why_the_size_differs(size: int, planned: int) -> str:
    found = f"MPI's world has {text.count(size, 'rank')}, and the plan has {planned}."
    started = next((os.environ[name] for name in _SIZE_VARIABLES if name in os.environ), None)
    if size > 1 or started == "1":
        return (
            f"{found} The launcher was told another number, so was the script edited? Undo that, "
            "or render a new run with other --nodes or --ranks-per-node."
        )
    return (
        f"{found} The launcher and mpi4py's MPI do not match: build mpi4py on the site's MPI, or "
        'give srun its plugin in the profile (extra_launcher_args = ["--mpi=pmi2"]).'
    )


def _shared_mount(plan: Plan, world: World, folder: CheckpointFolder | SourceFolder) -> Mount:
    """One rank of every node checks that it sees rank 0's folder, on the same kind of storage."""
    first = world.from_first(lambda: series.check_filesystem(plan, folder))
    if world.leads_node:
        own = series.check_filesystem(plan, folder)
        deadline = time.monotonic() + _MARK_WAIT
        while own.type == first.type and not folder.is_ours() and time.monotonic() < deadline:
            time.sleep(0.25)
        if own.type != first.type or not folder.is_ours():
            raise InputError(
                f"{world.node.host} does not see the same {folder.path} as the first node (it is "
                f"on {own.type} here, {first.type} there). Start a new run, with a "
                "--checkpoint-folder that all nodes share."
            )
    world.wait_for_all()
    return first


def _prepare_folder(
    plan: Plan, world: World, guard: Guard, folder: CheckpointFolder, opened: series.Opened
) -> None:
    task, name = f"preparing {folder.path}", opened.series.name
    guard.doing(task, plan.slow_task_timeout)
    if world.rank == 0:
        for lost in folder.missing(name, opened.series.kept(plan)):
            guard.doing(task, plan.slow_task_timeout, reading=lost)
            path = folder.checkpoint(name, lost)
            raise Failure(f"{path} was committed, and is gone. Check the storage.")
    # This deletes, so it comes after every refusal, and after the series is on record.
    remove_together(world, folder, lambda: series.leftovers(plan, folder, opened))
    if world.rank == 0:
        for superseded in opened.superseded:
            folder.remove_empty_folders(superseded)


def _start_engines(plan: Plan, phase: Phase, world: World, start_up: Seconds) -> str:
    """Returns the kind of device that holds the state."""
    with _timed(start_up, "imports"):
        for spec in plan.specs:
            engine_class(spec)
    world.wait_for_all()
    runtimes = dict.fromkeys(spec.runtime for spec in plan.specs if spec.runtime)
    devices = set()
    for runtime in map(importlib.import_module, runtimes):
        with _timed(start_up, runtime.NAME):
            setup = RuntimeSetup(
                meeting_point=find_meeting_point(world, plan.site.host_suffix),
                needs_collectives=plan.needs_collectives(phase),
                on_gpus=plan.settings.platform == "gpu",
                devices_per_rank=plan.settings.devices_per_rank,
                gpu_backend=plan.site.gpu_backend,
                gpu_order=plan.site.gpu_order,
            )
            devices.add(runtime.start(world, setup))
    return ", ".join(sorted(devices - {"cpu"})) or "cpu"


@contextlib.contextmanager
def _timed(seconds: Seconds, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - start


def _slowest(parts: Sequence[Seconds]) -> Seconds:
    return {name: round(max(part[name] for part in parts), 3) for name in parts[0]}
