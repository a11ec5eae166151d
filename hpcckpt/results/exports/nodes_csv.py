"""A CSV with a row for each node in each phase. docs/formats.md describes the columns."""

import csv
import io
from collections.abc import Iterable, Iterator

from hpcckpt.records.samples import NodeSample
from hpcckpt.results.exports.csv import cell
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun
from hpcckpt.results.measured.run import MeasuredRun
from hpcckpt.results.measured.timings import Timings
from hpcckpt.text import GIB

_OF_PHASE = ["run_id", "run_dir", "label", "valid", "engine", "variant", "phase", "cache"]
_OF_NODE = ["host", "ranks", "checkpoints", "bytes", "seconds", "longest_seconds"]
_JUDGED = ["gib_per_s", "is_slow"]


def as_nodes_csv(runs: Iterable[tuple[JudgedRun, MeasuredRun]]) -> str:
    """A judged run has dropped its nodes' samples, so each comes with a new measurement."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow([*_OF_PHASE, *_OF_NODE, *_JUDGED])
    for run, measured in runs:
        of_run = [measured.run_id, run.run_dir, run.asked.settings.label, run.verdict.valid]
        for variant, whole in zip(run.variants, measured.variants, strict=True):
            sampled = {"write": whole.write, "read": whole.read, "restore in loop": whole.in_loop}
            for name, phase in variant.named_phases.items():
                timings = sampled[name]
                assert timings is not None
                about = list(map(cell, [*of_run, whole.engine, whole.name, name, phase.cache]))
                writer.writerows(
                    [*about, *own] for own in _nodes(timings, phase, run.is_sound(phase))
                )
    return out.getvalue()


def _nodes(timings: Timings, phase: JudgedPhase, is_sound: bool) -> Iterator[list[object]]:
    by_node: dict[tuple[str, int], list[NodeSample]] = {}
    for each in timings.timed:
        for node, sample in zip(each.hosts, each.samples, strict=True):
            by_node.setdefault((node.host, node.ranks), []).append(sample)
    slow = set(phase.nodes.slow)
    for (host, ranks), samples in by_node.items():
        moved, times = sum(s.moved_bytes for s in samples), [s.seconds for s in samples]
        seconds = round(sum(times), 6)
        rate = moved / GIB / seconds if is_sound and moved and seconds else None
        is_slow = cell(host in slow) if timings.is_complete else None
        yield [cell(host), ranks, len(samples), moved or None, seconds, max(times), rate, is_slow]
