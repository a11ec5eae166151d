"""Makes the text of a run's job scripts from their templates."""

import functools
import json
import re
import shlex
from pathlib import Path

import jinja2

from hpcckpt import data_folder, masking, text
from hpcckpt.errors import InputError
from hpcckpt.jobs.launch_command import FoundLauncher, find_launcher, launcher_line
from hpcckpt.plan.plan import FORMAT, Phase, Plan, Script
from hpcckpt.records.close import EXIT_CODES
from hpcckpt.records.rundir import RunDir
from hpcckpt.storage import permissions
from hpcckpt.workload.layout import Layout

_PHASES: dict[Script, tuple[Phase, ...]] = {
    "write": ("write",),
    "read": ("read",),
    "job": ("write", "read"),
}
_DIRECTIVE_PREFIX = re.compile(r"^#[A-Z]+")  # People paste directives with their #SBATCH or #PBS.


class Code(str):
    """Text that goes into a script as it is. All other values are shell-quoted."""


def scripts(run: RunDir) -> dict[str, str]:
    """The text of each script, by its file name."""
    plan, scheduler = run.plan, run.scheduler
    scheduler.check_paths()
    launcher = find_launcher(plan)
    own = Path(plan.site.template) if plan.site.template else None  # The user's own template.
    environment = _environment(own.parent) if own else _shipped_environment()
    try:
        if own and not own.is_file():
            raise jinja2.TemplateError("there is no such file")
        body = environment.get_template(own.name if own else "job.sh.j2")
        jobs: list[Script] = [*plan.phases, plan.script_of("write")]
        rendered = {f"{job}.sh": body.render(_context(run, job, launcher)) for job in jobs}
    except (jinja2.TemplateError, UnicodeDecodeError) as error:
        raise InputError(f"template {own}: {error}.") from None
    rendered["record.sh"] = environment.get_template("record.sh.j2").render(
        run_id=plan.run_id,
        format=FORMAT,
        time_limit=plan.settings.walltime,
        job_id=scheduler.job_id_in_shell,
        cluster=scheduler.cluster_in_shell,
        python=plan.settings.python,
        masked_python=masking.mask_command(plan.settings.python),
        masked_lines={
            line: masking.mask_command(line) for line in plan.site.setup + plan.site.mount
        },
        secrets=plan.mask.secrets,
        secret_name=masking.SECRET_NAME,
        shortest_secret=masking.SHORTEST_SECRET,
        hidden=masking.HIDDEN,
        exit_stopped=EXIT_CODES["stopped"],
        write_args=json.dumps(plan.mlperf_args("write")),
        read_args=json.dumps(plan.mlperf_args("read")),
    )
    return rendered


def _environment(*own_folders: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*own_folders, data_folder("templates")]),
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Code) else shlex.quote(str(value)),
        comment_start_string="{##",  # Bash's ${#array[@]} would open a comment.
        comment_end_string="##}",
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"code": Code, "quoted": shlex.quote}
    return environment


_shipped_environment = functools.cache(_environment)  # A study compiles its templates only once.


def _context(run: RunDir, job: Script, launcher: FoundLauncher) -> dict[str, object]:
    """The variables of a template. Users' own templates depend on every one of them."""
    plan, settings, site = run.plan, run.plan.settings, run.plan.site
    layouts = [plan.layout(phase) for phase in _PHASES[job]]
    nodes = max(layout.nodes for layout in layouts)
    ranks_per_node = max(layout.ranks_per_node for layout in layouts)
    gpu_directive, gpu_resource = _gpu_request(plan, layouts)
    chunk = site.chunk_resources.replace("{ranks}", str(ranks_per_node))
    chunk = ":".join(part for part in (chunk, gpu_resource) if part)
    directives = [*site.directives, gpu_directive] if gpu_directive else site.directives
    afterwards = {
        "write": "avoid-writers" if settings.avoid_writers else "",
        "read": "" if settings.keep else "clean-after-read",
    }
    return {
        "run_id": plan.run_id,
        "run_dir": run.path,
        "job": job,
        "job_name": run.job_name(job),
        "scheduler": site.scheduler,
        "site": site,
        "settings": settings,
        "nodes": nodes,
        "ranks_per_node": ranks_per_node,
        "cpus_per_rank": site.node_cpus // ranks_per_node,
        "select": f"{nodes}:{chunk}" if chunk else nodes,
        "walltime": text.clock(settings.walltime),
        "account": settings.account,
        "queue": plan.queue,
        "log": str(run.scheduler_log(job)),
        "umask": f"{permissions.umask():03o}",  # The plan is written under it.
        "directives": [_DIRECTIVE_PREFIX.sub("", each.strip()).strip() for each in directives],
        "setup": [*site.setup, *site.mount],
        "environment": {name: Code(expanding(value)) for name, value in site.environment.items()},
        "python": settings.python,
        "relaunches": settings.relaunches,
        "launches": [
            {
                "phase": phase,
                "launcher": launcher_line(plan, launcher, plan.layout(phase)),
                "elastic": settings.elastic and phase == "write",
                "afterwards": afterwards[phase],
            }
            for phase in _PHASES[job]
        ],
    }


def _gpu_request(plan: Plan, layouts: list[Layout]) -> tuple[str, str]:
    """The directive, and the resource of a PBS chunk, that ask for GPUs. Either may be empty."""
    site, pattern = plan.site, plan.site.traits.gpu_request
    # Slurm refuses a job that asks in two ways, so add nothing to a profile's own request.
    already_asks = re.search(pattern, "\n".join([*site.directives, site.chunk_resources]))
    if plan.settings.platform != "gpu" or already_asks:
        return "", ""
    used = max(layout.ranks_per_node * layout.devices_per_rank for layout in layouts)
    # A job numbers its GPUs from 0, so it must hold all of them up to the highest that it uses.
    gpus = str(max(site.gpu_order[:used]) + 1 if site.gpu_order else used)
    return site.gpu_directive.replace("{gpus}", gpus), site.gpu_resource.replace("{gpus}", gpus)


def expanding(value: str) -> str:
    """A shell word in which $NAME and ${NAME} are expanded, \\$ is a $, and all else is text."""
    pieces = re.split(r"(?<!\\)\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", value)
    words = []
    for index, piece in enumerate(pieces):
        if piece:
            is_text = index % 3 == 0
            words.append(shlex.quote(piece.replace("\\$", "$")) if is_text else f'"${{{piece}-}}"')
    return "".join(words) or "''"
