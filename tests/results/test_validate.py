"""Result folders in the shapes that mlpstorage writes."""

import json
import re
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from tests.support import collected, edit_json, files_below, hpcckpt, message_of, severities
from tests.synthetic import make_run

GIB = 104.70452117919922


def invocation(name, verb, start, end, version=2, division="closed", hosts=1, **args):
    """`verb` is "save", "load" or "save load"."""
    folder = Path(args.pop("below", "llama3-8b"), name)
    rate, overrides = args.pop("rate", 20.0), args.pop("overrides", {})
    folder.mkdir(parents=True, exist_ok=True)
    counts = {
        "num_checkpoints_write": 10 * ("save" in verb),
        "num_checkpoints_read": 10 * ("load" in verb),
    }
    usual = {
        "model": "llama3-8b",
        "num_processes": 8,
        "results_dir": "/r",
        "checkpoint_folder": "/c",
    }
    config = {"checkpoint": {"fsync": args.pop("fsync", True), "num_checkpoints_read": 10}}
    metadata = {"args": usual | counts | args, "verification": division, "odd": float("nan")}
    metadata["combined_params" if version == 2 else "parameters"] = config
    metadata["params_dict" if version == 2 else "override_parameters"] = overrides
    if version == 3:
        metadata |= {"invocation_start_time": start, "invocation_end_time": end}
        start = start[:-2] + "50"  # Its imports took 50 s.
    metric = {"checkpoint_size_GB": GIB, "save_checkpoint_io_mean_GB_per_second": float("nan")}
    for each in verb.split():
        metric[f"{each}_checkpoint_io_mean_GB_per_second"] = rate + 5 * (each == "load")
        metric[f"{each}_checkpoint_duration_mean_seconds"] = 6.0
    summary = {"start": start, "end": end, "num_hosts": hosts, "hostname": name, "metric": metric}
    (folder / f"checkpointing_{name}_metadata.json").write_text(json.dumps(metadata))
    (folder / "summary.json").write_text(json.dumps(summary | {"host_memory_GB": [1000]}))
    return folder


def at_minute(minute, verb, **options):
    """An invocation of 55 s, named by its start."""
    start = datetime(2025, 6, 26, 10) + timedelta(minutes=minute)
    end = start + timedelta(seconds=55)
    return invocation(f"{start:%H%M}", verb, start.isoformat(), end.isoformat(), **options)


def validated(flags=""):
    before = files_below(".")
    outcome = hpcckpt(f"validate . --json {flags}")
    assert files_below(".") == before and outcome.code == (not outcome.json["valid"])
    for finding in outcome.json["findings"]:  # The reader did not make the run, with any tool.
        assert set(re.findall(r"--[a-z-]+", finding["message"])) <= {"--hpc"}
        assert not re.search(r"[Rr]epeat|Run the|collect|afterok", finding["message"])
    return outcome.json


def errors(report):
    return {check for check, severity in severities(report).items() if severity == "error"}


def split_run(read_start="10:02:00", **options):
    invocation("1", "save", "2025-06-26T10:00:00", "2025-06-26T10:01:50", **options)
    invocation("2", "load", f"2025-06-26T{read_start}", "2025-06-26T10:21:00", **options)
    return validated()


@pytest.mark.parametrize("hpc", [False, True])
def test_a_queue_wait_between_the_jobs(hpc):
    report = split_run("10:20:00", hpc=hpc)
    assert (report["valid"], report["gap_seconds"]) == (hpc, 1090)
    for rule in ("cache_flush_validation", "checkpoint_timestamp_gap"):
        assert severities(report)[rule] == ("warning" if hpc else "error")
    assert "checkpoint_invocation_structure" not in severities(report)
    assert "not the writer's" in message_of(report, "cold_read")
    [result] = report["results"]
    assert (result["write"]["gib_per_s"], result["read"]["gib_per_s"]) == (20, 25)
    assert result["write"]["bytes_over_time_gib_per_s"] == pytest.approx(GIB / 6)


def test_version_three_leaves_start_up_out_of_the_gap():
    report = split_run(version=3)
    assert (report["valid"], report["gap_seconds"]) == (True, 10)


@pytest.mark.parametrize(
    ("options", "check"),
    [
        ({"num_processes": 16}, "process_count"),
        ({"hosts": 4}, "processes_per_host"),
        ({"model": "gpt"}, "model"),
        ({"checkpoint_folder": "/r"}, "separate_paths"),
        ({"fsync": False}, "fsync"),
        ({"read_start": "10:01:40"}, "phase_overlap"),
    ],
)
def test_rules_fire_whatever_the_letter_case(options, check):
    assert severities(split_run(division="CLOSED", **options))[check] == "error"


def test_three_invocations_and_a_damaged_one():
    invocation("3", "load", "2025-06-26T11:00:00", "2025-06-26T11:01:00")
    found = severities(split_run())
    assert found["checkpoint_invocation_structure"] == found["checkpoint_count"] == "error"
    Path("llama3-8b/3/summary.json").write_text("{")
    assert severities(split_run())["damaged_record"] == "error"


def test_a_folder_with_no_results():
    hpcckpt("validate .").expect(2, "holds no MLPerf results")


def test_hpc_is_assumed_and_not_stamped():
    assert "validate --hpc" in message_of(split_run("10:20:00"), "cache_flush_validation")
    report = validated("--hpc")
    assert (report["valid"], report["hpc"], report["gap_seconds"]) == (True, False, 1090)
    assert "assumed, not stamped" in message_of(report, "hpc_assumed")
    hpcckpt("validate . --hpc").expect(0, "VALID (HPC exemption assumed)", "not in MLPerf's rules")


@pytest.mark.parametrize("options", [{}, {"read_start": "10:20:00", "hpc": True}])
def test_hpc_changes_nothing_in_a_run_that_does_not_need_it(options):
    assert split_run(**options) == validated("--hpc")


def test_hpc_relaxes_nothing_else():
    split_run("10:20:00", fsync=False, num_processes=16)
    assert errors(validated("--hpc")) == {"fsync", "process_count"}


@pytest.mark.parametrize(
    ("version", "division", "model", "processes", "valid"),
    [
        (2, "closed", "llama3-70b", 8, True),
        (2, "open", "llama3-405b", 8, True),
        (2, "closed", "llama3-70b", 16, False),
        (2, "closed", "llama3-8b", 4, False),
        (3, "closed", "llama3-70b", 8, False),
        (3, "closed", "llama3-8b", 8, True),
        (3, "open", "llama3-70b", 16, True),  # mlpstorage calls any smaller run a subset.
    ],
)
def test_subsets_by_round(version, division, model, processes, valid):
    subset = {
        "model": model,
        "num_processes": processes,
        "overrides": {"checkpoint.mode": "subset"},
    }
    report = split_run(version=version, division=division, **subset)
    assert errors(report) == (set() if valid else {"process_count"})
    assert report["versions"] == {"mlperf_storage": f"v{version}.0"}
    assert report["workload"].endswith("subset") == ((model, processes) != ("llama3-8b", 8))


def test_eight_processes_are_no_subset_unless_they_say_so():
    assert errors(split_run(model="llama3-70b")) == {"process_count"}


@pytest.mark.parametrize(("version", "found"), [(2, {"checkpoint_count"}), (3, set())])
def test_counts_in_the_open_division_by_round(version, found):
    at_minute(0, "save load", version=version, division="open", num_checkpoints_write=3)
    assert errors(validated()) == found


@pytest.mark.parametrize("version", [2, 3])
def test_a_phase_in_pieces_by_round(version):
    at_minute(0, "save", version=version, num_checkpoints_write=9, rate=10)
    at_minute(1, "save", version=version, num_checkpoints_write=1, rate=30)
    for minute in range(2, 12):
        at_minute(minute, "load", version=version, num_checkpoints_read=1, rate=minute)
    report = validated()
    assert errors(report) == (set() if version == 2 else {"checkpoint_invocation_structure"})
    if version == 2:
        [result] = report["results"]
        assert (result["write"]["gib_per_s"], result["read"]["gib_per_s"]) == (12, 11.5)
        assert result["read"]["bytes_over_time_gib_per_s"] == pytest.approx(GIB / 6)
        assert (report["gap_seconds"], report["total_seconds"]) == (5, 715)


@pytest.mark.parametrize(("called", "valid"), [("100225", True), ("100226", False)])
def test_start_up_is_not_held_against_version_two(called, valid):
    split_run("10:05:00")
    for name, time in (("1", "095950"), ("2", called)):
        times = {"run_datetime": f"20250626_{time}", "runtime": 125}
        edit_json(
            next(Path("llama3-8b", name).glob("*metadata.json")), lambda m, t=times: m.update(t)
        )
    report = validated()
    assert (report["valid"], report["gap_seconds"]) == (valid, 190)


@pytest.mark.parametrize("claim", [{"below": "Open/Acme/results/x/8b"}, {"closed": False}])
def test_the_division_is_the_one_entered_not_the_one_that_the_settings_allow(claim):
    report = split_run(division="closed", num_processes=512, hosts=64, **claim)
    assert report["valid"] and report["workload"].endswith("open")


def test_only_equal_paths_clash():
    assert split_run(checkpoint_folder="/r/checkpoints")["valid"]


def test_one_run_has_the_shape_of_a_collected_one():
    at_minute(0, "save load")
    assert list(validated()) == list(collected(make_run("run")))
    assert "runs" not in validated()  # The run of hpcckpt is passed over.


def test_each_of_several_runs_in_a_folder_is_judged_and_shown():
    at_minute(0, "save load", rate=11)
    at_minute(10, "save", rate=12)
    at_minute(11, "load", rate=12)
    report = validated()
    assert report["valid"] and [run["gap_seconds"] for run in report["runs"]] == [None, 5]
    rates = [(each["name"], each["write"]["gib_per_s"]) for each in report["results"]]
    assert rates == [("llama3-8b/1000", 11), ("llama3-8b/1010", 12)]

    at_minute(20, "save")
    at_minute(30, "load")
    report = validated()
    assert [run["valid"] for run in report["runs"]] == [True, True, False]
    assert (report["valid"], report["gap_seconds"], len(report["launches"])) == (False, 545, 5)
    assert report["findings"][0]["message"].startswith("llama3-8b/1020: ")
    assert report["findings"][0]["figures"]["gap"] == 545
    hpcckpt("validate .").expect(1, "2 valid", "llama3-8b/1010 104.7 GiB 12.0 at most 17.0 VALID")
    hpcckpt("validate . --hpc").expect(0, "(HPC exemption assumed): 3 runs", "17.0 VALID llama3")


def test_a_submitters_folder():
    large = {"model": "llama3-70b", "num_processes": 64, "hosts": 8}
    at_minute(0, "save load", below="results/a/checkpointing/llama3-8b")
    at_minute(0, "save load", below="results/a/checkpointing/llama3-70b", fsync=False, **large)
    for minute, verb in ((0, "save"), (2, "load")):  # Two models in one folder, taking turns.
        at_minute(minute, verb, below="results/b", hpc=True)
        at_minute(minute + 1, verb, below="results/b", hpc=True, **large)
    for other in ("results/a/training/unet3d/run", "results/a/kv_cache/x", "code-1a2b/tests"):
        at_minute(0, "save", below=other)
    at_minute(5, "save", below="results/a/checkpointing/llama3-8b", command="datasize")
    renamed = at_minute(0, "save", below="results/a/vdb")
    edit_json(next(renamed.glob("*metadata.json")), lambda m: m.update(benchmark_type="vectordb"))
    assert {run["run_id"]: errors(run) for run in validated()["runs"]} == {
        "results/a/checkpointing/llama3-70b": {"fsync"},
        "results/a/checkpointing/llama3-8b": set(),
        "results/b/1000": set(),
        "results/b/1001": set(),
    }


def test_renamed_folders_are_put_in_time_order():
    at_minute(0, "save").rename("llama3-8b/write")
    at_minute(1, "load").rename("llama3-8b/read")
    assert validated()["valid"]


def test_a_read_of_other_files_and_a_phase_alone():
    write = at_minute(0, "save")
    assert errors(validated()) == {"missing_phase", "checkpoint_count"}
    at_minute(1, "load", checkpoint_folder="/other")
    assert errors(validated()) == {"mixed_runs"}
    (write / "summary.json").unlink()
    assert "failed_phase" in errors(validated())


@pytest.mark.parametrize(
    "content",
    ["[]", "{}", '{"args": {"num_processes": []}}', '{"args": {}, "invocation_end_time": "noon"}'],
)
def test_damage_among_several_runs_is_shown_apart(content):
    folders = [at_minute(minute, "save load") for minute in range(3)]
    next(folders[1].glob("*metadata.json")).write_text(content)
    report = validated()
    assert [run["valid"] for run in report["runs"]] == [True, True, False]
    assert "1001" in message_of(report, "damaged_record")


def test_compare_takes_mlperfs_results_as_bytes_over_time():
    split_run()
    make_run("ours", "engine=orbax,raw", seconds=lambda *_: 3.0)
    rows = hpcckpt("compare llama3-8b ours --json").expect(0).json["rows"]
    assert rows[0]["gib_per_s"] == pytest.approx(GIB / 6)
    assert [row["ratio"] for row in rows[2:]] == pytest.approx([2] * 4, rel=0.01)
    Path("empty").mkdir()
    hpcckpt("compare ours empty").expect(2, "not a run directory", "no MLPerf results")


@pytest.mark.parametrize("division", ["closed", "open"])
@pytest.mark.parametrize("recorded", [3, 10])
def test_checkpoints_count_as_they_were_recorded(division, recorded):
    for minute, verb in enumerate(["save", "load"]):
        folder = at_minute(minute, verb, version=3, division=division)
        steps = {f"{verb}_ckpt{n}": {"duration": 5.0} for n in range(recorded)}
        (folder / "0_per_epoch_stats.json").write_text(json.dumps({"1": steps}))
    report = validated()
    assert [each["writes"] + each["reads"] for each in report["launches"]] == [recorded] * 2
    assert report["valid"] == ("missing_checkpoints" not in errors(report)) == (recorded == 10)


@pytest.mark.parametrize(
    ("named", "hosts"),
    [
        ([f"n{n}:64" for n in range(16)], 16),
        ([",".join(f"n{n}" for n in range(16))], 16),
        (["127.0.0.1"], 961),  # The default, so the launcher had its own list.
    ],
)
def test_hosts_count_as_the_arguments_name_them(named, hosts):
    for minute, verb in enumerate(["save", "load"]):
        folder = at_minute(minute, verb, hosts=961, model="llama3-1t", num_processes=1024)
        edit_json(next(folder.glob("*metadata.json")), lambda m: m["args"].update(hosts=named))
    report = validated()
    assert report["launches"][0]["nodes"] == hosts and report["valid"] == (hosts == 16)
    assert any("961" in note for note in report["notes"]) == (hosts == 16)


def test_extra_saves_make_up_for_no_missing_load():
    for minute, (verb, count) in enumerate([("save", 13), ("load", 7)]):
        folder = at_minute(minute, verb, version=3, division="open")
        steps = {f"{verb}_ckpt{n}": {"duration": 5.0} for n in range(count)}
        (folder / "0_per_epoch_stats.json").write_text(json.dumps({"1": steps}))
    assert errors(validated()) == {"missing_checkpoints"}
