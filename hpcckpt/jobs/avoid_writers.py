"""--avoid-writers: keeps the read job off the nodes that wrote, if enough others remain."""

from hpcckpt.errors import Failure
from hpcckpt.jobs.poll import poll
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir


def avoidable_writers(run: RunDir) -> list[str]:
    """The writers' hosts, if the read job can certainly run without them."""
    if run.plan.settings.nodelist:
        return []  # The read job names nodes of its own.
    writes = RunRecords.of(run).series_writes
    hosts = sorted({node.host for each in writes for node in each.record.hosts})
    if hosts and run.scheduler.can_run_without(hosts, run.script("read"), run.plan.read.nodes):
        return hosts
    return []


def move_queued_read(run: RunDir) -> str:
    """Called at the end of the write job, whose nodes are known by then. Returns what it did."""
    if run.plan.settings.nodelist:
        return "the read job has nodes of its own in --nodelist."
    live_jobs = poll(run).live_jobs
    jobs = [job.id for job in live_jobs if job.script == "read" and job.status.is_queued]
    if not jobs and any(job.status.is_unknown for job in live_jobs):
        return "the scheduler does not list a read job, so one may use the writers' nodes."
    if not jobs:
        return "no read job is queued yet; hpcckpt submit RUN will keep it off these nodes."
    hosts = avoidable_writers(run)
    if not hosts:
        return "too few other nodes are up, so the read job may use the writers' nodes."
    try:
        run.scheduler.exclude(jobs[-1], hosts)
    except Failure as error:
        return f"the read job may use the writers' nodes: {error}"
    return f"read job {jobs[-1].number} will stay off the writers' nodes."
