"""Checks, in a real job, what the ranks say that they have written."""

import json
from pathlib import Path

# Code for `python_with`.
NOTE_RANGES_WRITTEN = """
import json
from hpcckpt.ranks.observer import Observer
from hpcckpt.storage.byte_ranges import clipped
real = Observer.after_save
def after_save(self, engine, path, timing, moved):
    spans = [
        (str(file), each.start, each.stop)
        for file, ranges in engine.ranges_written(path).items()
        for each in clipped(ranges, range(file.stat().st_size))
    ]
    with open(f"written-{path.parent.name.partition('-')[0]}-{RANK}", "w") as note:
        json.dump([moved.bytes, spans], note)
    return real(self, engine, path, timing, moved)
Observer.after_save = after_save
"""


def check_ranges_written(run, variant):
    """Each of two ranks names the bytes that it wrote, and none of the other's."""
    notes = [json.loads(Path(run, f"written-{variant}-{rank}").read_text()) for rank in (0, 1)]
    whole = sum(moved for moved, _ in notes)
    for moved, spans in notes:
        assert abs(sum(stop - start for _, start, stop in spans) - moved) < 0.05 * whole
    (_, first), (_, second) = notes
    assert not {(file, start) for file, start, _ in first} & {(f, s) for f, s, _ in second}
