"""Warnings to show before a run is submitted: it can run, but may not give what is wanted."""

import shlex
from pathlib import Path

from hpcckpt.config.sites import Caution
from hpcckpt.plan.division import doubt_about_processes
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.server_cache import cautions_on_server_cache


def cautions_for(plan: Plan) -> list[str]:
    found = [each.text for each in plan.site.cautions if _concerns(each, plan)]
    found += cautions_on_server_cache(plan)
    if plan.settings.elastic and not plan.settings.hpc:
        found.append(
            "if --elastic relaunches the write, the run is invalid, since MLPerf allows only one "
            "launch of it. Add --hpc to allow more."
        )
    return list(filter(None, [*found, doubt_about_processes(plan.division_entry())]))


def _concerns(caution: Caution, plan: Plan) -> bool:
    if max(each.nodes for each in plan.job_layouts) < caution.min_nodes:
        return False
    python_has_prefix = len(shlex.split(plan.settings.python)) > 1
    if caution.unless_container and python_has_prefix:
        return False
    if caution.unless_below:
        # Resolved, since a site's short names for its file systems are often links.
        return not Path.cwd().is_relative_to(Path(caution.unless_below).expanduser().resolve())
    return True
