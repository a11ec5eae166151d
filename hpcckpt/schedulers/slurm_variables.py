"""The environment for Slurm's commands.

Slurm also takes options from variables, and those override a script's directives. A few are passed
on, unless the script sets that option. The rest are withheld, since they would change the job's
size, filter a query, or leak in from an enclosing job.
"""

import os
import re
import shlex
from collections.abc import Sequence

_WITHHELD = re.compile(r"(SBATCH|SRUN|SQUEUE|SINFO|SCANCEL|SACCT|SLURM)_(?!CONF|JWT|CLUSTERS)")
# Each with the spellings of the option that it stands for.
_PASSED_ON = {
    "SBATCH_ACCOUNT": ("--account", "-A"),
    "SBATCH_CONSTRAINT": ("--constraint", "-C"),
    "SBATCH_NETWORK": ("--network",),
    "SBATCH_PARTITION": ("--partition", "-p"),
    "SBATCH_QOS": ("--qos", "-q"),
    "SBATCH_RESERVATION": ("--reservation",),
    "SBATCH_WCKEY": ("--wckey",),
    "SLURM_MPI_TYPE": ("--mpi",),
}
_SBATCH_OR_SRUN_OPTION = re.compile(r"(SBATCH|SRUN)_")
# Other SLURM_ variables, such as SLURM_ROOT and SLURM_TIME_FORMAT, do nothing to a job.
_SLURM_OPTION = re.compile(
    r"SLURM_(ACCOUNT|CONSTRAINT|CPU|DISTRIBUTION|EXCLUSIVE|EXPORT_ENV|GPU|GRES|HINT|MEM|NETWORK"
    r"|NNODES|NPROCS|NTASKS|OVERCOMMIT|PARTITION|QOS|RESERVATION|THREAD|TIMELIMIT|WCKEY)"
)


def directives_of(script: str) -> list[str]:
    return re.findall(r"^#SBATCH\s+(.*)", script, re.MULTILINE)


def values_in(lines: Sequence[str], *spellings: str) -> list[str]:
    """Every value that these directives or commands give to one option."""
    starts = "|".join(f"{each}[= ]" if each.startswith("--") else f"{each} ?" for each in spellings)
    found = re.findall(rf"""(?<!\S)(?:{starts})["']?([^\s"']+)""", "\n".join(lines))
    return list(dict.fromkeys(reversed(found)))[::-1]  # A repeated value keeps its last place.


def environment_for(script: str = "") -> dict[str, str]:
    """The environment for one of Slurm's commands. For sbatch, give the text of the script."""
    return {
        name: value
        for name, value in os.environ.items()
        if not _WITHHELD.match(name) or _is_passed_on(name, script)
    }


def option_for(script: str, variable: str) -> str:
    """The value that a job gets for this variable's option: the script's last, else the user's."""
    values = _script_values(variable, script)
    return values[-1] if values else environment_for(script).get(variable, "")


def ignored_with(script: str) -> list[str]:
    """The user's variables that ask for something that this job will not get, as NAME=VALUE."""
    ignored = []
    for name in sorted(os.environ.keys() - environment_for(script).keys()):
        value = os.environ[name]
        option = "--" + name.partition("_")[2].lower().replace("_", "-")
        in_script = _script_values(name, script) or values_in(directives_of(script), option)
        if value and _is_the_users_request(name) and value not in in_script:
            ignored.append(f"{name}={shlex.quote(value)}")
    return ignored


def _is_passed_on(name: str, script: str) -> bool:
    return name in _PASSED_ON and _is_the_users_request(name) and not _script_values(name, script)


def _is_the_users_request(name: str) -> bool:
    if name == "SLURM_MPI_TYPE":  # The srun that starts an interactive shell sets it to none.
        return "SLURM_JOB_ID" not in os.environ or os.environ[name] != "none"
    if _SLURM_OPTION.match(name):  # Inside a job, these describe that job.
        return "SLURM_JOB_ID" not in os.environ
    return bool(_SBATCH_OR_SRUN_OPTION.match(name))


def _script_values(name: str, script: str) -> list[str]:
    """What the script itself gives to the option that a variable stands for."""
    if name not in _PASSED_ON:
        return []
    lines = directives_of(script) if name.startswith("SBATCH_") else script.splitlines()
    return values_in(lines, *_PASSED_ON[name])
