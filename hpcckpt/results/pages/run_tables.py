"""The tables of a run's report."""

import statistics

from hpcckpt import text
from hpcckpt.results.document.blocks import Rows, Table
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.judged.tuning import Tuning


def rates(run: JudgedRun) -> Table:
    return Table(_rate_rows(run, with_range=True), _rate_rows(run, with_range=False))


def rate_cell(phase: JudgedPhase, with_range: bool) -> str:
    cell, each = phase.shown(phase.timings.gib_per_s), phase.timings.rates
    if with_range and len(each) > 1:
        cell += f" ({text.figure(min(each))}-{text.figure(max(each))})"
    return cell


def _rate_rows(run: JudgedRun, with_range: bool) -> Rows:
    def rate(phase: JudgedPhase) -> str:
        share, raw = phase.share_of_raw, run.measured.raw
        of_raw = f" {share:.0%} of {raw.name}" if raw and share not in (None, 1) else ""
        return rate_cell(phase, with_range) + of_raw

    def restores(phase: JudgedPhase) -> list[str]:
        cache = phase.cache if phase.timings.seconds or phase.timings.gib_per_s else "-"
        # A read that only did not finish gets no "no", which would be taken for corruption.
        is_damaged = run.measured.wrong_bytes or run.measured.unreadable
        return [rate(phase), cache, "yes" if run.verified(phase) else "no" if is_damaged else "-"]

    header = ["engine", "size", "write GiB/s", "blocked s", "lost s", "read GiB/s", "cache"]
    rows = [[*header, "verified"]]
    for variant in run.variants:
        # The first line of a report gives the size, except for MLPerf's results.
        size = text.size(variant.write.timings.bytes_per_checkpoint) if run.measured.mlperf else ""
        write = "" if run.measured.source else rate(variant.write)
        rows.append([variant.name, size, write, *_training(variant), *restores(variant.read)])
        if variant.in_loop:
            rows.append(["  restore in loop", *[""] * 4, *restores(variant.in_loop)])
    return rows


def _training(variant: JudgedVariant) -> list[str]:
    """The medians of the time blocked and of the training time lost."""
    saves, loss, blocked, lost = variant.write.timings, variant.measured.training, "", ""
    if saves.gib_per_s and saves.steps:
        blocked = text.figure(statistics.median(step.blocking_seconds for step in saves.steps))
    if saves.gib_per_s and loss:
        lost = text.figure(statistics.median(loss.seconds))
        if error := statistics.median(loss.error_seconds):
            lost += f" +/- {error:.2g}"
    return [blocked, lost]


def details(run: JudgedRun) -> Table:
    header = ["engine", "phase", "bytes/time", "median", "MLPerf mean of rates", "CPU s/GiB"]
    rows = [[*header, "O_DIRECT", "on disk", "files", "amplification", "read twice"]]
    for variant in run.variants:
        stored, files = variant.measured.stored_bytes, variant.measured.files
        for name, phase in variant.named_phases.items():
            timings = phase.timings
            figures = (timings.bytes_over_time, timings.median_rate, timings.mean_of_rates)
            row = [variant.name, name, *map(phase.shown, figures)]
            row += [text.figure(timings.cpu_seconds_per_gib), "yes" if timings.o_direct else "no"]
            if phase.cold:
                ratio, twice = variant.measured.amplification(timings), phase.cold.reread_bytes
                row += ["", "", text.figure(ratio) if ratio else "unknown", text.size(twice)]
            else:
                on_disk = text.size(stored) if stored else "unknown"
                row += [on_disk, f"{files:,}" if files else "-", "", ""]
            rows.append(row)
    return Table(rows)


def ranking(run: JudgedRun, tuning: Tuning) -> Table:
    timed = "restore, s" if run.measured.source else "save + restore, s"
    rows = [["variant", "training lost", timed, ""]]
    for each in tuning.ranking:
        lost = "" if each.lost_share is None else text.percent(each.lost_share)
        median, fastest, slowest = map(text.figure, (each.seconds, each.fastest, each.slowest))
        rows.append([each.name, lost, f"{median} ({fastest}-{slowest})", each.remark])
    return Table(rows)
