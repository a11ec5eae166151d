"""What a run was asked to do: as much of its plan as judging it and describing it take."""

import functools
import itertools
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from hpcckpt.config.maxtext.command import MaxTextCommand
from hpcckpt.config.settings import Settings
from hpcckpt.masking import mask_command
from hpcckpt.plan import changes
from hpcckpt.plan.division import DivisionEntry
from hpcckpt.plan.plan import PHASES, Phase, Plan, Workload
from hpcckpt.results.measured.ior import ior_command
from hpcckpt.results.measured.run import MeasuredRun
from hpcckpt.workload.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Asked:
    entry: DivisionEntry
    description: str
    settings: Settings = field(default_factory=Settings)
    assume_hpc: bool = False  # The reader wants the verdict as if the run had the exemption.

    # The rest is empty for MLPerf's results.
    # Whether the planner would accept the run with these settings changed.
    allows: Callable[[Mapping[str, object]], bool] = lambda _: False
    workload: Workload | None = None
    layouts: Mapping[Phase, Layout] = field(default_factory=dict)
    is_local: bool = False
    is_sweep: bool = False
    maxtext: MaxTextCommand | None = None
    shared_settings: dict[str, Any] = field(default_factory=dict)  # With secrets hidden.
    command: str = ""
    ior_command: str = ""
    notes: Sequence[str] = ()


def asked_by(plan: Plan, run: MeasuredRun, mtbf: int = 0, shown_python: str = "") -> Asked:
    """`mtbf` and `shown_python` replace the plan's own, if they are given."""
    site = plan.site
    if site.is_local and not site.node_memory:  # Else the planner would ask this machine.
        site = replace(site, node_memory=run.node_memory_bytes)
    return Asked(
        entry=plan.division_entry(),
        description=plan.description(run.write.writes if run.write else 0),
        settings=replace(plan.settings, mtbf=mtbf or plan.settings.mtbf),
        allows=functools.partial(changes.allows, replace(plan, site=site)),
        workload=plan.workload,
        layouts={phase: plan.layout(phase) for phase in PHASES},
        is_local=site.is_local,
        is_sweep=plan.tuning,
        maxtext=plan.maxtext,
        shared_settings=plan.shared_settings | ({"python": shown_python} if shown_python else {}),
        command=shared_command(plan.command),
        ior_command="" if plan.source else ior_command(plan, run),
        notes=plan.notes,
    )


def shared_command(command: str) -> str:
    """A command line of hpcckpt's, with the secrets hidden that its --python may hold."""
    pairs = itertools.pairwise(["", *shlex.split(command)])
    return shlex.join(mask_command(word) if flag == "--python" else word for flag, word in pairs)
