"""The commands that show and check a plan before it is run. None leaves a file behind."""

import sys
from typing import Any

import click
import msgspec

from hpcckpt import text
from hpcckpt.cli.help import SettingsCommand
from hpcckpt.cli.options import (
    complete_site,
    json_option,
    open_run,
    rendered_run_in,
    request_from,
    settings_options,
)
from hpcckpt.config.settings import typed_form
from hpcckpt.config.sites import load_site, profile_path, shipped_sites
from hpcckpt.errors import InputError, NotChecked
from hpcckpt.plan.plan import FORMAT
from hpcckpt.workflows.printing import echo, echo_json, say


@click.command(cls=SettingsCommand)
@settings_options()
@json_option
def configview(as_json: bool, **options: Any) -> None:
    """Show the value of every setting, and where it came from."""
    from hpcckpt.plan.build import build_plan

    request = request_from(options)
    plan = build_plan(request, strict=False)
    values = msgspec.structs.asdict(plan.settings)
    origins = {
        name: request.origins.get(name)
        or ("default" if value == getattr(request.settings, name) else "derived")
        for name, value in values.items()
    }
    if as_json:
        echo_json({"format": FORMAT, "settings": values, "origins": origins})
        return
    rows = [[name, origins[name], typed_form(name, value)] for name, value in values.items()]
    echo(text.table([["setting", "from", "value"], *rows]))
    for note in plan.notes:
        say(f"Note: {note}")


@click.command(cls=SettingsCommand)
@settings_options("hpc")
@json_option
def datasize(as_json: bool, **options: Any) -> None:
    """Show the bytes, files, memory and disk that a run needs."""
    from hpcckpt.plan import estimates, server_cache
    from hpcckpt.plan.build import draft_plan

    request = request_from(options)
    if request.origins.get("hpc") == "KEY=VALUE":
        raise InputError("datasize takes no hpc: it runs nothing that could be validated.")
    plan = draft_plan(request)
    memory = {variant.engine: estimates.rank_memory(plan, variant) for variant in plan.variants}
    layout = plan.read if plan.source else plan.write
    sizes = {
        "bytes_per_checkpoint": plan.bytes_per_checkpoint,
        "padding_bytes": layout.padded_bytes - plan.bytes_per_checkpoint,
        "bytes_per_rank": layout.rank_bytes,
        "memory_bytes_per_rank": max(memory.values()),
        "memory_bytes_per_node": estimates.node_memory(plan),
        "disk_bytes": estimates.disk(plan),
    }
    files = 0 if plan.source else max(spec.files_per_checkpoint(layout) for spec in plan.specs)
    for note in plan.notes:
        say(f"Note: {note}")
    for caution in server_cache.cautions_on_server_cache(plan):
        say(f"Warning: {caution}")
    needs = server_cache.needs(plan) if plan.settings.server_cache else None
    if as_json:
        counts = {
            "parameters": plan.parameters,
            "leaves": len(plan.write.leaves),
            "files_per_checkpoint": files,
            "files": estimates.files(plan),
        }
        more = {"memory_bytes_by_engine": memory, "server_cache": needs}
        echo_json({"format": FORMAT, **counts, **sizes, **more})
        return
    labels = ("checkpoint", "padding", "share of a rank", "memory of a rank", "of a node", "disk")
    rows = [[label, text.size(size)] for label, size in zip(labels, sizes.values(), strict=True)]
    if not plan.source:  # It may hold more than are kept: a warm-up's, and one being written.
        held = sizes["disk_bytes"] // layout.padded_bytes
        rows[-1][1] += f" (room for {text.count(held, 'checkpoint')})"
        rows.append(["files", f"up to {files:,} a checkpoint, {estimates.files(plan):,} in all"])
    if needs:
        outrun = f"{text.size(needs.bytes)}, {'outrun' if needs.is_outrun else 'not outrun'}"
        least = min(needs.checkpoints, plan.most_kept)
        if needs.is_outrun and plan.settings.time_budget and least > 1:
            outrun += f" only if --time-budget lasts for {least:,} checkpoints"
        kept, size = text.count(needs.checkpoints, "checkpoint"), text.size(needs.checkpoint_bytes)
        ways = f"read {kept} of this size, or {plan.most_kept:,} of {size}"
        rows += [["server cache", outrun], ["to outrun it", ways]]
    echo(plan.description() + "\n" + text.table([["parameters", f"{plan.parameters:,}"], *rows]))


@click.command()
@click.argument("name", required=False, shell_complete=complete_site)
def sites(name: str | None) -> None:
    """List the site profiles, or show one and how to install there."""
    if name is None:
        loaded = (load_site(each, {})[0] for each in shipped_sites())
        rows = [[site.name, site.scheduler, site.launcher, site.description] for site in loaded]
        echo(text.table([["site", "scheduler", "launcher", ""], *rows]))
        echo("\nThe named centres' profiles follow their guides; none has been run there.")
        return
    from hpcckpt.plan.queues import queue_table

    site, settings = load_site(name, {})
    rows = [
        ["profile", str(profile_path(name))],
        ["source", site.source],
        ["scheduler", site.scheduler],
        ["launcher", " ".join([site.launcher, *site.launcher_args])],
        ["node memory", text.size(site.node_memory) if site.node_memory else ""],
        ["node CPUs", str(site.node_cpus or "")],
        *(["directive", line] for line in site.directives),
        *(["set-up", line] for line in site.setup),
        *([key, typed_form(key, value)] for key, value in settings.items()),
    ]
    echo(f"{site.name}: {site.description}\n\n{text.table([row for row in rows if row[1]])}")
    if site.queues:
        echo(f"\n{queue_table(list(site.queues))}")
    for caution in site.cautions:
        echo(f"\n{caution.text}")
    if site.install:
        # Not indented: the line that ends a here-document must start in the first column.
        echo("\nTo install, paste this into bash, in a clone of hpcckpt:\n")
        echo("\n".join(site.install))


@click.command(cls=SettingsCommand)
@settings_options()
def doctor(**options: Any) -> None:
    """Check the set-up for a run, without queueing a job.

    `hpcckpt doctor RUN` checks a rendered run, with its scripts as they are now.
    """
    from hpcckpt.jobs import preflight
    from hpcckpt.plan.build import build_plan, draft_plan
    from hpcckpt.plan.cautions import cautions_for
    from hpcckpt.records.rundir import RunDir

    healthy = True
    if path := rendered_run_in(options):
        run = open_run(path)
        plan = run.plan
    else:
        request = request_from(options)
        plan = draft_plan(request)
        try:
            plan = build_plan(request)
        except InputError as error:
            healthy = False
            echo(f"FAIL     plan      {error}")
        run = RunDir.planned(plan)
    checks = preflight.Checks(run, thorough=True)
    for name, check in checks.by_name().items():
        try:
            echo(f"ok       {name:10}{check()}")
        except NotChecked as reason:
            echo(f"unknown  {name:10}{reason}")
        except InputError as error:
            healthy = False
            echo(f"FAIL     {name:10}{error}")
    for name, warning in checks.warnings().items():
        echo(f"warn     {name:10}{warning}")
    for caution in cautions_for(plan):
        echo(f"warn     site      {caution}")
    for note in plan.notes:
        echo(f"note     plan      {note}")
    sys.exit(0 if healthy else 1)


COMMANDS = (configview, datasize, sites, doctor)
