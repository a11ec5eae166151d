"""Every check fires, and the collector survives damaged records."""

import functools
import json
import operator
import random
import shutil
from pathlib import Path

import pytest

from hpcckpt.errors import Failure
from hpcckpt.plan import changes
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.status import RunStatus
from hpcckpt.results.collect import collect
from tests.support import collected, edit_json, hpcckpt, severities
from tests.synthetic import START, make_run

CLOSED = "division=closed checkpoint_folder=/ckpt nodes=1 ranks_per_node=8"


def metadata(run, phase):
    return next(run.glob(f"invocations/*-{phase}/metadata.json"))


def with_fields(run, phase, **fields):
    edit_json(metadata(run, phase), lambda record: record.update(fields))
    return run


def test_a_good_run_has_no_findings():
    for index, settings in enumerate(["", "hpc=true", CLOSED, CLOSED.replace("closed", "OPEN")]):
        report = collected(make_run(f"run{index}", settings))
        assert (report["valid"], report["findings"]) == (True, [])
    assert report["gap_seconds"] == 1
    assert report["total_seconds"] == 121
    assert report["results"][0]["write"]["gib_per_s"] == 14 * 8_030_261_248 / 2**30 / 2


def test_thirty_seconds_pass_and_any_more_fail():
    hpcckpt("collect", make_run("a", gap=30)).expect(0)
    hpcckpt("collect", make_run("b", gap=30.001)).expect(1, "cache_flush_validation", "30.001 s")


def test_hpc_makes_the_gap_rules_warnings_that_show_their_values():
    rules = ["cache_flush_validation", "checkpoint_timestamp_gap"]
    strict, relaxed = (collected(make_run(v, f"hpc={v}", gap=241.3)) for v in ("no", "yes"))
    assert (strict["valid"], severities(strict)) == (False, dict.fromkeys(rules, "error"))
    assert (relaxed["valid"], severities(relaxed)) == (True, dict.fromkeys(rules, "warning"))
    assert [finding["figures"]["gap"] for finding in relaxed["findings"]] == [241.3, 241.3]
    assert relaxed["findings"][0]["figures"]["cache"] == "cold"
    assert [finding["changes"] for finding in strict["findings"]] == [[{"hpc": True}]] * 2


def test_hpc_is_read_from_the_metadata():
    run = make_run("run", gap=40)
    edit_json(metadata(run, "read"), lambda record: record["args"].update(hpc=True))
    assert severities(collected(run)) == {"cache_flush_validation": "warning"}


@pytest.mark.parametrize(
    ("phase", "fields", "check"),
    [
        ("write", {"status": "failed", "error": "disk on fire"}, "failed_phase"),
        ("read", {"status": "stopped"}, "failed_phase"),
        ("read", {"status": "running"}, "failed_phase"),  # Its deadline has long passed.
        ("read", {"run_id": "another"}, "mixed_runs"),
        ("read", {"steps": []}, "damaged_record"),
        ("read", {"hosts": []}, "damaged_record"),
        ("write", {"args": {"hpc": True, "num_checkpoints_write": 10}}, "fsync"),
        ("read", {"invocation_end_time": None}, "total_duration"),
    ],
)
def test_hpc_relaxes_nothing_else(phase, fields, check):
    run = with_fields(make_run("run", "hpc=true", start=START), phase, **fields)
    assert severities(hpcckpt("collect --json", run).expect(1).json)[check] == "error"


def test_overlap_and_skew():
    assert severities(collected(make_run("a", "hpc=true", gap=-45)))["phase_overlap"] == "error"
    assert severities(collected(make_run("b", gap=-2))) == {"clock_skew": "warning"}


def test_a_missing_read_is_not_finished():
    run = make_run("run")
    shutil.rmtree(metadata(run, "read").parent)
    assert severities(hpcckpt("collect --json", run).expect(3).json) == {"missing_phase": "error"}


def test_a_read_of_an_earlier_write_does_not_count_for_a_later_one():
    run = make_run("run", "hpc=true")
    shutil.copytree(run / "invocations/001-write", run / "invocations/003-write")
    edit_json(run / "invocations/003-write/metadata.json", lambda r: r.update(series="003-write"))
    report = collected(run)
    assert not report["valid"] and report["results"][0]["read"]["gib_per_s"] is None


def test_a_relaunch_is_named_among_the_invocations():
    run = make_run("run", "checkpoints=2")
    shutil.copytree(run / "invocations/002-read", run / "invocations/003-read")
    [found] = [f for f in collected(run)["findings"] if f["check"].endswith("_structure")]
    assert found["figures"]["launches"] == ["001-write", "002-read", "003-read"]


def test_a_read_that_did_not_finish_is_not_shown_as_corrupt():
    run = with_fields(make_run("run", "checkpoints=2"), "read", status="failed", error="killed")
    assert hpcckpt("collect", run).expect(1).out.splitlines()[3].split()[-3:] == ["-", "cold", "-"]


def test_an_unproven_read():
    unproven = {"filesystem": "fuse.mystery"}
    lenient = collected(make_run("a", **unproven))
    assert lenient["valid"]
    assert severities(lenient) == {"cold_read": "warning", "checkpoint_data_size_ratio": "warning"}
    strict = collected(make_run("b", "require_cold=true", **unproven))
    assert severities(strict)["cold_read"] == "error"


def test_warnings_about_the_set_up():
    run = with_fields(make_run("a", CLOSED), "write", results_on_same_filesystem=True)
    assert severities(collected(run)) == {"separate_filesystems": "warning"}
    run = make_run("b", "size=64KiB nodes=101")
    assert severities(collected(run)) == {"padding": "warning"}
    run = make_run("c")
    edit_json(run / "plan.json", lambda plan: plan["read"].update(nodes=3))
    assert severities(collected(run)) == {"node_count": "warning"}


@pytest.mark.parametrize(("division", "is_warned"), [("closed", True), ("open", False)])
def test_four_ranks_a_node_are_a_warning_in_the_closed_division(division, is_warned):
    words = f"division={division} checkpoint_folder=/ckpt nodes=2 ranks_per_node=4"
    assert ("4.6.2" in hpcckpt(f"render --site slurm {words}").expect(0).err) == is_warned
    report = collected(make_run("run", words))
    assert report["valid"]
    assert severities(report) == ({"processes_per_host": "warning"} if is_warned else {})


@pytest.mark.parametrize(
    ("options", "check"),
    [
        ("--size 1GiB", "model:"),
        ("--nodes 4", "process_count:"),
        ("--nodes 4 --ranks-per-node 2", "processes_per_host:"),
        ("--keep-last 2", "checkpoint_count:"),
        ("--checkpoint-folder run/in", "separate_paths:"),
        ("--model llama3-70b --nodes 3 --division open", "a multiple of 8"),
    ],
)
def test_division_rules_refuse_before_submitting(options, check):
    line = "render --site slurm --run-dir run --checkpoint-folder /ckpt --division CLOSED"
    hpcckpt(line).expect(0)
    hpcckpt(f"{line} {options}").expect(2, check)


def test_the_headline_is_bytes_over_time_not_the_mean_of_rates():
    # OpenLake's published MLPerf Storage v3.0 writes.
    times = [9.253248, 9.12594, 8.950861, 8.985315, 10.061354]
    times += [40.97919, 53.885852, 53.066919, 48.828771, 51.04426]
    report = collected(make_run("run", seconds=lambda _, __, number: times[number - 1]))
    write = report["results"][0]["write"]
    assert write["gib_per_s"] == pytest.approx(3.5592, abs=1e-3)
    assert write["mean_of_rates_gib_per_s"] == pytest.approx(6.7213, abs=1e-3)


@pytest.mark.parametrize("file", ["plan.json", "invocations/002-read/metadata.json"])
def test_a_newer_format_is_refused(file):
    run = make_run("run")
    edit_json(run / file, lambda record: record.update(format=2))
    hpcckpt("collect", run).expect(2, "has format 2", "Upgrade")


def test_damaged_records_never_change_a_valid_result():
    run = make_run("run", "checkpoints=2 size=1GiB hpc=true")

    def figures():
        history = RunRecords.of(RunDir.open(run))
        [judged] = collect([(history, RunStatus.of(history))])
        write, read = judged.variants[0].write, judged.variants[0].read
        return judged.verdict.valid and (
            write.timings.gib_per_s,
            read.timings.gib_per_s,
            read.cache,
        )

    truth, chance = figures(), random.Random(0)
    assert truth
    for path in sorted(run.rglob("*.json")):
        original = path.read_bytes()
        flips = (chance.randrange(len(original) * 8) for _ in range(len(original) // 30))
        number = int.from_bytes(original)
        flipped = [(number ^ 1 << bit).to_bytes(len(original)) for bit in flips]
        for content in [*flipped, original[: len(original) // 2], b"", None]:
            path.unlink() if content is None else path.write_bytes(content)
            try:
                assert figures() in (truth, False), (path, content)
            except Failure:
                assert path.name == "plan.json" or b'"format": 1' not in content
        path.write_bytes(original)


def test_a_folder_that_is_no_run():
    for command in ("collect", "status", "cancel", "clean", "submit"):
        hpcckpt(command, ".").expect(2, "not a run directory")


def test_a_copied_run_collects_but_is_not_submitted():
    shutil.move(make_run("run"), "laptop")
    hpcckpt("collect laptop").expect(0)
    assert Path("laptop/report.html").exists() and not Path("run").exists()
    hpcckpt("submit laptop").expect(2, "was rendered in")


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in list(value if isinstance(value, dict) else range(len(value[:2]))):
            yield from places_in(value[key], (*path, key))


def test_no_value_in_a_plan_leads_to_a_traceback():
    """Each is replaced by others of its type. The run's cures make the collector plan anew."""
    step = {"stages": {"transfer": 0.5}, "cores": 4, "cpu_seconds": 2}
    settings = "checkpoints=1 size=1GiB weights_only=true train_step=1s"
    run = make_run("run", settings, seconds=lambda *_: 0.5, fields=lambda *_: step)
    original = (run / "plan.json").read_text()
    others = {int: [0, -1], float: [-1.0], str: ["{x"], list: [[]]}
    for *path, last in list(places_in(json.loads(original)))[1:]:
        plan = json.loads(original)
        holder = functools.reduce(operator.getitem, path, plan)
        for value in others.get(type(holder[last]), ()):
            holder[last] = value
            (run / "plan.json").write_text(json.dumps(plan))
            changes._answers.clear()
            assert hpcckpt("status run").code in (0, 1, 2), (path, last)
