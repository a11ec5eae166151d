"""Starts jax.distributed from the ranks, and describes a layout in JAX's terms."""

import functools
import os
import socket
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

from hpcckpt.engines.engine import Ranks
from hpcckpt.engines.jax_common import pinned
from hpcckpt.engines.runtime import RuntimeSetup
from hpcckpt.errors import Failure
from hpcckpt.workload.layout import Layout

NAME = "jax"


def start(ranks: Ranks, setup: RuntimeSetup) -> str:
    """Returns the kind of device that holds the state."""
    # gRPC would send node-to-node traffic to the proxy, and hang. JAX warns of any such name.
    for name in [name for name in os.environ if "_proxy" in name.lower()]:
        del os.environ[name]
    on_gpus, devices = setup.on_gpus, setup.devices_per_rank
    if on_gpus:
        pinned.raise_limit(os.environ)
    # A named platform makes JAX fail where it would otherwise fall back to the CPU.
    jax.config.update("jax_platforms", f"{setup.gpu_backend},cpu" if on_gpus else "cpu")
    jax.config.update("jax_num_cpu_devices", 1 if on_gpus else devices)
    jax.config.update("jax_enable_x64", True)  # Else 64-bit leaves are narrowed in silence.
    jax.config.update("jax_enable_preemption_service", False)  # It swallows SIGTERM.

    first = ranks.local_rank * devices
    gpus = list(setup.gpu_order[first : first + devices] or range(first, first + devices))
    address = setup.rendezvous.address
    _set_up_cpu_collectives(setup)
    jax.distributed.initialize(
        address,
        ranks.size,
        ranks.rank,
        local_device_ids=gpus if on_gpus else None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    _silence_native_stdout()
    sys.unraisablehook = _unless_the_loop_is_closed
    found = _local_gpus(setup.gpu_backend) if on_gpus else jax.local_devices()
    if len(found) != devices or jax.process_index() != ranks.rank:
        raise Failure(
            f"rank {ranks.rank} became JAX process {jax.process_index()} with {len(found)} "
            f"device(s), not {devices}. Check --devices-per-rank and the site's gpu_order."
        )
    if setup.needs_collectives:
        multihost_utils.sync_global_devices("hpcckpt")  # Connects before any clock.
    return f"{found[0].platform}: {found[0].device_kind}" if on_gpus else "cpu"


def shardings(layout: Layout) -> list[jax.sharding.NamedSharding]:
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    names = layout.axis_names
    mesh = jax.sharding.Mesh(np.array(devices).reshape(layout.mesh), names)
    specs = (
        [tuple(names[a] for a in axes) or None for axes in leaf.spec] for leaf in layout.leaves
    )
    return [jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec)) for spec in specs]


def _local_gpus(backend: str) -> list[jax.Device]:
    try:
        found, reason = list(jax.local_devices()), "it offers only the CPU"
    except RuntimeError as error:
        found, reason = [], str(error)
    if not any(device.platform == "gpu" for device in found):
        raise Failure(
            f"--platform gpu, but JAX has no {backend} device on {socket.gethostname()} "
            f"({reason}). Install JAX's GPU plugin, or use --platform cpu."
        )
    return found


def _set_up_cpu_collectives(setup: RuntimeSetup) -> None:
    """Turns Gloo on only if it is needed, since it connects every rank to every other."""
    if not setup.needs_collectives:
        jax.config.update("jax_cpu_collectives_implementation", None)
        return
    # Gloo would listen wherever the host name leads, and JAX has no public way to tell it better.
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=setup.rendezvous.own_host
    )


def _silence_native_stdout() -> None:
    """Gloo prints a line for every rank and group. Only Python's own output is kept."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w")
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def _unless_the_loop_is_closed(ignored: "sys.UnraisableHookArgs") -> None:
    """After a failed save, each of TensorStore's late callbacks would print this traceback."""
    if str(ignored.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(ignored)
