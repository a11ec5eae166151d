"""Slurm's partitions, nodes and reservations, and whether a job fits them."""

import re
from collections.abc import Callable
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.errors import InputError, NotChecked, unknown
from hpcckpt.parsing.hosts import expand
from hpcckpt.schedulers.base import JobRequest
from hpcckpt.schedulers.states import seconds_of

Query = Callable[..., str]  # Runs one of Slurm's commands on the run's cluster, for its stdout.
_UNUSABLE = re.compile(r"down|drain|drng|fail|maint|inval|futr|\*")


class _Node(NamedTuple):
    name: str
    state: str
    memory: int


class _Partition(NamedTuple):
    is_default: bool
    time_limit: str
    max_nodes: int  # Zero if there is no limit.


def check_limits(query: Query, request: JobRequest) -> None:
    """Refuses a request that none of its partitions can run."""
    listing = query("sinfo", "-h", "--all", "-o", "%P|%l|%s")
    partitions = {
        name.rstrip("*"): _Partition(name.endswith("*"), limit, int(most or 0))
        for name, limit, most in re.findall(r"^(\S+)\|(\S+)\|\d+-?(\d*)", listing, re.MULTILINE)
    }
    if not partitions:
        raise NotChecked("sinfo lists no partitions, so their limits are unknown")
    defaults = [name for name, partition in partitions.items() if partition.is_default]
    names = request.queue.split(",") if request.queue else defaults
    for name in names:
        if name not in partitions:
            raise unknown("partition", name, partitions)
    problems = [_why_not(request, name, partitions, _nodes(query, name)) for name in names]
    if problems and all(problems):
        raise InputError("\nAlso, ".join(problems))


def _why_not(
    request: JobRequest, name: str, partitions: dict[str, _Partition], nodes: list[_Node]
) -> str:
    """Why the named partition cannot run the job. Empty if it can."""
    partition, members = partitions[name], {node.name for node in nodes}
    offered = min(partition.max_nodes or len(nodes), len(nodes))
    if 0 < offered < request.nodes or 0 < seconds_of(partition.time_limit) < request.walltime:
        return (
            f"partition {name} takes up to {offered} node(s) for {partition.time_limit}, and "
            f"the run asks for {request.nodes} for {text.clock(request.walltime)}. Change "
            f"--nodes or --walltime, or --queue (there are: {', '.join(sorted(partitions))})."
        )
    if not nodes:
        raise NotChecked(f"sinfo lists no nodes in partition {name}, so its size is unknown")
    if outsiders := sorted(set(expand(request.nodelist)) - members):
        return f"partition {name} has no node {outsiders[0]}. Change --nodelist or --queue."
    if (left := len(members - set(expand(request.exclude)))) < request.nodes:
        return (
            f"--exclude leaves {text.count(left, 'node')} of partition {name}, and the run "
            f"asks for {request.nodes}. Exclude fewer, or change --nodes or --queue."
        )
    memory = max(node.memory for node in nodes)
    if text.GIB < memory < request.node_memory:  # Where memory is not scheduled, Slurm says 1 MB.
        return (
            f"the run needs about {text.size(request.node_memory)} of memory on each node, and "
            f"the largest node of {name} has {text.size(memory)}. Use more nodes."
        )
    return ""


def check_account(query: Query, partition: str, account: str) -> None:
    """Refuses an account that the partition does not allow.

    Unless a site sets EnforcePartLimits, Slurm would queue such a job and never start it.
    """
    allowed = re.search(r"AllowAccounts=(\S+)", query("scontrol", "show", "partition", partition))
    if not allowed or {"all", account.lower()} & set(allowed[1].lower().split(",")):
        return
    limit = f"partition {partition} takes only jobs of the accounts {allowed[1]}"
    # With a database, a user has a default account, and an account inherits its parent's access.
    if "accounting_storage/slurmdbd" in query("scontrol", "show", "config"):
        raise NotChecked(f"Slurm would take it, but {limit}")
    raise InputError(f"it would never start: {limit}. Change --queue or --account.")


def usable_nodes(query: Query, partition: str, reservations: str) -> set[str]:
    """The partition's nodes that are up, and open to a job with these reservations (or none)."""
    up = [node for node in _nodes(query, partition) if not _UNUSABLE.search(node.state)]
    if not reservations:
        return {node.name for node in up if "resv" not in node.state}
    listing = query("scontrol", "--oneliner", "show", "reservation")
    rows = re.findall(r"^ReservationName=(\S+) .*?\bNodes=(\w\S*)", listing, re.MULTILINE)
    reserved = ",".join(nodes for name, nodes in rows if name in reservations.split(","))
    return {node.name for node in up} & set(expand(reserved))


def _nodes(query: Query, partition: str) -> list[_Node]:
    # sinfo refuses --all together with -p.
    listing = query("sinfo", "-h", "-N", "-p", partition, "-o", "%N|%t|%m")
    return [
        _Node(name, state, int(megabytes) * text.MIB)
        for name, state, megabytes in re.findall(r"^(\S+)\|(\S+)\|(\d+)", listing, re.MULTILINE)
    ]
