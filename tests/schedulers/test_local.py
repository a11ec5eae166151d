"""Jobs on this machine, which are known by their process ids."""

import socket
import subprocess

import psutil
import pytest

from hpcckpt.records.rundir import RunDir
from hpcckpt.schedulers.states import JobId, JobState
from tests.support import rendered


@pytest.mark.parametrize(
    ("word", "state"), [("run/write.sh", JobState.RUNNING), ("a-daemon", JobState.ENDED)]
)
def test_another_users_process_is_a_job_only_if_it_runs_a_script(monkeypatch, word, state):
    def denied(process):
        raise psutil.AccessDenied

    run = RunDir.open(rendered(""))
    monkeypatch.setattr(psutil.Process, "cwd", denied)
    with subprocess.Popen(["bash", "-c", "read", word], stdin=subprocess.PIPE) as process:
        job = JobId(f"{process.pid}@{socket.gethostname()}", "name")
        [listed] = run.scheduler.list_jobs({job: run.path}, []).jobs
    assert listed.status.state is state
