"""Strict stand-ins for Polaris's qsub, qstat, qselect, qdel and PALS mpiexec. They run real ranks.

Usage: stand_in.py HOME COMMAND ARGUMENTS. Jobs are folders in HOME/jobs, and none starts while
HOME/busy exists. With HOME/no-history, a job is forgotten as it ends. HOME/shut-down deletes the
jobs that have not started.
replies/ holds what OpenPBS 23.06 really printed.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

home, command, arguments = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
jobs = home / "jobs"


def refuse(message, code):
    print(message, file=sys.stderr)
    sys.exit(code)


def load(job_id):
    return json.loads((jobs / job_id).read_text())


def update(job_id, **fields):
    known = load(job_id) if (jobs / job_id).exists() else {}
    draft = home / f"draft-{os.getpid()}"
    draft.write_text(json.dumps(known | fields))
    draft.replace(jobs / job_id)


def is_known(job_id):
    keeps_history = not (home / "no-history").exists()
    return (jobs / job_id).exists() and (keeps_history or load(job_id)["job_state"] != "F")


def awaited(depend):
    kinds = [each.split(":") for each in depend.split(",")]
    return [(kind, job) for kind, *ids in kinds for job in ids]


def has_run(job_id):
    return "Exit_status" in load(job_id)


def remove(job_id, substate):
    """One that waits for others takes along all that wait for it. Any other leaves them held."""
    was_waiting = shown(job_id)["substate"] == 22
    update(job_id, job_state="F", substate=substate)
    for other in os.listdir(jobs) if was_waiting else ():
        parents = [job for _, job in awaited(load(other)["depend"])]
        if job_id in parents and load(other)["job_state"] != "F":
            remove(other, 92)


def shown(job_id):
    """A dependency is listed until the job that it names has run."""
    job = load(job_id)
    left = [f"{kind}:{each}@pbs" for kind, each in awaited(job["depend"]) if not has_run(each)]
    if job["job_state"] == "Q" and left:
        job |= {"job_state": "H", "substate": 22}
    return {"substate": 10} | job | {"depend": ",".join(left)}


def qsub():
    *options, script = arguments
    directives = re.findall(r"^#PBS (.*)", Path(script).read_text(), re.MULTILINE)
    parser = argparse.ArgumentParser("qsub")
    for required in "NAqo":
        parser.add_argument(f"-{required}", required=True)
    for optional in "jrk":
        parser.add_argument(f"-{optional}", default="")
    for repeated in "lW":
        parser.add_argument(f"-{repeated}", action="append", default=[])
    job = parser.parse_args([word for line in directives for word in shlex.split(line)] + options)
    resources = dict(each.split("=", 1) for each in job.l)
    if resources.keys() != {"select", "walltime", "place", "filesystems"}:
        refuse("qsub: Unknown or missing resource", 187)
    if not re.fullmatch(r"\d\d:\d\d:\d\d", resources["walltime"]):
        refuse("qsub: Illegal attribute or resource value", 166)
    waiting = [name for name in os.listdir(jobs) if load(name)["job_state"] in "QH"]
    if waiting and (job.q == "debug" or (home / "one-job-limit").exists()):
        refuse("qsub: would exceed queue generic's per-user limit of jobs in 'Q' state", 38)
    job_id = f"{len(os.listdir(jobs)) + 1}.polaris-pbs-01.hsn.cm.polaris.alcf.anl.gov"
    attributes = dict(each.split("=", 1) for each in job.W)
    if attributes.keys() - {"depend", "umask"}:
        refuse("qsub: Undefined attribute", 2)
    after = attributes.get("depend", "")
    update(job_id, job_state="Q", Job_Name=job.N, depend=after)
    if not all(is_known(each) for _, each in awaited(after)):  # Yet qsub succeeds.
        update(job_id, job_state="F", substate=92)
    worker = [sys.executable, "-S", __file__, home, "execute", job_id, script, job.o, after]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.Popen(worker, start_new_session=True, **quiet)
    print(job_id)


def execute():
    job_id, script, log, after = arguments
    while (state := shown(job_id)["job_state"]) != "F":
        parents = [load(job) for kind, job in awaited(after) if kind == "afterok"]
        if (home / "shut-down").exists() or any(each.get("Exit_status") for each in parents):
            return update(job_id, job_state="F")
        if state == "Q" and not (home / "busy").exists():
            break
        time.sleep(0.1)
    else:
        return None
    update(job_id, job_state="R")
    # PBS runs a copy, in the home folder, without the submitter's variables.
    copy = home / f"{job_id}.SC"
    copy.write_bytes(Path(script).read_bytes())
    copy.chmod(0o700)
    env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "PBS_JOBID": job_id}
    with open(log, "w") as out:
        done = subprocess.run([copy], cwd=home, env=env, stdout=out, stderr=out, umask=0o077)
    return update(job_id, job_state="F", Exit_status=done.returncode)


def qstat():
    """While HOME/old-cache exists it knows no job, and says so as NCAR's qstat-cache does."""
    if arguments[0] == "-Q":
        return
    asked, is_cached = (
        [each for each in arguments if each[0].isdigit()],
        (home / "old-cache").exists(),
    )
    known = {each: shown(each) for each in asked if is_known(each) and not is_cached}
    print(json.dumps({"timestamp": int(time.time()) - 60 * is_cached, "Jobs": known}, indent=4))
    for each in set(asked) - set(known):
        print(f"qstat: Unknown Job Id {each}", file=sys.stdout if is_cached else sys.stderr)
    sys.exit(153 if len(known) < len(asked) else 0)


def qselect():
    for name in os.listdir(jobs):
        is_named = "-N" not in arguments or load(name)["Job_Name"] == arguments[-1]
        if is_named and load(name)["job_state"] != "F":
            print(name)


def qdel():
    """Of a job that has not started."""
    if load(arguments[-1])["job_state"] == "F":
        refuse(f"qdel: Job has finished {arguments[-1]}", 35)
    remove(arguments[-1], 91)


def mpiexec():
    """Takes PALS's flags alone, and starts the ranks here with MPICH's launcher."""
    parser = argparse.ArgumentParser("mpiexec", allow_abbrev=False)
    for number in ("-n", "--ppn"):
        parser.add_argument(number, type=int, required=True)
    parser.add_argument("--depth", type=int, default=1)
    parser.add_argument("--cpu-bind", required=True)
    parser.add_argument("--no-transfer", action="store_true", required=True)
    parser.add_argument("--no-vni", action="store_true")
    parser.add_argument("--env", action="append")
    parser.add_argument("program", nargs=argparse.REMAINDER)
    launch = parser.parse_args(arguments)
    kind, *lists = launch.cpu_bind.split(":")
    is_bound = len(lists) == launch.ppn if kind == "list" else kind in ("depth", "none")
    if launch.n % launch.ppn or launch.ppn * launch.depth > 64 or not is_bound:
        refuse("mpiexec: cannot place the ranks", 1)
    hydra = Path(sys.executable).with_name("mpiexec")
    here = ["-launcher", "fork", "-hosts", "127.0.0.1"]
    os.execv(hydra, [hydra, "-n", str(launch.n), *here, *launch.program])


globals()[command]()
