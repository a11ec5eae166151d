"""Judges one run: each phase by itself, then the checks, and for a sound run the advice."""

from dataclasses import replace

from hpcckpt.plan.plan import PHASES, Phase
from hpcckpt.results.judged import cold, interval, tuning
from hpcckpt.results.judged.causes import with_causes
from hpcckpt.results.judged.checks import run_checks
from hpcckpt.results.judged.cold_cures import cure_for
from hpcckpt.results.judged.final_read import read_is_final
from hpcckpt.results.judged.notes import background_on, caveats_on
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
    verdicts = cold.judge_reads(measured)
    are_kept = asked.settings.keep or not read_is_final(
        measured, verdicts, asked.settings.require_cold
    )
    variants = [
        _variant(variant, verdict, measured, asked, are_kept)
        for variant, verdict in zip(measured.variants, verdicts, strict=True)
    ]
    finished = measured.is_finished or has_no_jobs
    run = JudgedRun(measured.without_samples(), asked, variants, Verdict([], finished))
    run = replace(run, verdict=Verdict(run_checks(run), finished))
    if run.verdict.is_sound and not measured.mlperf:
        run = _with_advice(run)
    return replace(run, caveats=caveats_on(run), background=background_on(run))


def _variant(
    variant: Variant, read: cold.ColdVerdict, run: MeasuredRun, asked: Asked, are_kept: bool
) -> JudgedVariant:
    ceiling = run.ceiling or next((each for each in run.variants if each.is_ceiling), None)

    def judged(timings: Timings, phase: Phase | None = None) -> JudgedPhase:
        own, most = timings.headline, ceiling and phase and getattr(ceiling, phase).headline
        timed = timings.timed if timings.is_whole else ()
        tests = len(PHASES) * len(run.variants)
        targets, waits = target_times(timed, tests), judge_waits(timings.timed)
        return JudgedPhase(
            timings.without_samples(),
            node_times(timed, tests, {*targets.slow, *targets.confounded}),
            share_of_raw=own / most if own and most else None,
            stalls=waits.stalls,
            has_timeline=waits.are_known,
            longest_other_wait=waits.longest_other,
            targets=targets,
        )

    in_loop = None
    if variant.in_loop:
        verdict = cold.judge_restores(variant.in_loop, variant, run)
        in_loop = replace(judged(variant.in_loop), cold=verdict)
    cure = cure_for(read.causes, asked, are_kept) if read.cache != "cold" else None
    return JudgedVariant(
        variant.without_samples(),
        judged(variant.write, "write"),
        replace(judged(variant.read, "read"), cold=read, cold_cure=cure),
        in_loop,
    )


def _with_advice(run: JudgedRun) -> JudgedRun:
    variants = [
        replace(v, intervals=interval.advise(v.measured, run.asked) if run.measured.write else ())
        for v in run.variants
    ]
    ranking = tuning.rank(run.measured.variants, run.asked) if run.asked.is_sweep else None
    return with_causes(replace(run, variants=variants, tuning=ranking))
