"""Writes the launch's record, and prints progress. Only rank 0 has one."""

import contextlib
import importlib.metadata
import platform
import time
from collections.abc import Callable, Sequence

import psutil
from mpi4py import MPI

from hpcckpt import __version__, text
from hpcckpt.engines import ENGINES
from hpcckpt.errors import Failure
from hpcckpt.plan.plan import Plan
from hpcckpt.ranks.cores import describe_cpu
from hpcckpt.ranks.folder_checks import OpenedSeries
from hpcckpt.records.launch import Ending, Launch
from hpcckpt.records.metadata import Client, Rehearsal, Step, now
from hpcckpt.records.samples import NodeSample
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import Mount, mount_of, options_of

_ABORT_WAIT = 10.0


class Recorder:
    def __init__(self, plan: Plan, launch: Launch) -> None:
        self._plan, self._launch, self._record = plan, launch, launch.load()
        self._all_fsynced = True
        self._last = 0  # The number of the series' newest checkpoint.

    def begin(self, opened: OpenedSeries, clients: list[Client], mount: Mount) -> None:
        """Must come before the first byte moves, so that even a killed read is on record."""
        plan, record = self._plan, self._record
        record.args = plan.shared_settings | plan.mlperf_args(record.phase)
        record.args["fsync"], self._last = opened.fsynced, opened.series.last
        if record.phase == "read":
            record.args["num_checkpoints_read"] = len(plan.kept_of(self._last))
        record.series, record.striping = opened.series.name, opened.striping
        record.hosts, record.filesystem = [client.node for client in clients], mount
        record.direct_above = kind_of(mount).direct_above(mount)
        record.mount_devices = [client.device for client in clients]
        record.versions = _versions(plan)
        record.results_on_same_filesystem = mount_of(self._launch.path) == mount
        record.mount_options, record.cpu = options_of(mount), describe_cpu()
        record.node_memory_bytes = psutil.virtual_memory().total
        self._save()

    def started(self, device: str, start_up_seconds: dict[str, float]) -> None:
        record = self._record
        total = (now() - record.invocation_start_time).total_seconds()
        record.platform, record.start_up_seconds = device, start_up_seconds | {"total": total}
        self._save()
        ranks = text.count(sum(node.ranks for node in record.hosts), "rank")
        where = f"{text.count(len(record.hosts), 'node')}, {record.filesystem.type}"
        print(f"{record.phase}: {ranks} on {where}, up in {total:.1f} s", flush=True)

    def add(self, step: Step, samples: Sequence[NodeSample]) -> None:
        record = self._record
        if step.kind == "save":
            self._last = max(self._last, step.checkpoint)
            self._all_fsynced &= bool(step.fsynced)
            if record.args["fsync"] != self._all_fsynced:
                record.args["fsync"] = self._all_fsynced
                self._save()
        self._unless_ending(lambda: self._launch.add_step(record, step, samples))
        outcome = {None: "", True: ", verified", False: ", WRONG BYTES"}[step.verified]
        total = self._plan.settings.checkpoints if record.phase == "write" else self._last
        print(
            f"{step.kind} {step.checkpoint}{f'/{total}' if total else ''} "
            f"{self._plan.variants[step.variant].name}: {step.seconds:.2f} s, "
            f"{text.figure(step.logical_bytes / step.seconds / text.GIB)} GiB/s{outcome}",
            flush=True,
        )

    def add_rehearsal(self, rehearsal: Rehearsal) -> None:
        self._record.rehearsals.append(rehearsal)
        self._save()

    def finish(self, peak_device_memory: int | None) -> None:
        self._record.peak_device_memory = peak_device_memory
        if self._record.phase == "write":
            self._record.args["num_checkpoints_write"] = self._last
        self._record.status, self._record.invocation_end_time = "ok", now()
        self._save()
        self._launch.claim_ending(Ending("ok"))
        self._launch.success_mark.touch()

    def _save(self) -> None:
        self._unless_ending(lambda: self._launch.save(self._record))

    def _unless_ending(self, write: Callable[[], None]) -> None:
        """Writes to the record, or never returns if the launch is being ended.

        The loop would otherwise go on until the abort, and delete a checkpoint whose successor
        is on no record.
        """
        if not self._launch.is_ending():
            write()
        if self._launch.is_ending():
            if ending := self._launch.ending():  # Our write may have overwritten the ending.
                self._launch.close(ending)
            time.sleep(_ABORT_WAIT)
            raise Failure("this launch was closed from outside.")


def _versions(plan: Plan) -> dict[str, str]:
    versions = {
        "hpcckpt": __version__,
        "python": platform.python_version(),
        "kernel": platform.release(),
        "mpi": " ".join(MPI.Get_library_version().splitlines()[0].strip("\0").split())[:120],
    }
    for package in [*plan.packages, *(p for spec in ENGINES.values() for p in spec.packages)]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package.distribution] = importlib.metadata.version(package.distribution)
    return versions
