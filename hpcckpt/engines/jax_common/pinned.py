"""XLA's pools of pinned host memory: one for each GPU's saves, and one for a process's uploads.

A pool grows by regions that double in size, and keeps them until the process ends. All of this
follows XLA's source, and has not been measured.
"""

from collections.abc import Iterable, Mapping, MutableMapping

from hpcckpt.errors import InputError
from hpcckpt.text import GIB, MIB

LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # The limit of each pool.
PREALLOCATE = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"  # Each pool takes its whole limit at once.
_OUR_LIMIT_GIB = 4096  # Out of any GPU's reach. XLA's 64 is less than some GPUs hold.
_PREALLOCATED_GIB = 16  # XLA's limit under PREALLOCATE.
_FIRST_REGION = 2 * MIB
_LARGEST_STAGED = GIB  # A larger upload goes past the pool.
_MOST_WASTED = 128 * MIB  # Less than this may stay attached to a copy, unused.


def raise_limit(environment: MutableMapping[str, str]) -> None:
    """Must come before the backend starts. It keeps the user's own settings."""
    if not preallocates(environment):
        environment.setdefault(LIMIT, str(_OUR_LIMIT_GIB))


def preallocates(environment: Mapping[str, str]) -> bool:
    return environment.get(PREALLOCATE, "").lower() in ("1", "true")


def limit_of(environment: Mapping[str, str]) -> int:
    """The limit in bytes under a profile's environment. A $NAME is known only in the job."""
    typed = environment.get(LIMIT, "")
    if not typed or "$" in typed:
        return GIB * (_PREALLOCATED_GIB if preallocates(environment) else _OUR_LIMIT_GIB)
    if not (typed.isascii() and typed.isdigit()):
        raise InputError(f"environment.{LIMIT}: write {typed!r} in whole GiB, as in 128.")
    return GIB * int(typed)


def pool_holding(copies: Iterable[int]) -> int:
    """The size of a pool once it holds copies of these sizes, made in this order."""
    total, region = 0, _FIRST_REGION
    free: list[int] = []
    for nbytes in copies:
        if not any(room >= nbytes for room in free):
            was_enough = region >= nbytes
            while region < nbytes:
                region *= 2
            free.append(region)
            total += region
            region *= 2 if was_enough else 1
        free.remove(best := min(room for room in free if room >= nbytes))
        if best - nbytes >= min(nbytes, _MOST_WASTED):
            free.append(best - nbytes)
    return total


def pool_staging(largest_upload: int, at_once: int) -> int:
    """The most that a pool grows to, if it stages so many uploads at a time."""
    return 2 * pool_holding([min(largest_upload, _LARGEST_STAGED)] * at_once)
