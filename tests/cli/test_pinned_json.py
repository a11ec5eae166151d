"""The JSON of every command, with its values, from examples that the two releases stored.

Programs read these fields, so the files in tests/pinned are never made anew. A later version may
add fields and reword sentences. Where a judgement is corrected, edit that value by hand.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, hpcckpt

COMMANDS = {
    "run-0.1": "collect first/run",
    "run-0.2": "collect second/run",
    "study": "collect second/study",
    "tune": "collect second/tune",
    "history": "history second/nights --threshold 10%",
    "compare": "compare second/nights/1 second/nights/4 --threshold 10%",
    "compare-releases": "compare first/run second/run",
    "validate": "validate second/mlperf",
    "status": "status second/study",
}
SENTENCES = {"message", "why", "evidence", "cure", "remark", "conclusion", "orbax_code", "doubt"}
SENTENCES |= {"workload"}
LISTS_OF_SENTENCES = {"notes", "judgement", "problems", "doubts"}


def differences(pinned, now, path=""):
    name = path.rpartition("/")[2]
    if name in SENTENCES:
        is_same = isinstance(now, str) and bool(now) == bool(pinned)
    elif name in LISTS_OF_SENTENCES:
        is_same = all(isinstance(each, str) for each in now) and (bool(now) or not pinned)
    elif isinstance(pinned, dict) and isinstance(now, dict):
        for key, value in pinned.items():
            yield from differences(value, now.get(key, "is gone"), f"{path}/{key}")
        return
    elif isinstance(pinned, list) and isinstance(now, list) and len(pinned) == len(now):
        for index, pair in enumerate(zip(pinned, now, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
        return
    else:
        is_same = now == (pytest.approx(pinned) if isinstance(pinned, float) else pinned)
    if not is_same:
        yield f"{path}: {pinned!r:.200}, and now {now!r:.200}"


def printed_by(command):
    shutil.copytree(ROOT / "tests/format-1/run", "first/run")
    shutil.copytree(ROOT / "tests/release-0.2", "second")
    outcome = hpcckpt(f"{command} --json")
    content = json.loads(outcome.out.replace(str(Path.cwd()), "HERE"))
    return {"exit_code": outcome.code, "json": content}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_field_keeps_its_value(name):
    pinned = json.loads((ROOT / f"tests/pinned/{name}.json").read_text())
    assert list(differences(pinned, printed_by(COMMANDS[name]))) == []
