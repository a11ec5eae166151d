"""Ends the whole job, with the cause on record, when this rank fails, hangs or is signalled."""

import contextlib
import faulthandler
import os
import re
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from hpcckpt.errors import Failure
from hpcckpt.records.metadata import Checkpoint
from hpcckpt.records.rundir import Launch

EXIT_FAILED = 1
EXIT_STOPPED = 75
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_START_UP_LIMIT = 3600.0  # Imports from a busy shared file system can take this long.


class Guard:
    def __init__(self, phase: str, launch: Launch | None, elastic: bool) -> None:
        self.launch = launch
        self.started = time.monotonic()
        self.rank: int | None = None
        self.abort_job: Callable[[int], object] = os._exit
        self._phase = phase
        self._elastic = elastic
        self._ending = threading.Lock()
        self.doing("starting", _START_UP_LIMIT)

    def doing(self, what: str, limit: float, reading: Checkpoint | None = None) -> None:
        self._reading = reading
        self._stage = (what, limit, time.monotonic() + limit)

    @property
    def job_is_ending(self) -> bool:
        return self.launch is not None and (self.launch.path / "ending").exists()

    def __enter__(self) -> "Guard":
        # Python's handlers wait for the main thread, which may be deep in C; a pipe does not.
        self._signalled, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        self.take_signals()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def take_signals(self) -> None:
        """Called again after MPI and JAX start, since they install handlers of their own."""
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, Failure):  # A refusal: relaunching would only repeat it.
            self._end(str(error), resumable=False)
        if error is not None:
            traceback.print_exception(error)
            self._end(f"{self._where()}: {_describe(error)}", not isinstance(error, ImportError))

    def _watch(self) -> None:
        while True:
            if select.select([self._signalled], [], [], 0.5)[0]:
                number = signal.Signals(os.read(self._signalled, 1)[0])
                if number in _SIGNALS:
                    self._end(f"{self._where()}: received {number.name}", signalled=True)
            _, limit, deadline = self._stage
            if time.monotonic() > deadline:
                faulthandler.dump_traceback()
                self._end(
                    f"{self._where()}: not done after {limit:g} s, so a rank hangs or the storage "
                    "is very slow (--timeout sets the limit)"
                )

    def _where(self) -> str:
        rank = "a rank" if self.rank is None else f"rank {self.rank}"
        return f"{rank} on {socket.gethostname()}, {self._stage[0]} in the {self._phase} phase"

    def _end(self, cause: str, resumable: bool = True, signalled: bool = False) -> NoReturn:
        self._ending.acquire()
        signal.alarm(20)  # Kills this rank even if the results disk or MPI hangs below.
        stopped = resumable and self._elastic
        if self._is_first_to_end():
            with contextlib.suppress(OSError):
                print(f"hpcckpt: {cause}", file=sys.stderr, flush=True)
            with contextlib.suppress(Failure, OSError):
                if self.launch:
                    unreadable = None if signalled else self._reading
                    self.launch.close("stopped" if stopped else "failed", cause, unreadable)
            time.sleep(0.3)  # Launchers drop output that is still on its way at an abort.
        else:
            time.sleep(5)
        # Not a normal exit: JAX's exit hook would wait minutes for the other ranks.
        code = EXIT_STOPPED if stopped else EXIT_FAILED
        self.abort_job(code)
        os._exit(code)

    def _is_first_to_end(self) -> bool:
        try:
            if self.launch:
                (self.launch.path / "ending").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def _describe(error: BaseException) -> str:
    """The innermost cause, which is where Orbax leaves the useful text."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
    return f"{type(error).__name__}: {' '.join(message.split())[:1000]}"
