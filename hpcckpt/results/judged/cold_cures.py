"""What would make a read cold. A cure is named only where it can work."""

from collections.abc import Iterator, Set

from msgspec.structs import asdict, replace

from hpcckpt.config.settings import Settings
from hpcckpt.engines import ENGINES
from hpcckpt.results.judged.cold_rules import NodeRead
from hpcckpt.results.judged.cures import Advice, Cure, with_cures
from hpcckpt.results.measured.asked import Asked


def cure_for(causes: Set[NodeRead], asked: Asked, are_kept: bool) -> Advice:
    """`causes` are the nodes' reads that kept a read from being cold.

    `are_kept` says that the checkpoints outlast the read job.
    """
    if not causes:
        return Advice()
    filesystem = next(iter(causes)).filesystem
    if filesystem.in_memory:
        return Advice("Start a new run with a --checkpoint-folder on a disk.")
    if not filesystem.can_prove_cold:
        return Advice(
            f"No probe can prove a read cold on {filesystem.name}. That takes a "
            "--checkpoint-folder on another file system."
        )
    if not all(read.covered for read in causes):
        return Advice()  # The engine did not list its files, which no option changes.
    if any(read.on_node_disk for read in causes):
        return Advice(
            "Use a --checkpoint-folder whose files the nodes do not cache on their disks; the "
            "site's rules decide that."
        )
    sentences = []
    if filesystem.own_cache:
        sentences.append(f"{filesystem.name} has a cache that cannot be emptied.")
    sentences += _with_these_checkpoints(causes, asked) if are_kept else []
    sentences += _beyond_the_settings(causes, asked)
    return with_cures(" ".join(sentences), _for_a_new_run(causes, asked), asked)


def _other_nodes_help(causes: Set[NodeRead], asked: Asked) -> bool:
    helps = all(r.filesystem.remote and r.past_is_known and not r.shares_cache for r in causes)
    return helps and not asked.is_local


def _with_these_checkpoints(causes: Set[NodeRead], asked: Asked) -> Iterator[str]:
    are_newcomers = not any(read.opened_first or read.had_the_bytes for read in causes)
    if are_newcomers and asked.settings.evict != "none":
        yield "The checkpoints are kept, so you can submit read.sh again."
    elif _other_nodes_help(causes, asked) and not asked.settings.one_job:
        yield (
            "The checkpoints are kept, so you can submit read.sh again, to nodes that have neither "
            "written nor read them."
        )
    elif all(r.resident and r.evicted and r.filesystem.page_cache_only for r in causes):
        yield (
            "Another program may have had the files mapped, or been reading them. They are kept, "
            "so the read can be repeated once it has ended."
        )


def _beyond_the_settings(causes: Set[NodeRead], asked: Asked) -> Iterator[str]:
    filesystem = next(iter(causes)).filesystem
    if filesystem.remote and asked.is_local and not asked.settings.restore_from:
        yield "On two or more nodes of a cluster (--site), no node need read what it wrote."
    if filesystem.remote and any(read.shares_cache for read in causes):
        shared = "a mount" if filesystem.cache_per_mount else "a kernel"
        yield f"These containers share {shared}. Use nodes that each have their own."


def _for_a_new_run(causes: Set[NodeRead], asked: Asked) -> Iterator[Cure]:
    filesystem, settings = next(iter(causes)).filesystem, asked.settings
    can_see_eviction = all(
        (read.delivered is not None and not filesystem.remote)
        or (filesystem.page_cache_only and read.resident is not None)
        for read in causes
    )
    if can_see_eviction and not filesystem.own_cache and settings.evict == "none":
        yield Cure({"evict": "fadvise"})
    if _other_nodes_help(causes, asked) and any(r.had_the_bytes or r.read_nearby for r in causes):
        purpose = "so that no node reads what it wrote"
        if settings.nodes == settings.read_nodes == settings.replicas == 1:
            yield Cure({"nodes": 2}, purpose)
        elif not settings.avoid_writers:
            two_jobs = {"one_job": False} if settings.one_job else {}
            yield Cure({"avoid_writers": True} | two_jobs, purpose)
    if filesystem.direct_bypasses_cache and not any(read.direct for read in causes):
        yield Cure(_for_o_direct(settings), "so that O_DIRECT bypasses the cache")


def _for_o_direct(settings: Settings) -> dict[str, object]:
    """Changes the engines if one cannot use O_DIRECT, and resets the options that prevent it."""
    able = tuple(name for name, spec in ENGINES.items() if spec().uses_o_direct)
    engines = settings.engine if set(settings.engine) <= set(able) else able
    options = {
        name: usual
        for spec in (ENGINES[engine]() for engine in engines)
        for name, usual in asdict(spec).items()
        if not replace(spec, **{name: getattr(settings, name)}).uses_o_direct
    }
    return options if engines == settings.engine else {"engine": engines} | options
