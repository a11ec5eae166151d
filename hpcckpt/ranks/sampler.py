"""A thread that samples a rank's I/O counters, and whether the rank is blocked on storage."""

import signal
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.storage.blocked_calls import BlockedCalls, Call, can_see_calls
from hpcckpt.storage.memory import PAGE
from hpcckpt.storage.page_cache import kernel_counters

TICK = 0.2
QUIET_BYTES = 2**18  # Less than this in a tick is only logs, barriers and the sampler's own reads.
# A library that waits while it holds the GIL stops this thread too. That shows as a long gap
# between two samples, in which the process did not compute.
_LONG_GAP, _IDLE_SHARE = 1.0, 0.2


class Counters(NamedTuple):
    """The bytes that have moved so far, by several counts."""

    by_engine: int
    read: int  # This and the next are counted when a system call returns.
    written: int
    fetched: int  # This and the next are counted as the page cache fills, during a call.
    dirtied: int
    written_back: int  # By the whole node, from its page cache.

    @property
    def of_process(self) -> tuple[int, ...]:
        return self.read, self.written, self.fetched, self.dirtied


class Sample(NamedTuple):
    time: float
    counters: Counters
    blocked_since: float | None = None  # The rank has been blocked on storage from then until now.


class Sampler:
    def __init__(self, folders: Sequence[Path], is_node_leader: bool) -> None:
        self.count_of_engine: Callable[[], int] = lambda: 0
        self._calls, self._leads_node = BlockedCalls(folders), is_node_leader
        self._samples: list[Sample] = []
        self._was_suspended = False
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="hpcckpt-sampler", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._last_time, self._last_cpu = time.perf_counter(), time.process_time()
            signal.signal(signal.SIGCONT, self._note_suspension)
            signal.siginterrupt(signal.SIGCONT, False)
            self._thread.start()

    def stop(self) -> None:
        """A thread that is inside a library when Python exits would abort the process."""
        self._stopping.set()
        if self._thread.ident is not None:
            self._thread.join()

    def take(self) -> list[Sample]:
        """The samples since the last call, and a new one, as the step may have ended in a gap."""
        self._add(self.sample())
        with self._lock:
            samples, self._samples = self._samples, []
        return samples

    def could_see_waits(self) -> bool:
        """Whether it could since the last call. A suspended job looks blocked on storage."""
        was_suspended, self._was_suspended = self._was_suspended, False
        return self._thread.is_alive() and can_see_calls() and not was_suspended

    def _note_suspension(self, *_: object) -> None:
        self._was_suspended = True

    def sample(self) -> Sample:
        own = kernel_counters()
        node = kernel_counters("/proc/vmstat") if self._leads_node else {}
        of_process = (own.get(name, 0) for name in ("rchar", "wchar", "read_bytes", "write_bytes"))
        written_back = node.get("nr_written", 0) * PAGE
        counters = Counters._make([self.count_of_engine(), *of_process, written_back])
        return Sample(time.perf_counter(), counters)

    def _run(self) -> None:
        last, last_calls, has_looked = self.sample(), set[Call](), False
        free_until = last.time
        # The ranks of a node share their clock, so they all wake at the same moments.
        while not self._stopping.wait(TICK - time.perf_counter() % TICK):
            now = self.sample()
            pairs = zip(now.counters.of_process, last.counters.of_process, strict=True)
            is_quiet = all(new - old < QUIET_BYTES for new, old in pairs)
            # Looking at every thread is the costly part, so a computing rank skips every other.
            has_looked = is_quiet and bool(last_calls or not has_looked)
            calls = self._calls.now() if has_looked else set()
            if calls & last_calls:
                now = now._replace(blocked_since=free_until)
            elif last_calls:
                free_until = last.time
            if not is_quiet or (has_looked and not calls):
                free_until = now.time
            self._add(now)
            last, last_calls = now, calls

    def _add(self, sample: Sample) -> None:
        cpu = time.process_time()
        with self._lock:
            gap = sample.time - self._last_time
            if gap > _LONG_GAP and cpu - self._last_cpu < _IDLE_SHARE * gap:
                sample = sample._replace(blocked_since=self._last_time)
            self._samples.append(sample)
            if gap > 0:
                self._last_time, self._last_cpu = sample.time, cpu
