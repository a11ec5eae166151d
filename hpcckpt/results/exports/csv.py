"""The CSV of one run or of many."""

import csv
import io
from collections.abc import Iterator, Sequence

from hpcckpt import text
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.worded.run import report_of
from hpcckpt.results.worded.schema import ReadRates, Report, WriteRates

_CSV_COLUMNS = (
    "run_id valid engine variant phase index bytes seconds blocking_seconds gib_per_s cache "
    "training_lost_seconds start_time label nodes"
)


def as_csv(runs: Sequence[JudgedRun]) -> str:
    """A row for each timed checkpoint."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS.split())
    for report in map(report_of, runs):
        writer.writerows(_csv_rows(report))
    return out.getvalue()


def _csv_rows(report: Report) -> Iterator[list[object]]:
    # A spreadsheet would run a label that begins like a formula.
    label = f"'{report.label}" if report.label.lstrip()[:1] in tuple("=+-@") else report.label
    start = report.start_time.isoformat() if report.start_time else ""
    about = [start, label, report.settings.get("nodes", "")]
    for result in report.results:
        nbytes = result.bytes_per_checkpoint
        for phase, rates in result.phases:
            run = [report.run_id, str(report.valid).lower(), result.engine, result.name, phase]
            cache = rates.cache if isinstance(rates, ReadRates) else ""
            losses = rates.training_lost_seconds if isinstance(rates, WriteRates) else []
            for index, times in enumerate(zip(rates.seconds, rates.blocking_seconds, strict=True)):
                rate = nbytes / text.GIB / times[0] if rates.gib_per_s else ""
                lost = losses[index] if losses else ""
                yield [*run, index + 1, nbytes, *times, rate, cache, lost, *about]
