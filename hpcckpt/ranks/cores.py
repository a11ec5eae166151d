"""The cores that a rank may use, and how busy they were."""

import contextlib
import math
import platform
import re
from pathlib import Path
from typing import NamedTuple

import psutil

from hpcckpt.ranks.world import World


class CoreTimes(NamedTuple):
    """The seconds that this rank's cores have spent since the boot, on any program."""

    idle: float
    total: float

    def busy_share_since(self, before: "CoreTimes") -> float | None:
        """The share of the time that they were busy. None if a sandbox's counters stand still."""
        total = self.total - before.total
        return min(1.0, max(0.0, 1 - (self.idle - before.idle) / total)) if total > 0 else None


class Cores:
    def __init__(self, world: World) -> None:
        self._own = psutil.Process().cpu_affinity()
        of_node = set().union(*world.node_comm.allgather(set(self._own)))
        # Ranks may share cores, so each counts its even part of the node's.
        self.count = min(len(of_node), _cgroup_quota()) / world.local_size

    def times(self) -> CoreTimes:
        of_cores = psutil.cpu_times(percpu=True)
        own = [of_cores[core] for core in self._own if core < len(of_cores)]
        return CoreTimes(sum(each.idle + each.iowait for each in own), sum(map(sum, own)))


def _cgroup_quota() -> float:
    with contextlib.suppress(OSError, ValueError):  # It says "max" where there is none.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    return math.inf


def describe_cpu() -> str:
    name = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            name = found[1]
    return f"{name}, {psutil.cpu_count()} CPUs"
