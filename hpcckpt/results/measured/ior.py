"""The shell command with which IOR does what the engine `raw` did in a run, or would have."""

import math
import re
import shlex

from hpcckpt.engines import ENGINES
from hpcckpt.engines.spec import IorRun
from hpcckpt.masking import mask_command
from hpcckpt.plan.plan import Plan
from hpcckpt.results.measured.run import MeasuredRun
from hpcckpt.schedulers.launchers import LAUNCHERS, Start


def ior_command(plan: Plan, run: MeasuredRun) -> str:
    specs = [*plan.specs, *(kind() for kind in ENGINES.values())]
    cpus_per_rank = plan.site.node_cpus // plan.write.ranks_per_node
    stripe_unit = math.lcm(*(each.size for each in run.folder_layout if each.size))
    ior = next(filter(None, (s.as_ior(plan.write, cpus_per_rank, stripe_unit) for s in specs)))
    folder, before = plan.settings.checkpoint_folder, []
    if any(plan.settings.striping) and run.machine:  # Else the folder's own layout holds.
        folder += f"/ior-{plan.run_id}"
        before = [["mkdir", "-p", folder]]
        before += filter(None, [run.filesystem.command_to_stripe(folder, run.machine.striping)])
    count = run.write.writes if run.write else plan.most_kept
    words = ["ior", *ior.options, "-i", str(count), "-o", f"{folder}/ior"]
    launch = f"{_launcher(plan, ior, run.versions.get('mpi', ''))} {shlex.join(words)}"
    return " && ".join([*map(shlex.join, before), launch])


def _launcher(plan: Plan, ior: IorRun, mpi: str) -> str:
    site = plan.site
    launcher = LAUNCHERS.get(site.launcher) or next(
        each for each in LAUNCHERS.values() if each.libraries and re.search(each.libraries, mpi)
    )
    # IOR is built on the site's own MPI, and its tasks have one thread each.
    start = Start(site.traits, ior.nodes, ior.tasks_per_node, cpus_per_rank=0, needs_pmi2=False)
    line = launcher.line(site.launcher_command or launcher.command, start, site.launcher_args)
    return mask_command(line) if site.launcher_args else line
