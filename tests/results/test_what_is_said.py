"""A report says what was recorded, and no more."""

import shutil
import socket
from datetime import UTC, datetime, timedelta

from tests.support import collected, edit_json, hpcckpt
from tests.synthetic import make_run


def read_again(run, days=0):
    """Adds a second complete read, so many days after the first."""

    def later(fields, *names):
        for name in names:
            fields[name] = (datetime.fromisoformat(fields[name]) + timedelta(days, 60)).isoformat()

    def move(record):
        later(record, "invocation_start_time", "invocation_end_time")
        for step in record["steps"]:
            later(step, "start_time")

    shutil.copytree(run / "invocations/002-read", run / "invocations/003-read")
    edit_json(run / "invocations/003-read/metadata.json", move)


def test_every_command_gives_one_verdict_on_a_launch_that_could_not_close_its_record():
    start = datetime.now(UTC) - timedelta(minutes=4)
    run = make_run("runs/run", "site=local hpc=true checkpoints=1", start=start)
    read_again(run)
    never_closed = {"status": "running", "job_id": f"{2**22 + 1}@{socket.gethostname()}"}
    edit_json(run / "invocations/002-read/metadata.json", lambda r: r.update(never_closed))
    assert hpcckpt("history runs --json").json["runs"][0]["valid"]
    assert hpcckpt("compare --json", run, run).json["verdicts"] == ["VALID"] * 2
    assert collected(run)["valid"]
