"""Runs other programs, and returns their replies without raising. `--verbose` shows both."""

import contextlib
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_verbose = False


class Reply(NamedTuple):
    code: int | None  # None if the program could not be started, or did not end in time.
    out: str
    err: str
    was_started: bool = True

    @property
    def ok(self) -> bool:
        return self.code == 0

    @property
    def complaint(self) -> str:
        return " ".join((self.err or self.out).split()) or f"exit status {self.code}"

    @property
    def last_error_line(self) -> str:
        """Of a Python that has failed, this is the exception without its traceback."""
        return (self.err.strip().splitlines() or [self.complaint])[-1]


def set_verbose(verbose: bool) -> None:
    global _verbose
    _verbose = verbose


def show_command(argv: Sequence[str]) -> None:
    if _verbose:
        print(f"+ {shlex.join(argv)}", file=sys.stderr, flush=True)


def show_reply(reply: Reply) -> None:
    if _verbose:
        ending = "no answer" if reply.code is None else f"exit status {reply.code}"
        lines = [*reply.out.splitlines(), *reply.err.splitlines(), f"[{ending}]"]
        print(textwrap.indent("\n".join(lines), "  "), file=sys.stderr, flush=True)


def call(*argv: str, env: Mapping[str, str] | None = None, timeout: float = 120) -> Reply:
    show_command(argv)
    try:
        program = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            env=env,
        )
    except OSError as error:
        reply = Reply(None, "", f"{argv[0]}: {error.strerror}", was_started=False)
    else:
        reply = _reply_of(program, argv[0], timeout)
    show_reply(reply)
    return reply


def _reply_of(program: subprocess.Popen[str], name: str, timeout: float) -> Reply:
    """Unlike `subprocess.run`, it gives up on a program that is stuck on a hung file system."""
    try:
        out, err = program.communicate(timeout=timeout)
        return Reply(program.returncode, out, err)
    except subprocess.TimeoutExpired:
        return Reply(None, "", f"{name} timed out after {timeout:g} s")
    finally:
        program.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(1)
        for pipe in filter(None, (program.stdout, program.stderr)):
            pipe.close()
