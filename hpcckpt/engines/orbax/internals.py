"""The private names of Orbax and TensorStore on which this engine relies.

A release may rename any of them. The figure that depends on it is then unknown, or an error.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Literal

import jax
import tensorstore
from orbax.checkpoint import type_handlers

from hpcckpt.errors import Failure

SMALL_FILES = ("_CHECKPOINT_METADATA", "commit_success.txt", "orbax.checkpoint", "_METADATA")
LARGEST_IN_INDEX = 1024  # OCDBT keeps chunks up to this size in its index, which it compresses.
_OWN_IO_EVENT = "/worker/total_duration_secs"
_COLLECT_METRICS = "experimental_collect_matching_metrics"
_BYTES_METRIC = "/tensorstore/kvstore/file/bytes_{direction}"
_FSYNC_SETTING = "file_io_sync"


@contextlib.contextmanager
def watching_own_io(on_end: Callable[[], None]) -> Iterator[threading.Event]:
    """Calls `on_end`, and sets the event, when Orbax reports that this rank's I/O has ended.

    Orbax itself returns only after a barrier, which hides a slow node.
    """
    has_ended = threading.Event()

    def listen(event: str, duration_secs: float, **_: str | int) -> None:
        if event.endswith(_OWN_IO_EVENT):
            has_ended.set()
            on_end()

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield has_ended
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def file_bytes(direction: Literal["read", "written"]) -> int:
    """What this process has moved so far. It stays 0, which means unknown, without the metric."""
    try:
        metrics = getattr(tensorstore, _COLLECT_METRICS)(_BYTES_METRIC.format(direction=direction))
        return sum(int(entry["value"]) for metric in metrics for entry in metric["values"])
    except (AttributeError, KeyError, TypeError):
        return 0


def tensorstore_fsyncs(ocdbt: bool) -> bool:
    try:
        return bool(type_handlers.get_ts_context(use_ocdbt=ocdbt)[_FSYNC_SETTING].to_json())
    except (AttributeError, KeyError, ValueError) as error:
        raise Failure(
            f"cannot tell whether this Orbax and TensorStore fsync their files ({error}). "
            "Install earlier releases of them, or use --engine orbax-direct."
        ) from None
