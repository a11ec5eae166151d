"""What would make a read cold. A cure is named only where it can work."""

from collections.abc import Iterator, Set

from hpcckpt.engines import ENGINES
from hpcckpt.plan.plan import Plan
from hpcckpt.results.checks.cold_rules import NodeRead, deciding_rule


def cure_for(causes: Set[NodeRead], plan: Plan) -> str:
    """`causes` are the nodes' reads that kept a read from being cold. Empty if none is known."""
    if not causes:
        return ""
    filesystem = next(iter(causes)).filesystem
    if filesystem.in_memory:
        return "Start a new run with a --checkpoint-folder on a disk or a shared file system."
    if not filesystem.can_prove_cold:
        return (
            f"Nothing can prove a read cold on {filesystem.name}: that takes a new run with a "
            "--checkpoint-folder on another file system."
        )
    if not all(read.covered for read in causes):
        return ""  # The engine did not list its files, which no option changes.
    sentences = list(_with_these_checkpoints(causes, plan))
    if changes := list(_changes_for_a_new_run(causes, plan)):
        lead = "Or start" if sentences else "Start"
        sentences.append(f"{lead} a new run {', or '.join(changes)}.")
    if filesystem.own_cache:
        sentences.insert(0, f"{filesystem.name} has a cache here that cannot be emptied.")
    return " ".join(sentences)


def _with_these_checkpoints(causes: Set[NodeRead], plan: Plan) -> Iterator[str]:
    settings = plan.settings
    is_warm = any(deciding_rule(read).verdict == "warm" for read in causes)
    if not (is_warm or settings.require_cold or settings.keep):
        return  # The read job has removed them.
    if _other_nodes_help(causes, plan) and not settings.one_job:
        yield (
            "The checkpoints are kept: submit read.sh again, to nodes that have neither written "
            "nor read them."
        )
    elif all(r.resident and r.evicted and r.filesystem.page_cache_only for r in causes):
        yield (
            "Another program may have had the files mapped, or been reading them. They are kept, "
            "so the read can be repeated once it has ended."
        )


def _other_nodes_help(causes: Set[NodeRead], plan: Plan) -> bool:
    return not plan.site.is_local and all(
        read.filesystem.remote and not read.shares_cache for read in causes
    )


def _changes_for_a_new_run(causes: Set[NodeRead], plan: Plan) -> Iterator[str]:
    filesystem = next(iter(causes)).filesystem
    can_see_eviction = all(
        read.delivered is not None or (filesystem.page_cache_only and read.resident is not None)
        for read in causes
    )
    if can_see_eviction and not filesystem.own_cache and not any(r.evicted for r in causes):
        yield "without --evict none"
    if _other_nodes_help(causes, plan) and any(read.familiar for read in causes):
        yield from _placements(plan)
    if filesystem.remote and plan.site.is_local:
        yield "on two or more nodes of a cluster (--site), so that no node reads what it wrote"
    if filesystem.remote and any(read.shares_cache for read in causes):
        own = "a mount" if filesystem.cache_per_mount else "a kernel"
        yield f"on nodes that each have {own} of their own, as these containers do not"
    if filesystem.direct_bypasses_cache and not any(read.direct for read in causes):
        able = " or ".join(name for name, spec in ENGINES.items() if spec().uses_o_direct)
        yield f"with --engine {able}, whose O_DIRECT bypasses the cache"


def _placements(plan: Plan) -> Iterator[str]:
    """Ways to give each reading node bytes that it did not write."""
    settings = plan.settings
    if plan.write.nodes == plan.read.nodes == 1 and plan.write.replicas == 1:
        yield "with --nodes 2 or more, so that no node reads what it wrote"
    elif plan.site.traits.can_exclude_nodes and not settings.avoid_writers:
        yield "with --avoid-writers" + (" and without --one-job" if settings.one_job else "")
