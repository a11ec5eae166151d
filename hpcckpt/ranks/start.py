"""Brings a launch from MPI's start to its loop, checking what can be checked before timing."""

import contextlib
import gc
import importlib.metadata
import os
import platform
import time
from collections.abc import Iterator

import msgspec
import psutil
from mpi4py import MPI

from hpcckpt import __version__, text
from hpcckpt.config.engines import ENGINES
from hpcckpt.errors import Failure
from hpcckpt.plan.plan import Phase, Plan
from hpcckpt.ranks import phases, placement, series
from hpcckpt.ranks.cache import NodeCache
from hpcckpt.ranks.driver import Driver
from hpcckpt.ranks.engines import create_engine, engine_class
from hpcckpt.ranks.guard import Guard
from hpcckpt.ranks.recorder import Recorder
from hpcckpt.ranks.world import World
from hpcckpt.records.folder import CheckpointFolder
from hpcckpt.records.metadata import now
from hpcckpt.records.rundir import RunDir
from hpcckpt.storage.mounts import Mount, exclusively, mount_of

_MARK_WAIT = 10.0


def run_phase(run: RunDir, phase: Phase, guard: Guard) -> None:
    plan, layout = run.plan, run.plan.layout(phase)
    guard.abort_job, guard.rank = MPI.COMM_WORLD.Abort, MPI.COMM_WORLD.rank
    guard.take_signals()
    world = World(MPI.COMM_WORLD)
    launch = guard.launch = guard.launch or world.from_first(lambda: run.new_launch(phase))
    if world.size != layout.ranks:
        raise Failure(
            f"MPI's world has {text.count(world.size, 'rank')}, and the plan has {layout.ranks}. "
            "The launcher and mpi4py's MPI do not match: build mpi4py on the site's MPI, or "
            'give srun its plugin in the profile (extra_launcher_args = ["--mpi=pmi2"]).'
        )
    start_up = {"python_and_mpi": time.monotonic() - guard.started}
    folder = CheckpointFolder(plan)

    with contextlib.ExitStack() as held:
        with _timed(start_up, "checks"):
            if world.rank == 0 and not held.enter_context(exclusively(run.launch_lock)):
                raise Failure("another launch of this run is at work. Wait for it, or cancel it.")
            history = None
            if phase == "write":
                opened = world.from_first(lambda: series.open_for_writing(run, launch, folder))
                world = placement.in_node_order(world)
            else:
                opened = world.from_first(lambda: series.open_for_reading(run, folder))
                records = run.readable_records() if world.rank == 0 else []
                earlier = [record for _, record in records if record.series == opened.name]
                world, history = placement.place_readers(plan, world, earlier)
            guard.rank = world.rank
            mount = _shared_mount(plan, world, folder)

        # On record before the first byte moves, so that even a killed read counts as one.
        nodes = world.nodes()
        recorder = Recorder(plan, launch, guard) if world.rank == 0 else None
        if recorder:
            record = recorder.record
            record.args = msgspec.structs.asdict(plan.settings) | plan.stamped_args(phase)
            record.args["fsync"] = True
            record.series, record.striping, record.hosts = opened.name, opened.striping, nodes
            record.filesystem, record.versions = mount, _versions()
            record.results_on_same_filesystem = mount_of(run.path) == mount
            record.node_memory_bytes = psutil.virtual_memory().total
            recorder.save()
        if phase == "write":
            if world.rank == 0 and (lost := series.first_lost(plan, folder, opened)):
                guard.doing("resuming", plan.settings.timeout, reading=lost)
                path = folder.checkpoint(opened.name, lost.variant, lost.number)
                raise Failure(f"{path} was committed, and is gone. Check the storage.")
            world.from_first(lambda: series.clear_for_writing(plan, folder, opened))

        device = _start_engines(plan, phase, world, start_up)
        guard.take_signals()
        engines = [
            create_engine(v, plan.settings, world, plan.write, layout) for v in plan.variants
        ]
        cache = NodeCache(world, mount, plan.settings.evict, folder.mark)
        slowest = world.by_node(list(start_up.values()), MPI.MAX)
        if recorder:
            seconds = dict(zip(start_up, slowest.max(axis=0).round(3).tolist(), strict=True))
            total = (now() - record.invocation_start_time).total_seconds()
            record.platform, record.start_up_seconds = device, seconds | {"total": total}
            recorder.save()
            ranks, hosts = text.count(world.size, "rank"), text.count(len(nodes), "node")
            print(f"{phase}: {ranks} on {hosts}, {mount.type}, up in {total:.1f} s", flush=True)

        gc.freeze()  # Later collections then skip everything that the imports made.
        driver = Driver(plan, world, guard, folder, opened.name, engines, cache, recorder)
        if history is None:
            phases.write(driver, opened.done)
        else:
            phases.read(driver, history)
        guard.doing("finishing", plan.settings.timeout)
        if recorder:
            recorder.finish()
        world.wait_for_all()


@contextlib.contextmanager
def _timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - start


def _shared_mount(plan: Plan, world: World, folder: CheckpointFolder) -> Mount:
    """One rank of every node checks that it sees rank 0's folder, on the same kind of storage."""
    mount = series.check_filesystem(plan, folder) if world.leads_node else None
    first: Mount = world.comm.bcast(mount)
    if mount:
        deadline = time.monotonic() + _MARK_WAIT  # A network file system may show it late.
        while not folder.is_ours() and time.monotonic() < deadline:
            time.sleep(0.25)
        if not folder.is_ours() or mount.type != first.type:
            raise Failure(
                f"{world.node.host} does not see the same {folder.path} as the first node (it is "
                f"on {mount.type} here, {first.type} there). Use a folder that all nodes share."
            )
    world.wait_for_all()
    return first


def _start_engines(plan: Plan, phase: Phase, world: World, start_up: dict[str, float]) -> str:
    os.environ.pop("ENABLE_ORBAX_PROMETHEUS_TELEMETRY", None)  # Every rank would want one port.
    with _timed(start_up, "imports"):
        for variant in plan.variants:
            engine_class(variant.engine)
    world.wait_for_all()
    if not any(ENGINES[variant.engine].uses_jax for variant in plan.variants):
        return "cpu"
    with _timed(start_up, "jax"):
        from hpcckpt.ranks import jax_runtime

        return jax_runtime.start(plan, plan.layout(phase), world)


def _versions() -> dict[str, str]:
    versions = {
        "hpcckpt": __version__,
        "python": platform.python_version(),
        "kernel": platform.release(),
        "mpi": " ".join(MPI.Get_library_version().splitlines()[0].strip("\0").split())[:120],
    }
    for name in ("mpi4py", "numpy", "jax", "jaxlib", "orbax-checkpoint", "tensorstore", "h5py"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
