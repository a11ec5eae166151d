"""Takes a launch from MPI's start, through the checks and the engines' start, to its loop."""

import contextlib
import gc
import importlib
import os
import resource
import time
from collections.abc import Iterator, Sequence

from mpi4py import MPI

from hpcckpt import text
from hpcckpt.engines.engine import engine_class
from hpcckpt.engines.runtime import RuntimeSetup
from hpcckpt.errors import Failure, InputError
from hpcckpt.plan.plan import Phase, Plan
from hpcckpt.ranks import folder_checks, phases, placement
from hpcckpt.ranks.driver import Driver
from hpcckpt.ranks.observer import Observer
from hpcckpt.ranks.recorder import Recorder
from hpcckpt.ranks.rendezvous import find_rendezvous
from hpcckpt.ranks.watchdog import Watchdog
from hpcckpt.ranks.world import World, unlink_shared_memory
from hpcckpt.records.checkpoint_folder import folder_to_read
from hpcckpt.records.launch import Launch
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.samples import Eviction
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import mount_of
from hpcckpt.storage.locks import exclusively

_TOOL_CALLS = 4  # Of the file system's tool: to check a pool, and to read, set and reread a layout.
# In these, launchers tell a rank how many ranks they have started.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
Seconds = dict[str, float]


def run_phase(run: RunDir, phase: Phase, watchdog: Watchdog) -> None:
    plan = run.plan
    if phase not in plan.phases:
        raise InputError(f"this run has no {phase} phase.")
    world, launch = _join_world(run, phase, watchdog)
    start_up = {"python_and_mpi": time.monotonic() - watchdog.started}
    folder = folder_to_read(plan)
    check_limit = plan.settings.timeout + folder_checks.NEW_FOLDER_LAG

    with contextlib.ExitStack() as held:
        with _timed(start_up, "checks"):
            if phase == "read" and not plan.source:
                limit = folder_checks.LONGEST_LAG + check_limit
                watchdog.begin_task("waiting for the write's record", limit)
                world.run_on_root(lambda: folder_checks.wait_for_the_write(run))
            checking = f"checking the checkpoint folder {folder.path.parent}"
            watchdog.begin_task(checking, check_limit)  # Even finding the mount may hang.
            check_limit += _TOOL_CALLS * kind_of(mount_of(folder.path)).tool_timeout
            watchdog.begin_task(checking, check_limit)
            if world.rank == 0 and not held.enter_context(exclusively(run.launch_lock)):
                raise Failure("another launch of this run is at work. Wait for it, or cancel it.")
            records = RunRecords.of(run) if world.rank == 0 else RunRecords(run)
            opened, mount = folder_checks.open_series(world, phase, records, launch)

            watchdog.begin_task("placing the ranks", plan.slow_task_timeout)
            if phase == "write":
                world = world.renumbered(world.node_index)
            else:
                world, prior = placement.place_readers(world, records)
            watchdog.rank = world.rank

        clients = placement.clients(plan, world)
        recorder = Recorder(plan, launch) if world.rank == 0 else None
        if recorder:
            recorder.begin(opened, clients, mount)
        if phase == "write":
            folder_checks.prepare_for_writing(plan, world, watchdog, opened)

        watchdog.begin_task("starting the engines", plan.start_up_timeout)
        gc.disable()  # Collections would take a quarter of the time of the imports.
        device = _start_engines(plan, phase, world, start_up)
        watchdog.take_signals()
        watchdog.begin_task(f"trying the cache probes in {folder.path.parent}", check_limit)
        eviction = Eviction(plan.settings.evict)
        observer = Observer(world, [folder.path, run.path], folder.mark, eviction, opened.striping)
        held.callback(observer.close)
        of_nodes = world.gather_by_node(start_up, _slowest)
        if recorder:
            recorder.started(device, _slowest(of_nodes))

        gc.freeze()  # Later collections then skip everything that the imports made.
        gc.enable()
        watchdog.begin_task("setting up the engines", plan.start_up_timeout)
        driver = Driver(
            plan, plan.layout(phase), world, watchdog, opened.series.name, observer, recorder
        )
        if phase == "write":
            phases.write(driver, opened.series)
        else:
            phases.read(driver, opened.series, prior)
        watchdog.begin_task("finishing", plan.settings.timeout)
        own_peak = max(engine.peak_device_memory() for engine in driver.engines)
        peak_device_memory = world.comm.reduce(own_peak, MPI.MAX)
        held.close()  # The read may start as soon as the record says ok.
        if recorder:
            recorder.finish(peak_device_memory or None)
        world.barrier()


def _join_world(run: RunDir, phase: Phase, watchdog: Watchdog) -> tuple[World, Launch]:
    watchdog.abort_job, watchdog.rank = MPI.COMM_WORLD.Abort, MPI.COMM_WORLD.rank
    watchdog.is_waiting = World.waiting.is_set
    watchdog.take_signals()
    world, planned = World(MPI.COMM_WORLD), run.plan.layout(phase).ranks
    if run.plan.site.is_local and world.is_node_leader:
        unlink_shared_memory()
    watchdog.launch = watchdog.launch or world.run_on_root(lambda: run.new_launch(phase))
    if world.size != planned:
        raise InputError(_why_the_size_differs(world.size, planned))
    return world, watchdog.launch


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


def _start_engines(plan: Plan, phase: Phase, world: World, start_up: Seconds) -> str:
    """Imports the engines and starts their runtimes. Returns the device that holds the state."""
    with _timed(start_up, "imports"):
        for spec in plan.specs:
            engine_class(spec)
    # In a runtime, rank 0 holds a socket for every rank. With collectives, so does every rank.
    _, most_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # The kernel's own limit has been lowered below it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_open_files, most_open_files))
    world.barrier()
    runtimes = dict.fromkeys(spec.runtime for spec in plan.specs if spec.runtime)
    devices = set()
    for runtime in map(importlib.import_module, runtimes):
        with _timed(start_up, runtime.NAME):
            setup = RuntimeSetup(
                rendezvous=find_rendezvous(world, plan.site.host_suffix),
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
