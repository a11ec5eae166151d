"""The cautions of a site, and of a division, that concern a run."""

import shlex
from pathlib import Path

from hpcckpt.config.sites import Caution
from hpcckpt.plan.division import doubt_about_processes
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.server_cache import cautions_on_server_cache


def cautions_for(plan: Plan) -> list[str]:
    found = [each.text for each in plan.site.cautions if _concerns(each, plan)]
    found += cautions_on_server_cache(plan)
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
