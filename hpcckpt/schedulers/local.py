"""This machine: a job is a bash process, and `submit` returns when it has ended."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hpcckpt.commands import Reply, call, show_command, show_reply
from hpcckpt.errors import Failure, InputError
from hpcckpt.schedulers.base import Dependencies, Scheduler
from hpcckpt.schedulers.states import JobId, JobState, JobStatus, ListedJob, Listing, unanswered

if TYPE_CHECKING:
    import psutil

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 30  # From SIGTERM to SIGKILL, as in Slurm.
_libc = ctypes.CDLL(None)


class Local(Scheduler):
    title = "this machine"
    is_local = True
    commands = ("bash",)
    job_id_in_shell = "$$@$HOSTNAME"
    out_of_time_in_log = "job {id} exceeded its walltime"

    def lines_to_queue(self, first: str, then: str | None) -> list[str]:
        return [f"bash {first} &&", f"bash {then}"] if then else [f"bash {first}"]

    def lines_to_queue_study(self, runs: Sequence[tuple[str, str | None]]) -> list[str]:
        return [" ".join(self.lines_to_queue(*scripts)) for scripts in runs]

    def submit(self, script: Path, name: str, after: Dependencies, avoid: Sequence[str]) -> JobId:
        command = ["bash", str(script)]
        show_command(command)
        job = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),  # If we are killed.
        )
        relay = subprocess.Popen(["cat"], stdin=job.stdout, stdout=2, start_new_session=True)
        job_id = f"{job.pid}@{socket.gethostname()}"
        try:
            job.wait(self.walltime)
        except subprocess.TimeoutExpired:
            log = self.run_dir / "logs" / f"{script.stem}.out"
            with contextlib.suppress(OSError), log.open("a") as file:
                print(f"job {job_id} exceeded its walltime", file=file)
        finally:  # Also on Ctrl-C.
            job.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(_GRACE_SECONDS)
                relay.wait(2)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(job.pid, signal.SIGKILL)
            relay.kill()
            relay.wait()
            show_reply(Reply(job.wait(), "", ""))
        return JobId(job_id, name)

    def list_jobs(self, known: Mapping[JobId, Path], names: Collection[str]) -> Listing:
        jobs = [ListedJob(job, _status_of(job, run_dir)) for job, run_dir in known.items()]
        return Listing(jobs, time.time())

    def cancel(self, job: JobId) -> None:
        if process := _process(job, self.run_dir):
            try:
                os.kill(process.pid, signal.SIGTERM)
            except PermissionError:
                raise Failure(
                    f"job {job.number} is another user's. Ask them to cancel it."
                ) from None
            except ProcessLookupError:  # It has just ended.
                pass

    def try_script(self, script: Path) -> str:
        if not (reply := call("bash", "-n", str(script))).ok:
            raise InputError(f"bash cannot read it: {reply.complaint}")
        return "bash can read it"


def _status_of(job: JobId, run_dir: Path) -> JobStatus:
    if (host := job.number.partition("@")[2]) != socket.gethostname():
        return unanswered(f"it ran on {host}", was_asked=False)
    return JobStatus(JobState.RUNNING if _process(job, run_dir) else JobState.ENDED)


def _process(job: JobId, run_dir: Path) -> "psutil.Process | None":
    """The job's process, if it still runs.

    Process ids are reused, so it must work in the run directory or have a file of it open. Those
    of another user cannot be seen, so then its command line must name one of the run's scripts.
    """
    import psutil  # Slow to import, and most commands need only the traits.

    try:
        process = psutil.Process(int(job.number.partition("@")[0]))
        try:
            folders = [Path(process.cwd()), *(Path(f.path).parent for f in process.open_files())]
            return process if run_dir.resolve() in folders else None
        except psutil.AccessDenied:
            scripts = {script.name for script in run_dir.glob("*.sh")}
            return process if scripts & {Path(word).name for word in process.cmdline()} else None
    except psutil.AccessDenied:  # Under hidepid nothing tells, so assume that it runs.
        return process
    except (psutil.Error, OSError, ValueError):
        return None


SCHEDULER = Local
