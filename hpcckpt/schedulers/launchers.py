"""The table of MPI launchers. Several families share the name mpiexec and take different flags.

Binding is always stated: a rank that is pinned to one thread would throttle its I/O threads.
"""

import math
import os
import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpcckpt.schedulers.base import Scheduler


class Start(NamedTuple):
    """The ranks to start, and where."""

    scheduler: type[Scheduler]
    nodes: int
    ranks_per_node: int
    cpus_per_rank: int  # Zero if the site does not say.
    needs_pmi2: bool  # The ranks load pip's MPICH, and the profile has no --mpi argument.
    socket_cpus: Sequence[tuple[int, int]] = ()  # Each socket's first and last CPU that jobs get.

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


class Launcher(NamedTuple):
    command: str
    flags: Callable[[Start], list[str]]
    version_marks: tuple[str, ...] = ()  # One of these is in what `mpiexec --version` prints.
    needs_its_own_mpi: bool = False  # It may not start an MPI that pip has installed.
    # A regular expression for the version strings of the MPI libraries that it can start.
    libraries: str = ""
    variables: str = ""  # NAME=VALUE words that the launcher itself needs.
    killed_rank: str = ""  # A regular expression for its message that a rank got SIGKILL.
    refusal: str = ""  # A regular expression for its message that it could start no rank.

    def line(self, command: str, start: Start, own_arguments: Sequence[str]) -> str:
        """The shell command, without the program that the ranks run."""
        words = ["env", self.variables] if self.variables else []
        words += [shlex.quote(command), *self.flags(start)]
        return " ".join([*words, *map(shlex.quote, own_arguments)])


def _srun(start: Start) -> list[str]:
    flags = [
        f"--nodes={start.nodes}",
        f"--ntasks={start.ranks}",
        f"--ntasks-per-node={start.ranks_per_node}",
    ]
    if start.cpus_per_rank:
        flags += [f"--cpus-per-task={start.cpus_per_rank}", "--cpu-bind=cores"]
    else:
        flags.append("--cpu-bind=none")
    flags += ["--kill-on-bad-exit=1", "--export=ALL"]
    if start.needs_pmi2:  # Else each task is rank 0 of 1.
        flags.append("--mpi=pmi2")
    return flags


def _pals(start: Start) -> list[str]:
    cpus = start.cpus_per_rank
    binding = f"--depth {cpus} --cpu-bind depth" if cpus else "--cpu-bind none"
    if lists := _cpu_lists(start):
        binding = f"--cpu-bind=list:{':'.join(lists)}"
    # PALS would copy the interpreter to the nodes, away from its environment.
    return [f"-n {start.ranks}", f"--ppn {start.ranks_per_node}", binding, "--no-transfer"]


def _cpu_lists(start: Start) -> list[str]:
    """Each rank's CPUs: an equal share that does not straddle sockets.

    Empty if the sockets are unknown, or have too few CPUs.
    """
    sockets, ranks = start.socket_cpus, start.ranks_per_node
    if not sockets:
        return []
    each = max(1, len(sockets) // ranks)  # Sockets of a rank, if there are more of them than ranks.
    sharing = math.ceil(ranks / len(sockets))
    width = min(last - first + 1 for first, last in sockets) // sharing
    width = min(width, start.cpus_per_rank // each or width)
    if not width:
        return []
    spans = []
    for index, (first, _) in enumerate(sockets):
        own_ranks = len(range(index, ranks * each, len(sockets)))
        for low in range(first, first + own_ranks * width, width):
            spans.append(f"{low}-{low + width - 1}" if width > 1 else str(low))
    return [",".join(spans[rank * each : (rank + 1) * each]) for rank in range(ranks)]


def _hydra(start: Start) -> list[str]:
    binding = f"core:{start.cpus_per_rank}" if start.cpus_per_rank else "none"
    flags = [f"-n {start.ranks}", f"-ppn {start.ranks_per_node}", f"-bind-to {binding}"]
    if start.scheduler.is_local:
        flags += ["-launcher fork", "-hosts 127.0.0.1"]
    return flags


def _intel(start: Start) -> list[str]:
    cpus = start.cpus_per_rank
    binding = f"-genv I_MPI_PIN_DOMAIN {cpus}" if cpus else "-genv I_MPI_PIN off"
    flags = [f"-n {start.ranks}", f"-ppn {start.ranks_per_node}", binding]
    if start.scheduler.is_local:
        flags += ["-bootstrap fork", "-hosts 127.0.0.1"]
    return flags


def _open_mpi(start: Start) -> list[str]:
    cpus = start.cpus_per_rank
    binding = f":pe={cpus} --bind-to core" if cpus else " --bind-to none"
    flags = [f"-n {start.ranks}", f"--map-by ppr:{start.ranks_per_node}:node{binding}"]
    if start.scheduler.is_local:
        flags.append("--oversubscribe")
        if os.geteuid() == 0:
            flags.append("--allow-run-as-root")
    else:
        flags.append('"${export_flags[@]}"')  # record.sh fills it.
    if start.scheduler.host_file_in_shell:
        flags.append(f"--hostfile {start.scheduler.host_file_in_shell}")
    return flags


_NOT_OPEN_MPI = "^(?!.*Open MPI)"  # All others descend from MPICH.
LAUNCHERS = {
    "srun": Launcher(
        "srun",
        _srun,
        killed_rank=r"\S+: tasks? [\d,-]+: (?:Killed|Out Of Memory)",
        refusal=r"srun: error: (?:Invalid MPI type|Unable to create step).*",
    ),
    "hydra": Launcher("mpiexec", _hydra, ("HYDRA",), libraries=_NOT_OPEN_MPI),
    "gforker": Launcher(
        "mpiexec.gforker", lambda start: [f"-n {start.ranks}"], libraries=_NOT_OPEN_MPI
    ),
    "intel": Launcher(
        "mpiexec",
        _intel,
        ("Intel(R) MPI",),
        libraries=_NOT_OPEN_MPI,
        # Else it takes the ranks of each node from the scheduler, whatever -ppn says.
        variables="I_MPI_JOB_RESPECT_PROCESS_PLACEMENT=off",
    ),
    "openmpi": Launcher(
        "mpiexec", _open_mpi, ("Open MPI", "OpenRTE"), needs_its_own_mpi=True, libraries="Open MPI"
    ),
    "pals": Launcher(
        "mpiexec",
        _pals,
        ("revision",),
        needs_its_own_mpi=True,
        killed_rank=r"\S+: rank \d+ died from signal 9\b",
    ),
}


def killed_task(log: str) -> str | None:
    """A launcher's message in this log that a rank was killed."""
    return _first_match([launcher.killed_rank for launcher in LAUNCHERS.values()], log)


def refusal_to_start(log: str) -> str | None:
    """A launcher's message in this log on why it started no rank."""
    return _first_match([launcher.refusal for launcher in LAUNCHERS.values()], log)


def _first_match(patterns: Sequence[str], log: str) -> str | None:
    found = re.search("|".join(filter(None, patterns)), log)
    return found[0] if found else None
