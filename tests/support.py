"""Drives the product as a user does."""

import json
import os
import shlex
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from click.testing import CliRunner

from hpcckpt.cli import cli
from hpcckpt.engines import ENGINES
from hpcckpt.plan.build import build_plan
from hpcckpt.plan.request import gather
from hpcckpt.records import journal

ROOT = Path(__file__).parents[1]
SMALL = "--size 4MiB --checkpoints 2"
QUICK = f"{SMALL} --engine raw"  # No JAX to import.
ONE_RANK = f"{QUICK} --ranks-per-node 1"
INSTALLED = [
    name
    for name, spec in ENGINES.items()
    if all(find_spec(p.module) for p in spec.packages if p.extra)
]
ALL_ENGINES = f"--engine {','.join(INSTALLED)}"
COLD_IF_DIRECT = {name: "cold" if ENGINES[name]().uses_o_direct else "warm" for name in INSTALLED}
needs_torch = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("transformers")),
    reason='needs the extra: pip install ".[torch]"',
)
each_engine = pytest.mark.parametrize(
    "engine",
    [pytest.param(name, marks=() if name in INSTALLED else needs_torch) for name in ENGINES],
)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        """Both streams, with wrapped lines joined."""
        return " ".join((self.out + self.err).split())

    def expect(self, code, *words):
        assert self.code == code, self.out + self.err
        for word in words:
            assert word in self.text
        return self


def hpcckpt(line, *more):
    """In this process, which saves the imports. An uncaught error fails the test."""
    words = [*shlex.split(line), *map(str, more)]
    result = CliRunner().invoke(cli, words, prog_name="hpcckpt", catch_exceptions=False)
    return Outcome(result.exit_code, result.stdout, result.stderr)


def shell(*argv, timeout=240, **options):
    done = subprocess.run(
        list(map(str, argv)), capture_output=True, text=True, timeout=timeout, **options
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def with_own_mounts(*bash_arguments):
    if shell("unshare", "--mount", "true").code:
        pytest.skip("needs a mount namespace, and so root")
    return shell("unshare", "--mount", "bash", *bash_arguments)


def plan_of(*assignments, sweep=None):
    return build_plan(gather({}, assignments), sweep)


def rendered(line, *more, at="run"):
    hpcckpt(f"render {line}", *more, "--run-dir", at).expect(0)
    return Path(at).absolute()


def launch(run, phase, **options):
    return shell("bash", run / f"{phase}.sh", **options)


def start(*argv):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # A suite that a shell has put in the background ignores SIGINT, and its children would too.
    command = ["env", "--default-signal=INT", *map(str, argv)]
    return subprocess.Popen(command, start_new_session=True, **quiet)


def collected(run):
    return hpcckpt("collect --json", run).json


def records(run):
    paths = sorted(Path(run).glob("invocations/*/metadata.json"))
    return [json.loads(path.read_text()) for path in paths]


def samples(run, launch_name, step):
    return json.loads(Path(run, "invocations", launch_name, "nodes", f"{step}.json").read_text())


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content, indent=2))


def severities(report):
    return {finding["check"]: finding["severity"] for finding in report["findings"]}


def message_of(report, check):
    return " ".join(f["message"] for f in report["findings"] if f["check"] == check)


def checkpoint_folder(run):
    plan = json.loads(Path(run, "plan.json").read_text())
    return Path(plan["settings"]["checkpoint_folder"], f"hpcckpt-{plan['run_id']}")


def files_below(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def flip_a_bit(path, at=1 / 2):
    content = bytearray(path.read_bytes())
    content[int(len(content) * at)] ^= 1
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def executable(path, body):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
    return path


def stand_ins(monkeypatch, **commands):
    """Puts shell scripts of these names first on the PATH."""
    for name, body in commands.items():
        folder = executable(f"bin/{name}", body).parent
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def python_seeing(folder):
    """An interpreter for --python with this folder first on its path."""
    path = shlex.quote(str(Path(folder).absolute()))
    path += "${PYTHONPATH:+:$PYTHONPATH}"
    return executable(f"{folder}/python", f'PYTHONPATH={path} exec {sys.executable} "$@"')


def python_with(code):
    """An interpreter for --python whose ranks run this first, with RANK and PHASE set."""
    Path("injected").mkdir(exist_ok=True)
    Path("injected/sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'hpcckpt.ranks' in sys.orig_argv:\n"
        "    RANK = int(os.environ['PMI_RANK'])\n"
        "    PHASE = 'write' if 'write' in sys.orig_argv else 'read'\n"
        f"    exec({code!r})\n"
    )
    return python_seeing("injected")


def on_call(number, method, action, phase="write", rank=1):
    """Code for `python_with`: one rank does `action` on its nth call of a Transfer method."""
    return f"""
if (RANK, PHASE) == ({rank}, {phase!r}):
    import itertools, pathlib, signal, time
    from hpcckpt.storage.array_files import ArrayTransfer as Transfer
    real, calls = Transfer.{method}, itertools.count(1)
    def faulty(self, *work):
        real(self, *work)
        if next(calls) == {number} and not os.path.exists("mended"):
            {action}
    Transfer.{method} = faulty
"""


def throttled(seconds_per_mib, host=None):
    """Code for `python_with`: a slow disk, on one node or on all. It serves one call at a time."""
    return f"""
import threading, time
turn = threading.Lock()
def slowly(real):
    def call(*arguments):
        count = real(*arguments)
        with turn:
            time.sleep(count / 2**20 * {seconds_per_mib})
        return count
    return call
if {host!r} in (None, os.uname().nodename):
    os.pwritev, os.preadv = slowly(os.pwritev), slowly(os.preadv)
"""


def in_second_step(phase, action, rank=1):
    # The write's first call is its warm-up.
    return python_with(on_call(3 if phase == "write" else 2, phase, action, phase, rank))


def processes_of(run):
    """The script, launchers and ranks of one of the test's own runs."""
    found = []
    for process in psutil.process_iter(["cmdline", "cwd", "status"]):
        named = any(word.startswith(str(run)) for word in process.info["cmdline"] or ())
        if (named or process.info["cwd"] == str(run)) and process.info["status"] != "zombie":
            found.append(process)
    return found


def ranks_of(run):
    ranks = [p for p in processes_of(run) if p.info["cmdline"][1:3] == ["-m", "hpcckpt.ranks"]]
    return sorted(ranks, key=lambda process: process.pid)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def steps_done(run, launch_index):
    found = sorted(Path(run).glob("invocations/*"))[launch_index : launch_index + 1]
    return sum(len(journal.read(launch / "steps.jsonl")) for launch in found)
