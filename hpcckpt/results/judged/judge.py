"""Judges one run: each phase by itself, then the checks, and for a sound run the advice."""

from dataclasses import replace

from hpcckpt.plan.plan import PHASES
from hpcckpt.results.judged import cold, interval, tuning
from hpcckpt.results.judged.causes import with_causes
from hpcckpt.results.judged.checks import run_checks
from hpcckpt.results.judged.cold_cures import cure_for
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.judged.slow_nodes import node_times
from hpcckpt.results.judged.slow_targets import target_times
from hpcckpt.results.judged.stalls import judge_waits
from hpcckpt.results.judged.verdict import Verdict
from hpcckpt.results.measured.asked import Asked
from hpcckpt.results.measured.run import MeasuredRun, Variant
from hpcckpt.results.measured.timings import Timings


def judge(measured: MeasuredRun, asked: Asked, has_no_jobs: bool = False) -> JudgedRun:
    """With `has_no_jobs`, a run that is not finished has failed."""
    settings, reads = asked.settings, cold.judge_reads(measured)
    are_kept = settings.keep or not cold.read_is_final(measured, reads, settings.require_cold)
    variants = [
        _variant(variant, read, measured, asked, are_kept)
        for variant, read in zip(measured.variants, reads, strict=True)
    ]
    # The nodes' samples are most of a run's size, and a history holds a thousand runs.
    measured = replace(measured, clients=(), variants=[each.measured for each in variants])
    finished = measured.is_finished or has_no_jobs
    run = JudgedRun(measured, asked, variants, Verdict([], finished))
    run = replace(run, verdict=Verdict(run_checks(run), finished))
    return _with_advice(run) if run.verdict.is_sound and not measured.mlperf else run


def _variant(
    variant: Variant, read: cold.ColdVerdict, run: MeasuredRun, asked: Asked, are_kept: bool
) -> JudgedVariant:
    """What it returns holds none of the nodes' samples."""
    raw, tests = run.raw, len(PHASES) * len(run.variants)

    def judged(timings: Timings, of_raw: Timings | None = None) -> JudgedPhase:
        own, most = timings.gib_per_s, of_raw and of_raw.gib_per_s
        timed = timings.timed if timings.is_complete else ()
        targets = target_times(timed, tests)
        return JudgedPhase(
            timings.without_samples(),
            node_times(timed, tests, {*targets.slow, *targets.confounded}),
            targets,
            judge_waits(timings.timed),
            share_of_raw=own / most if own and most else None,
        )

    saves = judged(variant.write, raw.write if raw else None)
    restores = replace(judged(variant.read, raw.read if raw else None), cold=read)
    if read.cache != "cold":
        restores = replace(restores, cold_cure=cure_for(read.causes, asked, are_kept))
    loop = None
    if variant.in_loop:
        verdict = cold.judge_restores(variant.in_loop, variant, run)
        loop = replace(judged(variant.in_loop), cold=verdict)
    in_loop = loop.timings if loop else None
    measured = replace(variant, write=saves.timings, read=restores.timings, in_loop=in_loop)
    return JudgedVariant(measured, saves, restores, loop)


def _with_advice(run: JudgedRun) -> JudgedRun:
    if run.measured.write:
        advised = [
            replace(v, intervals=interval.advise(v.measured, run.asked)) for v in run.variants
        ]
        run = replace(run, variants=advised)
    if run.asked.is_sweep:
        unproven = {each.name for each in run.with_read("unproven")}
        run = replace(run, tuning=tuning.rank(run.measured.variants, run.asked, unproven))
    return with_causes(run)
