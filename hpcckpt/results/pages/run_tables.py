"""The tables of a run's report, as rows of text."""

import statistics

from hpcckpt import text
from hpcckpt.results.document.blocks import Rows, Table, without_empty_columns
from hpcckpt.results.judged.run import Tuning
from hpcckpt.results.worded.schema import Rates, ReadRates, Report, WriteRates
from hpcckpt.results.worded.sentences import words


def headline_table(report: Report) -> Table:
    return Table(_headline_rows(report, True), _headline_rows(report, False))


def _headline_rows(report: Report, with_range: bool) -> Rows:
    is_ours = bool(report.settings)  # Then the size is in the line above.
    rows = [
        ["engine", "size", "write GiB/s", "blocked s", "lost s", "read GiB/s", "cache", "verified"]
    ]
    for result in report.results:
        size, write = "" if is_ours else text.size(result.bytes_per_checkpoint), result.write
        cells = [
            "" if report.settings.get("restore_from") else rate_cell(write, with_range),
            *_training_cells(write),
            *_read_cells(result.read, with_range),
        ]
        rows.append([result.name, size, *cells])
        if result.restore_in_loop:
            rows.append(
                ["  restore in loop", *[""] * 4, *_read_cells(result.restore_in_loop, with_range)]
            )
    return without_empty_columns(rows)


def _training_cells(write: WriteRates) -> list[str]:
    """The medians of the time blocked and of the training time lost."""
    blocked = lost = ""
    if write.gib_per_s and write.blocking_seconds:
        blocked = text.figure(statistics.median(write.blocking_seconds))
    if write.gib_per_s and write.training_lost_seconds:
        lost = text.figure(statistics.median(write.training_lost_seconds))
        if error := statistics.median(write.training_lost_error_seconds):
            lost += f" +/- {error:.2g}"
    return [blocked, lost]


def _read_cells(read: ReadRates, with_range: bool) -> list[str]:
    verified = {True: "yes", False: "no", None: "-"}[read.verified]
    return [
        rate_cell(read, with_range),
        read.cache if read.seconds or read.gib_per_s else "-",
        verified,
    ]


def rate_cell(rates: Rates, with_range: bool, with_share: bool = True) -> str:
    cell = rates.in_words(rates.gib_per_s)
    if with_range and rates.min_gib_per_s and len(rates.seconds) > 1:
        cell += f" ({text.figure(rates.min_gib_per_s)}-{text.figure(rates.max_gib_per_s)})"
    if with_share and rates.share_of_raw and rates.share_of_raw != 1:
        cell += f" {rates.share_of_raw:.0%} of raw"
    return cell


def detail_rows(report: Report) -> Rows:
    header = ["engine", "phase", "bytes/time", "median", "MLPerf mean of rates", "CPU s/GiB"]
    rows = [[*header, "O_DIRECT", "on disk", "files", "amplification", "read twice"]]
    for result in report.results:
        for phase, rates in result.phases:
            figures = [
                rates.bytes_over_time_gib_per_s,
                rates.median_gib_per_s,
                rates.mean_of_rates_gib_per_s,
            ]
            cells = [*map(rates.in_words, figures), text.figure(rates.cpu_seconds_per_gib)]
            stored = text.size(result.stored_bytes) if result.stored_bytes else "unknown"
            moved = [stored, f"{result.write.files:,}" if result.write.files else "-", "", ""]
            if isinstance(rates, ReadRates):
                moved = [
                    "",
                    "",
                    text.figure(rates.amplification) if rates.amplification else "unknown",
                    text.size(rates.reread_bytes),
                ]
            direct = "yes" if rates.o_direct else "no"
            rows.append([result.name, phase, *cells, direct, *moved])
    return rows


def ranking_rows(tuning: Tuning, is_restore_only: bool) -> Rows:
    has_losses = tuning.ranking[0].lost_share is not None
    rows = [
        [
            "variant",
            *(["training lost"] if has_losses else []),
            "restore, s" if is_restore_only else "save + restore, s",
            "",
        ]
    ]
    for each in tuning.ranking:
        lost = [] if each.lost_share is None else [text.percent(each.lost_share)]
        median, fastest, slowest = map(text.figure, (each.seconds, each.fastest, each.slowest))
        rows.append([each.name, *lost, f"{median} ({fastest}-{slowest})", words(each.remark)])
    return rows
