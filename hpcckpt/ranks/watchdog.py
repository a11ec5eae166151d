"""Ends the whole job, with the cause on record, when this rank fails, hangs or is signalled."""

import contextlib
import errno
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
from typing import NamedTuple, NoReturn

from hpcckpt.errors import Failure, InputError
from hpcckpt.plan.plan import Phase
from hpcckpt.records.close import ABORT_NOTICE, EXIT_CODES
from hpcckpt.records.launch import Ending, Launch
from hpcckpt.records.metadata import Cause, Checkpoint, Status

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_GRACE_WHILE_WAITING = 2.0  # Lets the rank that hangs report before those that wait for it.
_LAST_RESORT = 10.0  # Seconds after a deadline at which the rank exits without a record.


class _Task(NamedTuple):
    what: str
    limit: float
    deadline: float
    reading: Checkpoint | None


class Watchdog:
    """A context manager around all of a rank's work. Its thread watches deadlines and signals."""

    def __init__(self, phase: Phase, launch: Launch | None, elastic: bool, limit: float) -> None:
        self.launch = launch
        self.started = time.monotonic()
        self.rank: int | None = None
        self.abort_job: Callable[[int], object] = os._exit
        self.is_waiting: Callable[[], bool] = lambda: False
        self._phase = phase
        self._resumable: Status = "stopped" if elastic else "failed"
        self._ending = threading.Lock()
        self.begin_task("starting Python and MPI", limit)

    def begin_task(self, what: str, limit: float, reading: Checkpoint | None = None) -> None:
        """Names the task that must end within `limit` seconds.

        If it fails or hangs while `reading` a checkpoint, that one goes on record as unreadable.
        """
        self._task = _Task(what, limit, time.monotonic() + limit, reading)
        # A library that hangs while it holds the GIL, as h5py does, stops the watching thread too.
        faulthandler.dump_traceback_later(limit + _LAST_RESORT, exit=True)

    def __enter__(self) -> "Watchdog":
        # Python's handlers wait for the main thread, which may be deep in C; a pipe does not.
        self._signalled, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        # MPI's start holds the GIL, so until it has ended only the default action can end a rank.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def take_signals(self) -> None:
        """Must follow the start of MPI and of each runtime, which install their own handlers."""
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, Failure):  # A refusal: relaunching would only repeat it.
            cause = Cause.SETTINGS if isinstance(error, InputError) else Cause.ERROR
            self._end(Ending("failed", str(error), self._task.reading, cause))
        if error is not None:
            status = "failed" if isinstance(error, ImportError) else self._resumable
            message = f"{self._where()}: {_describe(error)}"
            is_full = any(os.strerror(code) in message for code in (errno.ENOSPC, errno.EDQUOT))
            details = "" if is_full else "".join(traceback.format_exception(error))
            self._end(Ending(status, message, self._task.reading), details)

    def _watch(self) -> None:
        while True:
            if select.select([self._signalled], [], [], 0.5)[0]:
                number = signal.Signals(os.read(self._signalled, 1)[0])
                if number in _SIGNALS:
                    cause = f"{self._where()}: received {number.name}"
                    self._end(Ending(self._resumable, cause, cause=Cause.SIGNAL))
            task = self._task
            grace = _GRACE_WHILE_WAITING if self.is_waiting() else 0
            if time.monotonic() > task.deadline + grace:
                faulthandler.dump_traceback()
                cause = (
                    f"{self._where()}: not done after {task.limit:g} s, so a rank hangs or the "
                    "storage is very slow (--timeout sets the limit)"
                )
                self._end(Ending(self._resumable, cause, task.reading))

    def _where(self) -> str:
        rank = "a rank" if self.rank is None else f"rank {self.rank}"
        return f"{rank} on {socket.gethostname()}, {self._task.what} in the {self._phase} phase"

    def _end(self, ending: Ending, details: str = "") -> NoReturn:
        """Only the first rank to end prints `details`, or a large job's log would be unreadable."""
        self._ending.acquire()
        signal.alarm(20)  # Kills this rank even if the results disk or MPI hangs below.
        if self.launch is None or self.launch.claim_ending(ending):
            _print_before_abort(f"{details}hpcckpt: {ending.error}")
            with contextlib.suppress(Failure, OSError):
                if self.launch:
                    self.launch.close(ending)
            _print_before_abort(ABORT_NOTICE)
        else:
            if details:  # The first rank's error may be only a consequence of this one.
                _print_before_abort(f"hpcckpt: also {ending.error}")
            time.sleep(5)  # The first rank to end is putting its cause on record.
        # Not a normal exit: a runtime's exit hook may wait minutes for the other ranks.
        self.abort_job(EXIT_CODES[ending.status])
        os._exit(EXIT_CODES[ending.status])


def _print_before_abort(line: str) -> None:
    with contextlib.suppress(OSError):
        print(f"{line}\n", end="", file=sys.stderr, flush=True)  # One write, to stay whole.
    time.sleep(0.2)  # Launchers drop output that is still on its way at an abort.


def _describe(error: BaseException) -> str:
    """The innermost cause, where libraries leave the useful text, or the first naming a file."""
    while error.__cause__ is not None and not getattr(error, "filename", None):
        error = error.__cause__
    message = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
    return f"{type(error).__name__}: {' '.join(message.split())[:1000]}"
