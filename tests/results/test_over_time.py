"""Timelines, stalls and slow targets, from records."""

import random
import shutil
from datetime import datetime

import pytest

from hpcckpt.records.metadata import Progress
from hpcckpt.records.samples import TargetUse, Wait
from tests.support import ROOT, collected, hpcckpt, severities
from tests.synthetic import START, START_UP, make_run

FOLLOWED = {"progress": Progress("engine", (0.5,))}


def with_waits(waits, settings="", progress=FOLLOWED):
    """`waits` has those of both nodes in the write, by checkpoint. Each step is so much longer."""

    def seconds(phase, _, number):
        own = waits.get(number, ()) if phase == "write" else ()
        return 2 + sum(each.seconds for each in own if each.start >= 0)

    return make_run(
        "run",
        f"engine=raw checkpoints=3 {settings}",
        start=START,
        seconds=seconds,
        fields=lambda *_: progress,
        of_node=lambda phase, _, n: {"waits": waits.get(n, ()) if phase == "write" else ()},
    )


SLOW_CALLS = {number: [Wait(0, 20, 0), Wait(20, 18, 0.5)] for number in (1, 2, 3)}


@pytest.mark.parametrize(
    ("waits", "settings", "stalls", "outcome", "code"),
    [
        ({}, "", [], "pass", 0),
        ({2: [Wait(1, 15, 0.5)]}, "", [15], "below-target", 1),
        ({2: [Wait(1, 4, 0.5)]}, "", [4], "pass", 0),
        ({2: [Wait(1, 1.5, 0.5)]}, "", [], "pass", 0),
        (SLOW_CALLS, "", [], "invalid", 3),
        (SLOW_CALLS | {3: [Wait(0, 90, 0)]}, "", [90], "below-target", 1),
        ({2: [Wait(-31, 30, 0)]}, "", [30], "below-target", 1),
        ({2: [Wait(-5, 4.6, 0)]}, "", [], "pass", 0),
        ({2: [Wait(-9, 8, 0)]}, "", [], "invalid", 3),
        ({1: [Wait(1, 15, 0.5)]}, "checkpoints=1", [15], "below-target", 1),
        ({1: [Wait(0, 15, 1)]}, "checkpoints=1", [], "invalid", 3),  # It may be one long fsync.
    ],
)
def test_which_waits_are_stalls_and_what_they_do_to_the_target(
    waits, settings, stalls, outcome, code
):
    report = collected(with_waits(waits, f"max_stall=5s {settings}"))
    assert [each["seconds"] for each in report["results"][0]["write"]["stalls"]] == stalls
    assert (report["outcome"], report["exit_code"]) == (outcome, code)
    assert ("stall" in severities(report)) == bool(stalls)


def test_a_stall_has_its_time_and_nodes_and_is_the_cause():
    slow_commit = {"stages": {"commit": 17.0}, "cores": 2.0} | FOLLOWED
    report = collected(with_waits({2: [Wait(1, 15, 0.5)]}, progress=slow_commit))
    write = report["results"][0]["write"]
    [stall] = write["stalls"]
    assert (datetime.fromisoformat(stall["start_time"]) - START - START_UP).total_seconds() == 2 + 1
    assert (stall["checkpoint"], stall["nodes"], write["limited_by"]) == (2, ["x0", "x1"], "stall")
    assert report["outcome"] == "pass"


def test_the_timeline_holds_the_bytes_and_shows_the_stall():
    shares = (0.5,) * 16
    steps = iter([(), shares, ()] + [()] * 3)
    run = make_run(
        "run",
        "engine=raw checkpoints=3",
        seconds=lambda phase, _, number: 17 if (phase, number) == ("write", 2) else 2,
        fields=lambda *_: {"progress": Progress("node", next(steps))},
        of_node=lambda *at: {"waits": [Wait(1, 15, 0.5)] if at[::2] == ("write", 2) else ()},
    )
    result = collected(run)["results"][0]
    timeline, size = result["write"]["timeline"], result["bytes_per_checkpoint"] / 2**30
    width, rates = timeline["seconds_per_point"], timeline["gib_per_s"]
    assert sum(rates) * width == pytest.approx(3 * size, rel=0.001)
    assert rates[int(1 / width)] == rates[int(18.5 / width)] == pytest.approx(size / 2, rel=0.001)
    assert set(rates[int(3.1 / width) : int(17.9 / width)]) == {0}
    assert timeline["source"] == "node" and "stall of 15 s" in (run / "report.html").read_text()


def test_a_timeline_is_bounded_and_has_gaps_where_no_step_ran():
    run = make_run(
        "run", "engine=raw,hdf5 checkpoints=5", seconds=lambda *_: 600, fields=lambda *_: FOLLOWED
    )
    rates = collected(run)["results"][0]["write"]["timeline"]["gib_per_s"]
    assert len(rates) == 400 and len(set(rates)) == 2 and None in rates


def test_a_run_of_an_earlier_release_has_no_timeline_and_says_so():
    shutil.copytree(ROOT / "tests/release-0.2/run", "run")
    report = collected("run")
    write = report["results"][0]["write"]
    assert (write["timeline"], write["stalls"], report["outcome"]) == (None, None, "pass")
    assert any("no timeline" in note for note in report["notes"])


def test_nodes_that_cannot_see_their_waits_meet_no_target():
    blind = {"progress": Progress("engine", (), has_waits=False)}
    report = collected(with_waits({}, "max_stall=5s", blind))
    assert (report["exit_code"], severities(report)) == (3, {"unproven_target": "error"})


def test_a_target_below_what_can_be_told_is_refused():
    hpcckpt("render --max-stall 500ms").expect(2, "under 2 s")


def on_osts(osts_of, seconds_of, are_counted=False, nodes=4):
    """`osts_of(node, checkpoint)`, and `seconds_of(node, ost)` for a rank that uses only that."""
    chance = random.Random(1)

    def of_node(_, node, number):
        own = {o: seconds_of(node, o) * chance.uniform(0.95, 1.05) for o in osts_of(node, number)}
        longest = max(own.values())
        # With counters, every rank's file is striped over all of the node's targets.
        uses = [
            TargetUse(ost, 2**30, longest, time) if are_counted else TargetUse(ost, 2**30, time)
            for ost, time in own.items()
        ]
        return {"seconds": longest, "targets": uses}

    run = make_run("run", f"engine=raw nodes={nodes}", seconds=lambda *_: 6.5, of_node=of_node)
    report = collected(run)
    return report, report["results"][0]["write"]


def rotating(node, number):
    return [(2 * node + 3 * number + rank) % 8 for rank in (0, 1)]


def slow_ost(_, ost):
    return 6 if ost == 5 else 2


@pytest.mark.parametrize(
    ("osts_of", "are_counted"),
    [
        (rotating, False),
        (lambda node, _: [2 * node, 2 * node + 1], False),  # Always the same node, x2.
        (lambda *_: range(8), True),
    ],
)
def test_a_slow_ost_is_named_and_its_nodes_are_not(osts_of, are_counted):
    report, write = on_osts(osts_of, slow_ost, are_counted)
    assert (write["slow_targets"], write["slow_nodes"]) == (["OST0005"], [])
    assert "slow_target" in severities(report)
    assert write["limited_by"] == "slow-target" or are_counted


@pytest.mark.parametrize(
    ("osts_of", "are_counted"), [(rotating, False), (lambda *_: range(8), True)]
)
def test_a_slow_node_is_not_blamed_on_its_osts(osts_of, are_counted):
    _, write = on_osts(osts_of, lambda node, _: 6 if node == 1 else 2, are_counted)
    assert (write["slow_targets"], write["slow_nodes"]) == ([], ["x1"])


def test_a_node_and_an_ost_that_always_went_together_are_not_told_apart():
    report, write = on_osts(lambda node, _: [node + 4], slow_ost)
    assert (write["slow_targets"], write["slow_nodes"]) == ([], [])
    assert any("cannot tell which OST or node" in note for note in report["caveats"])


def test_a_time_budget_is_never_advised_to_take_a_limit():
    settings = "engine=raw size=64MiB time_budget=1m keep_last=2 server_cache=1GiB"
    report = collected(make_run("run", settings, written=30))
    [changes] = [each["changes"] for each in report["findings"] if each["check"] == "server_cache"]
    assert changes[0].keys() == {"keep_last"} and " -i 30 " in report["ior_command"]


def test_a_time_budget_that_wrote_less_than_the_cache_holds_is_advised_to_be_longer():
    settings = "engine=raw size=64MiB time_budget=1m keep_last=3 server_cache=256MiB"
    [finding] = collected(make_run("run", settings, written=2))["findings"]
    assert finding["changes"] == [{"time_budget": pytest.approx(126, abs=1), "keep_last": 5}]


def test_the_neighbours_of_a_slow_ost_in_a_striped_file_are_not_named():
    def of_node(_, node, number):
        osts = [(4 * node + 3 * number + stripe) % 32 for stripe in range(4)]
        seconds = (6 if 5 in osts else 2) + (node + number) % 3 / 20
        return {"seconds": seconds, "targets": [TargetUse(ost, 2**30, seconds) for ost in osts]}

    run = make_run("run", "engine=raw nodes=8", seconds=lambda *_: 6.5, of_node=of_node)
    assert collected(run)["results"][0]["write"]["slow_targets"] == ["OST0005"]
