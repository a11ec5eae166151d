"""The one clock that times a save or a restore on a rank, stage by stage."""

import threading
import time
from typing import NamedTuple

from hpcckpt.storage.stages import Stage

_ORDER = list(Stage)


class Timing(NamedTuple):
    """One rank's times for one step."""

    seconds: float
    blocking_seconds: float  # Until training could have gone on.
    cpu_seconds: float
    stages: dict[Stage, float]  # They sum to `seconds`.
    start: float  # By `perf_counter`.
    cores: float = 0  # How many the rank may use.
    busy_share: float | None = None  # The share of those cores' time that any program used.

    @property
    def own_seconds(self) -> float:
        """The time until the rank's own data had moved. A slow node shows here."""
        return self.seconds - self.stages.get(Stage.WAIT, 0) - self.stages.get(Stage.COMMIT, 0)


class Clock:
    """Engines say when a stage begins; they never see the time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.start(Stage.COPY)

    def start(self, stage: Stage) -> None:
        self._unblocked_at: float | None = None
        self._cpu_at_start = time.process_time()
        self._began = {stage: time.perf_counter()}

    def begin_stage(self, stage: Stage) -> None:
        """Ignores a stage that comes before the current one, since two threads may report."""
        with self._lock:
            current = next(reversed(self._began))
            if _ORDER.index(stage) > _ORDER.index(current):
                self._began[stage] = time.perf_counter()

    def unblock(self) -> None:
        """Notes that a background save has returned control to the caller."""
        self._unblocked_at = time.perf_counter()

    def stop(self) -> Timing:
        with self._lock:
            began, end = dict(self._began), time.perf_counter()
        start, *later = began.values()
        ends = dict(zip(began, [*later, end], strict=True))
        return Timing(
            seconds=end - start,
            blocking_seconds=(self._unblocked_at or end) - start,
            cpu_seconds=time.process_time() - self._cpu_at_start,
            stages={stage: ends[stage] - began[stage] for stage in began},
            start=start,
        )
