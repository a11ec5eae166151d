"""Under any order of commands, and whatever the scheduler does, no job comes to harm."""

import shlex
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hpcckpt.records.metadata import Cause
from hpcckpt.records.rundir import RunDir
from tests.made_up_slurm import FAULTS, MadeUpSlurm
from tests.support import hpcckpt, rendered

ENDINGS = [
    ("FAILED", Cause.ERROR),
    ("NODE_FAIL", None),
    ("PENDING", Cause.SIGNAL),  # Preempted, and requeued.
    ("PENDING", None),
]


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patches, self.folder = pytest.MonkeyPatch(), tempfile.TemporaryDirectory(dir=".")
        self.slurm, self.run = MadeUpSlurm(self.patches), None
        self.others, self.has_requeued_a_read = [], False

    @initialize(options=st.sampled_from(["--hpc", "--no-hpc"]), is_submitted=st.booleans())
    def render(self, options, is_submitted):
        at = Path(self.folder.name, "run")
        self.run = rendered(f"--site slurm --size 1MiB --checkpoints 1 {options}", at=at)
        if is_submitted:
            self.type("submit --skip-checks")

    def own(self, state=None):
        return [job for job in self.slurm.live if job.script and state in (None, job.state)]

    def needed(self):
        """The files that live jobs work with."""
        records = [job.launch.path / "metadata.json" for job in self.own("RUNNING")]
        checkpoints = sorted(self.run.glob("checkpoints/*/*/*/*")) if self.own() else []
        return [path.read_bytes() for path in records], checkpoints

    @rule(line=st.sampled_from(["submit --skip-checks", "status", "clean", "cancel"]))
    def type(self, line):
        before, files = self.own(), self.needed()
        has_write = any(job.phase == "write" for job in before)
        code = hpcckpt(line, self.run).code
        if line == "cancel":
            assert code == 3 or not self.own()
            return
        # submit may replace a read that waits for a write which will never come.
        stale = [j for j in before if line.startswith("submit") and not (has_write or j.launch)]
        assert all(job in self.own() or job in stale for job in before)
        assert not before or self.needed() == files or stale

    @rule(fault=st.sampled_from([None, None, *FAULTS]))
    def answer_with(self, fault):
        self.slurm.fault = FAULTS.get(fault)

    @rule()
    def lag(self):
        self.slurm.lag()

    @rule(seconds=st.sampled_from([30, 300, 10**4]))
    def let_time_pass(self, seconds):
        self.slurm.let_pass(seconds)

    @rule(by_another=st.booleans())
    def forget_and_reuse_ids(self, by_another):
        self.slurm.forget()
        self.slurm.next_id = 7
        self.others += [self.slurm.add("thesis")] if by_another else []

    @precondition(lambda self: not self.own() and not self.slurm.cache)
    @rule()
    def queue_by_hand(self):
        """No command can know of these until the scheduler lists them, so it does not lag now."""
        name = RunDir.open(self.run).job_name
        write = self.slurm.add(name("write"), self.run / "write.sh")
        self.slurm.add(name("read"), self.run / "read.sh", (write.id,))

    @precondition(lambda self: any(not job.after for job in self.own("PENDING")))
    @rule()
    def start_a_job(self):
        self.slurm.start(next(job for job in self.own("PENDING") if not job.after))

    @precondition(lambda self: self.own("RUNNING"))
    @rule(ending=st.sampled_from([None, None, *ENDINGS]))
    def end_a_job(self, ending):
        job = self.own("RUNNING")[0]
        self.slurm.end(job, *ending) if ending else self.slurm.finish(job)
        self.has_requeued_a_read |= (job.phase, job.state) == ("read", "PENDING")

    @invariant()
    def none_is_queued_twice_or_harmed(self):
        phases = [job.phase for job in self.own()]
        assert len(phases) == len(set(phases))
        assert not any(job.launch.is_ending() for job in self.own("RUNNING"))
        assert all(job in self.slurm.live for job in self.others)

    def teardown(self):
        try:
            if self.run:
                self.follow_the_advice_to_a_valid_run()
        finally:
            self.patches.undo()
            self.folder.cleanup()

    def follow_the_advice_to_a_valid_run(self):
        self.slurm.fault = None
        for _ in range(3):
            self.slurm.run_all()
            self.slurm.let_pass(10**4)
            status = hpcckpt("status", self.run)
            if status.code == 0:
                return
            if self.has_requeued_a_read and "allows 1 or 2 invocations" in status.out:
                return  # Slurm itself has repeated the read, which only --hpc allows.
            _, *words = shlex.split(status.out.partition("Next: ")[2])
            assert words[0] == "submit", status.out
            hpcckpt("", *words, "--skip-checks").expect(0)
        raise AssertionError(status.out)


TestAnyOrder = AnyOrder.TestCase
# A failing sequence is short enough to read, and shrinking it would take minutes.
TestAnyOrder.settings = settings(max_examples=60, stateful_step_count=25, phases=[Phase.generate])
TestAnyOrder = pytest.mark.slow(TestAnyOrder)
