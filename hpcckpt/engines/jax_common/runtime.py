"""Starts jax.distributed from the ranks, and describes a layout in JAX's terms."""

import os
import socket
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

from hpcckpt.engines.engine import Hardware, Ranks
from hpcckpt.errors import Failure
from hpcckpt.workload.layout import Layout

NAME = "jax"


def start(ranks: Ranks, hardware: Hardware) -> str:
    """Returns the kind of device that holds the state."""
    # gRPC would send node-to-node traffic to the proxy, and hang.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    on_gpus, devices = hardware.on_gpus, hardware.devices_per_rank
    # A named platform makes JAX fail where it would otherwise fall back to the CPU.
    jax.config.update("jax_platforms", f"{hardware.gpu_backend},cpu" if on_gpus else "cpu")
    jax.config.update("jax_num_cpu_devices", 1 if on_gpus else devices)
    jax.config.update("jax_enable_x64", True)  # Else 64-bit leaves are narrowed in silence.
    jax.config.update("jax_enable_preemption_service", False)  # It swallows SIGTERM.

    first = ranks.local_rank * devices
    gpus = list(hardware.gpu_order[first : first + devices] or range(first, first + devices))
    one_node = ranks.local_size == ranks.size
    address = ranks.from_first(lambda: _free_address(one_node, hardware.host_suffix))
    jax.distributed.initialize(
        address,
        ranks.size,
        ranks.rank,
        local_device_ids=gpus if on_gpus else None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    _silence_native_stdout()
    found = _local_devices(hardware)
    if len(found) != devices or jax.process_index() != ranks.rank:
        raise Failure(
            f"rank {ranks.rank} became JAX process {jax.process_index()} with {len(found)} "
            f"device(s), not {devices}. Check --devices-per-rank and the site's gpu_order."
        )
    multihost_utils.sync_global_devices("hpcckpt")  # Connects and compiles before any clock.
    return f"{found[0].platform}: {found[0].device_kind}" if on_gpus else "cpu"


def shardings(layout: Layout) -> list[jax.sharding.NamedSharding]:
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    names = layout.axis_names
    mesh = jax.sharding.Mesh(np.array(devices).reshape(layout.mesh), names)
    specs = (
        [tuple(names[a] for a in axes) or None for axes in leaf.spec] for leaf in layout.leaves
    )
    return [jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec)) for spec in specs]


def _local_devices(hardware: Hardware) -> list[jax.Device]:
    on_gpus = hardware.on_gpus
    try:
        found = list(jax.local_devices())
    except RuntimeError as error:
        if not on_gpus:
            raise
        found, reason = [], str(error)
    else:
        reason = "it offers only the CPU"
    if on_gpus and not any(device.platform == "gpu" for device in found):
        raise Failure(
            f"--platform gpu, but JAX has no {hardware.gpu_backend} device on "
            f"{socket.gethostname()} ({reason}). Install JAX's GPU plugin, or use --platform cpu."
        )
    return found


def _free_address(one_node: bool, host_suffix: str) -> str:
    """Asks the kernel for a port, since JAX crashes on a busy one."""
    host = socket.gethostname()
    if host_suffix:
        host = host.partition(".")[0] + host_suffix
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1" if one_node else host, 0))
        except OSError as error:
            raise Failure(
                f"JAX's coordinator cannot listen on {host} ({error.strerror}). "
                "Correct host_suffix in the site profile."
            ) from None
        return "{}:{}".format(*probe.getsockname())


def _silence_native_stdout() -> None:
    """Gloo greets from every rank for every group. Python's own output keeps its way out."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w")
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
