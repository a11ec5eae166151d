"""Runs another program and takes its answer as it comes."""

import subprocess
from collections.abc import Mapping
from typing import NamedTuple

NO_ANSWER = -1


class Reply(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        return " ".join((self.err or self.out).split()) or f"exit status {self.code}"


def call(*argv: str, env: Mapping[str, str] | None = None, timeout: float = 120) -> Reply:
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=env,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return Reply(NO_ANSWER, "", f"{argv[0]} timed out after {timeout:g} s")
    except OSError as error:
        return Reply(127, "", f"{argv[0]}: {error.strerror}")
    return Reply(done.returncode, done.stdout, done.stderr)
