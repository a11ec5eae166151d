"""Closes a launch's record: python -m hpcckpt.records.close LAUNCH STATUS CAUSE JOB_SIGNAL

A job script calls this when its launcher has ended and the ranks have not recorded success. It
looks for the cause in the log, prints it if no rank has, and exits as EXIT_CODES says.
"""

import re
import sys
from pathlib import Path

import msgspec

from hpcckpt.records.launch import Ending, Launch
from hpcckpt.records.metadata import Cause, Status
from hpcckpt.records.stored import DamagedRecord
from hpcckpt.schedulers.launchers import killed_task, refusal_to_start

EXIT_CODES: dict[Status, int] = {"ok": 0, "stopped": 75, "failed": 1}
ABORT_NOTICE = "hpcckpt: ending the other ranks"
# What faulthandler prints as it ends a rank. The main thread comes last, innermost call first.
_HUNG_RANK = re.compile(r"Timeout \([\d:.]+\)!.*first\):\s+File ([^\n]+)", re.DOTALL)
_MPI_COMPLAINT = re.compile(r".*(PMI|MPI_Init).*")
_USUAL_CAUSE = "Too little memory is the usual cause; hpcckpt datasize tells what a node needs"


def close(launch: Launch, of_script: Ending, job_was_signalled: bool) -> Ending:
    """`of_script` is the ending as the script sees it. One that a rank has recorded comes first."""
    if launch.load().status == "ok":
        return Ending("ok")
    first = of_script if launch.claim_ending(of_script) else launch.ending() or of_script
    ending = first if job_was_signalled else _cause_in_log(launch, first, of_script)
    try:
        launch.close(ending)
    except OSError as error:
        # This is also why no rank recorded a cause, so the script's guess is not shown. A relaunch
        # could record nothing either.
        print(f"hpcckpt: could not record the end of {launch.name}: {error.strerror}.", flush=True)
        return Ending("failed", ending.error)
    if ending.error and (ending is of_script or ending is not first):
        print(f"hpcckpt: {ending.error}", flush=True)
    return ending


def _cause_in_log(launch: Launch, ending: Ending, of_script: Ending) -> Ending:
    """Improves on the recorded cause: a killed rank records none, and the rest only a signal."""
    log = launch.log.read_text(errors="replace") if launch.log.exists() else ""
    if refusal := refusal_to_start(log):
        return Ending("failed", f"the ranks were not started: {refusal}")
    # Ranks that die after this notice were killed by our own abort.
    if killed := killed_task(log.partition(ABORT_NOTICE)[0]):
        phase = launch.name.partition("-")[2]
        cause = f"a rank was killed in the {phase} phase: {killed}. {_USUAL_CAUSE}"
        return msgspec.structs.replace(ending, error=cause)
    if ending is of_script and (stuck := _HUNG_RANK.search(log)):
        cause = f"a rank hung inside a library, at {stuck[1]} (--timeout sets the limit)"
        return msgspec.structs.replace(ending, error=cause)
    if ending is of_script and not launch.load().hosts:
        cause = "the ranks ended as they were starting, and none recorded why"
        if complaint := _MPI_COMPLAINT.search(log):
            cause = (
                f"MPI did not start: {complaint[0].strip()[:300]}. The launcher may not fit "
                "mpi4py's MPI library, which hpcckpt doctor checks"
            )
        return Ending(ending.status, cause)
    if ending.cause is Cause.SIGNAL:
        guess = "The job was not cancelled, so perhaps another rank was killed first"
        return msgspec.structs.replace(ending, error=f"{ending.error}. {guess}. {_USUAL_CAUSE}")
    return ending


if __name__ == "__main__":
    folder, status, cause, job_signal = sys.argv[1:]
    kind = Cause.SIGNAL if job_signal else Cause.KILLED
    of_script = Ending("stopped" if status == "stopped" else "failed", cause, cause=kind)
    try:
        sys.exit(EXIT_CODES[close(Launch(Path(folder)), of_script, bool(job_signal)).status])
    except DamagedRecord as error:
        sys.exit(f"hpcckpt: {error}")
