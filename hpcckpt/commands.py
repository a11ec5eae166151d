"""Runs another program and takes its answer as it comes. `--verbose` shows both."""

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
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=env,
            timeout=timeout,
        )
        reply = Reply(done.returncode, done.stdout, done.stderr)
    except subprocess.TimeoutExpired:
        reply = Reply(None, "", f"{argv[0]} timed out after {timeout:g} s")
    except OSError as error:
        reply = Reply(None, "", f"{argv[0]}: {error.strerror}", was_started=False)
    show_reply(reply)
    return reply
