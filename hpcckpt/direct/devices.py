"""What depends on whether an array lies in a device's own memory, as on a GPU."""

import contextlib
from collections.abc import Iterator

import jax

# Parts of this size move between host and device. Larger ones would gain nothing on any bus.
MOST_PART_BYTES = 128 * 2**20


def has_own_memory(device: jax.Device) -> bool:
    """Whether it is no CPU. Tests make it true of the CPU, to run the GPUs' code there."""
    return bool(device.platform != "cpu")


def is_on_device(sharding: jax.sharding.Sharding) -> bool:
    """Whether the array lies in a device's own memory, and is not offloaded to the host's."""
    device = next(iter(sharding.device_set))
    return has_own_memory(device) and not (sharding.memory_kind or "").endswith("_host")


@contextlib.contextmanager
def moving_bytes() -> Iterator[None]:
    """Keeps JAX from narrowing a type that has been decided on, and from guarding a transfer.

    The script has asked for these transfers, and the settings of its thread reach none of ours.
    """
    with jax.enable_x64(True), jax.transfer_guard("allow"):
        yield
