"""tune, compare and the checkpoint interval."""

import json
import sys
from pathlib import Path

import pytest

from hpcckpt.results.judged import interval
from hpcckpt.results.judged.tuning import rank
from hpcckpt.results.measured.asked import asked_by
from hpcckpt.results.measured.run import MeasuredRun
from tests.results.test_significance import result
from tests.support import collected, edit_json, hpcckpt, message_of, plan_of, shell
from tests.synthetic import make_run


def test_young_and_dalys_interval():
    advice = interval.optimum(cost=10, commit=10, restore=0, mtbf=28.8 * 3600, step=0.5)
    assert (advice.seconds, advice.steps) == (24 * 60, 2880)
    assert advice.lost_share == pytest.approx(0.014, abs=5e-4)
    assert interval.optimum(cost=0.01, commit=600, restore=0, mtbf=3600).seconds == 600


def test_a_checkpoint_in_flight_at_a_failure_is_lost_too():
    quick, slow = (interval.optimum(1, commit, 0, 10_000) for commit in (1, 101))
    assert slow.lost_share - quick.lost_share == pytest.approx(100 / 10_000)


def test_an_interval_comes_only_from_training_time_lost_and_when_it_is_asked_for():
    def intervals(line):
        results = hpcckpt(f"collect --json {line}").json["results"]
        return [[round(each["seconds"]) for each in one["intervals"]] for one in results]

    make_run("run", "engine=orbax,hdf5", seconds=lambda *_: 10.0)
    assert intervals("run") == [[], []]
    assert intervals("run --mtbf 28.8h") == [[], [24 * 60]]  # All of a synchronous save is lost.
    hpcckpt("collect run --mtbf 28.8h").expect(0, "Try --train-step 100ms", "device-to-host")
    tiny = make_run("tiny", "size=1GiB train_step=1s")
    hpcckpt("collect", tiny).expect(0, "state of 1 GiB, not for the real model", "arXiv:2410.21680")


def test_the_interval_of_each_engine_uses_its_measured_loss_and_counts_steps():
    settings = "engine=orbax,orbax-direct,hdf5,raw train_step=500ms mtbf=28.8h platform=gpu"
    run = make_run("run", settings, seconds=lambda *_: 90.0, lost=lambda v, _: (40, 10)[v])
    hpcckpt("collect", run).expect(
        0,
        "orbax: save every 48 min (5,800 steps).",
        "orbax-direct: save every 24 min (2,900 steps).",
        "hdf5: save every 72 min",
        "lost s",
        "500 ms steps",
        "all of a save of hdf5 and raw counts as lost",
    )
    assert "in host memory, not on the GPUs, for hdf5 and raw" in collected(run)["notes"][0]
    assert collected(run)["results"][0]["write"]["training_lost_seconds"] == [40] * 10


def test_an_invalid_run_gets_no_advice():
    assert collected(make_run("run", filesystem="tmpfs"))["results"][0]["intervals"] == []


def tuned(name, means, sweep, settings="", losses=None):
    def seconds(_, variant, number):
        return means[variant] * (1 + number / 100)

    def lost(variant, number):
        return losses[variant] * (1 + number / 100)

    settings = f"checkpoints=5 {settings}" + (" train_step=1s" if losses else "")
    return collected(make_run(name, settings, seconds=seconds, lost=lost, sweep=sweep))["tuning"]


def remarks(tuning):
    return [(each["name"], each["remark"]) for each in tuning["ranking"]]


def maxtext_lines(tuning):
    lines = (line.partition("#")[0].strip() for line in tuning["maxtext_settings"].splitlines())
    return dict(line.split("=") for line in lines if line)


def test_a_ranking_holds_each_variant_against_the_users_own():
    tuning = tuned("run", [9.1, 4.05, 4, 9], ["chunk_size=1GiB,64MiB,16MiB"])
    assert remarks(tuning) == [
        ("orbax chunk_size=16MiB", "0.44 times as long"),
        ("orbax chunk_size=64MiB", "0.45 times as long"),
        ("orbax", "your settings"),
        ("orbax chunk_size=1GiB", "no real difference"),
    ]
    assert tuning["conclusion"].endswith("not shown to beat orbax chunk_size=64MiB.")
    settings = [f"{key}={value}" for key, value in maxtext_lines(tuning).items()]
    assert hpcckpt("configview --json", *settings).json["settings"]["chunk_size"] == 2**24


def test_with_the_loop_the_training_time_lost_ranks_and_not_the_io_time():
    tuning = tuned("run", [40, 20], ["ocdbt=true,false"], losses=[2, 8])
    assert [each["name"] for each in tuning["ranking"]] == ["orbax", "orbax ocdbt=false"]
    assert [round(each["seconds"]) for each in tuning["ranking"]] == [82, 41]
    assert not tuning["advises_change"]


def test_a_winner_whose_read_is_unproven_is_marked():
    def seconds(_, variant, number):
        return (9, 4)[variant] + number / 100

    run = make_run("run", sweep=["ocdbt=true,false"], seconds=seconds, filesystem="fuse.other")
    assert collected(run)["tuning"]["conclusion"].endswith("may come from a cache.")


def test_a_sweep_of_restores_gives_no_code_for_saves():
    asked = asked_by(plan_of("site=slurm"), MeasuredRun(run_dir="", variants=[]))
    variants = [result("orbax", [], [9.0, 9.1, 9.2]), result("other", [], [4.0, 4.1, 4.2])]
    tuning = rank(variants, asked)
    assert tuning.conclusion.startswith("Use other: a restore takes")
    assert (tuning.orbax_code, tuning.maxtext_settings, tuning.maxtext_command) == ("", "", None)


def test_a_sweep_of_raw_is_ranked_and_its_shares_are_of_the_users_own_settings():
    tuning = tuned("run", [2, 4], ["io_threads=32,8"], "engine=raw")
    assert remarks(tuning) == [
        ("raw io_threads=32", "0.50 times as long"),
        ("raw", "your settings"),
    ]
    assert (tuning["orbax_code"], tuning["maxtext_settings"]) == ("", "")
    assert [each["write"]["share_of_raw"] for each in collected("run")["results"]] == [2, 1]


def test_a_sweep_of_ties_keeps_the_users_settings():
    tuning = tuned("run", [5, 4.95, 5.05], ["chunk_size=0,64MiB,16MiB"])
    assert tuning["conclusion"] == "Keep your settings: no variant is really better."
    assert tuning["winner"] == "orbax" and "chunk_size" not in tuning["maxtext_settings"]


@pytest.mark.parametrize("losses", [None, [4, 1]], ids=["no loop", "a loop on shared cores"])
def test_synchronous_saves_are_never_advised(losses):
    tuning = tuned("run", [4, 1], ["async_save=true,false"], losses=losses)
    assert maxtext_lines(tuning)["async_checkpointing"] == "True" and tuning["winner"] == "orbax"
    assert "stops training" in dict(remarks(tuning))["orbax async_save=false"]


def test_maxtext_gets_the_best_variant_that_it_can_run():
    tuning = tuned("run", [9, 6, 3, 2], ["compression=true,false", "ocdbt=true,false"])
    assert tuning["winner"] == "orbax ocdbt=false compression=false"
    assert "cannot run orbax ocdbt=false compression=false" in tuning["maxtext_settings"]
    assert "has settings for count here.\n# Use orbax ocdbt=false: " in tuning["maxtext_settings"]
    assert maxtext_lines(tuning)["checkpoint_storage_use_ocdbt"] == "False"
    for number, settings in enumerate(["compression=false", "bytes_in_flight=1.5GB size=1GiB"]):
        assert not maxtext_lines(tuned(f"run{number}", [9, 6], ["ocdbt=true,false"], settings))


def test_maxtext_is_told_that_replicas_did_not_share_the_writing():
    lines = maxtext_lines(tuned("run", [4, 9], ["replica_parallel=false,true"], "replicas=2"))
    assert lines["checkpoint_save_use_replica_parallel"] == "False"


def test_maxtexts_line_comes_back_with_the_launcher_and_the_period():
    words = "model_name=qwen3-0.6b checkpoint_period=7 hf_access_token=hush tokenizer_path=a/b"
    sweep = ["engine=orbax,orbax-direct"]
    command = tuned("run", [9, 4], sweep, f"{words} mtbf=50h", losses=[40, 10])["maxtext_command"]
    line = command.splitlines()[-1].split()
    assert line[:4] == ["python", "-m", "hpcckpt.maxtext", "maxtext.trainers.pre_train.train"]
    assert line[4:7] == ["model_name=qwen3-0.6b", "'hf_access_token=***'", "tokenizer_path=a/b"]
    assert line[-1] == "checkpoint_period=1900"  # The root of 2 x 10 s x 50 h, in steps of 1 s.
    assert hpcckpt("collect run").expect(0, line[-1]).text.count("hush") == 0

    # A released MaxText has no key for the chunk size.
    command = tuned("stock", [9, 4], ["chunk_size=0,1MiB"], words)["maxtext_command"]
    assert "\npython -m maxtext." in command and "checkpoint_period=7 " in command
    assert "chunk_size" not in command and "give --train-step" in command


def test_tune_takes_its_own_number_of_checkpoints_of_a_maxtext_run():
    line = "model_name=qwen3-0.6b steps=30 enable_checkpointing=false --site slurm --run-dir run"
    hpcckpt(f"tune --render-only {line}").expect(0)
    plan = json.loads(Path("run/plan.json").read_text())
    assert plan["settings"]["checkpoints"] == 5 and not plan["maxtext"]["has_real_step"]


def test_an_unlimited_file_size_works_as_maxtext_passes_it_to_orbax():
    lines = maxtext_lines(tuned("run", [9, 4], ["target_file_size=2GiB,0"]))
    script = """
import os, sys, jax, orbax.checkpoint as ocp
size, state = int(sys.argv[1]), {"w": jax.numpy.arange(2**20)}
args = ocp.args.PyTreeSave(
    state, {"w": ocp.SaveArgs(chunk_byte_size=size)}, ocdbt_target_data_file_size=size
)
checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=True))
checkpointer.save(os.path.abspath("step"), args=args)
stored = checkpointer.metadata(os.path.abspath("step")).item_metadata["w"]
assert tuple(stored.storage.chunk_shape) == (2**20,)
"""
    size = lines["checkpoint_storage_target_data_file_size_bytes"]
    shell(sys.executable, "-c", script, size).expect(0)


def test_the_winners_code_runs_and_has_its_effect():
    stock = tuned("a", [9, 4], ["compression=true,false"])["orbax_code"]
    direct = tuned("b", [9, 4], ["engine=orbax,orbax-direct"])["orbax_code"]
    script = """
import pathlib, sys, jax
state = abstract_state = {"w": jax.numpy.ones(2**18)}
for index, code in enumerate(sys.argv[1:]):
    path, restored = pathlib.Path(f"step{index}").absolute(), None
    exec(code)
    assert (restored["w"] == 1).all()
    assert sum(file.stat().st_size for file in path.rglob("*")) > 2**20, "it was compressed"
"""
    shell(sys.executable, "-c", script, stock, direct).expect(0)
    assert "DirectCheckpointer" in direct


@pytest.mark.starts_jobs
def test_the_default_sweep_runs_in_one_pair_of_jobs():
    line = "tune --size 2MiB --weights-only --checkpoints 1 --train-step 20ms --run-dir run"
    line += " --ranks-per-node 1"
    outcome = hpcckpt(line).expect(0, "7 variants", "Needs up to", "a job", "# MaxText")
    outcome.expect(0, "Keep your settings", "too noisy", "training lost")
    report = json.loads(Path("run/report.json").read_text())
    assert len(report["launches"]) == 2 and len(report["tuning"]["ranking"]) == 7
    assert {(r["read"]["cache"], r["read"]["verified"]) for r in report["results"]} == {
        ("cold", True)
    }


def test_compare_gives_ratios_and_differences_and_plots_scaling():
    make_run("two", seconds=lambda _, __, number: 4.0 + number % 2)
    make_run("four", "nodes=4", seconds=lambda _, __, number: 2.0 + number % 2 / 2)
    edit_json(
        Path("four/invocations/002-read/metadata.json"), lambda r: r["versions"].update(jax="2")
    )
    comparison = hpcckpt("compare two four --json").expect(0).json
    assert comparison["differences"] == {
        "nodes": [2, 4],
        "read_nodes": [2, 4],
        "jax": ["1", "1 then 2"],
    }
    row = comparison["rows"][2]
    assert row["ratio"] == 2
    assert 1 < row["low"] < 2 < row["high"] < 3 and row["remark"] == "faster"
    assert ">nodes<" in Path("hpcckpt-scaling.svg").read_text()
    hpcckpt("compare two two").expect(0, "too noisy", "are the same")
    make_run("steady", seconds=lambda _, __, number: 4.0 + number / 100)
    hpcckpt("compare steady steady").expect(0, "no real difference")


def test_a_gate_fails_a_run_that_lacks_one_of_the_baselines_engines():
    make_run("base", "engine=orbax,raw")
    make_run("new", "engine=raw")
    hpcckpt("compare base new").expect(0)
    hpcckpt("compare base new --threshold 10%").expect(1, "run 2 lacks the baseline's orbax")
    rows = hpcckpt("compare new base --threshold 10% --json").expect(0).json["rows"]
    assert {row["name"] for row in rows if row["remark"].startswith("not compared")} == {"orbax"}


def test_a_fall_inside_its_own_error_is_no_regression():
    make_run("base", "checkpoints=3", seconds=lambda _, __, number: (0.2, 0.3, 0.25)[number - 1])
    make_run("new", "checkpoints=3", seconds=lambda _, __, number: (0.2, 0.55, 0.25)[number - 1])
    hpcckpt("compare base new --threshold 10%").expect(
        3, "0.75", "too noisy; needs 410 checkpoints"
    )


def test_only_a_node_that_is_really_slow_is_a_finding_and_it_has_a_cost():
    def run(name, times, checkpoints=5):
        def share(node, number):
            return times[node] / max(times) * (1 - node * number / 100)

        settings = f"checkpoints={checkpoints}"
        return collected(make_run(name, settings, seconds=lambda *_: max(times), node_share=share))

    assert run("near", [0.14, 0.11])["findings"] == []
    report = run("far", [6.0, 1.0])
    assert report["valid"] and report["results"][0]["write"]["slow_nodes"] == ["x0"]
    message = message_of(report, "slow_node")
    assert "x0 took 6.2 times as long to write" in message and "5.03 s a checkpoint, 84%" in message
    once = run("once", [6.0, 1.0], checkpoints=1)
    assert once["findings"] == [] and "x0 took 6.1 times as long" in " ".join(once["notes"])


def test_tune_runs_the_loop_and_on_gpus_sweeps_the_transfers_that_fit():
    def tune(line):
        return hpcckpt(f"tune --render-only --site slurm {line}").expect(0).text

    assert "100 ms steps" in tune("") and "steps," not in tune("--train-step 0")
    assert "pinned_transfer" not in tune("")
    small, large = tune("--platform gpu --size 8GiB"), tune("--platform gpu")
    assert "pinned_transfer=false" in small and "transfer_limit=" in small
    assert "copy_on_device=true" in small and "copy_on_device" not in large


def test_a_threshold_catches_regressions_and_invalid_runs():
    make_run("base")
    make_run("slow", seconds=lambda phase, *_: 2.5 if phase == "read" else 2.0)
    make_run("warm", filesystem="tmpfs", seconds=lambda *_: 0.1)
    hpcckpt("compare base slow").expect(0, "0.80")
    hpcckpt("compare base slow --threshold 25%").expect(0)
    hpcckpt("compare base slow --threshold 10%").expect(1, "run 2 regressed: orbax, read")
    assert "20.00" not in hpcckpt("compare base warm").expect(1, "run 2 is invalid").text
    hpcckpt("compare base").expect(2, "two or more")


def test_a_report_says_when_raw_was_not_the_ceiling():
    def run(name, of_raw, **records):
        return make_run(
            name,
            "engine=raw,orbax",
            seconds=lambda _, v, n: (2.0 if v else of_raw) + n % 2,
            **records,
        )

    hpcckpt("collect", run("beaten", 7.0)).expect(
        0, "raw was not the ceiling", "orbax wrote at 300%"
    )
    assert "not the ceiling" not in hpcckpt("collect", run("tied", 2.1)).text
    unproven = hpcckpt("collect", run("unproven", 7.0, filesystem="fuse.other"))
    assert "orbax read at" not in unproven.expect(0, "orbax wrote at 300%").text


def test_tune_sweeps_the_io_options_but_not_against_o_direct():
    line = "tune --engine raw --render-only"
    hpcckpt(line).expect(0, "raw buffered=true", "raw io_threads=32", "raw io_block=1MiB")
    assert "buffered" not in hpcckpt(f"{line} --o-direct").expect(0).text


def test_a_gate_fails_a_fall_that_is_real_though_its_size_is_in_doubt():
    make_run("base", "checkpoints=3", seconds=lambda _, __, n: (1.0, 1.1, 0.9)[n - 1])
    make_run("new", "checkpoints=3", seconds=lambda _, __, n: (1.4, 1.55, 1.3)[n - 1])
    row = hpcckpt("compare base new --threshold 20% --json").expect(1).json["rows"][2]
    assert row["regression"] and row["high"] > 0.8


def test_a_gate_on_single_checkpoints_passes_no_fall():
    make_run("base", "checkpoints=1")
    make_run("new", "checkpoints=1", seconds=lambda *_: 20.0)
    hpcckpt("compare base new --threshold 10%").expect(3, "one checkpoint cannot tell")
    hpcckpt("compare new base --threshold 10%").expect(0, "no fall over the threshold")


def stalling(usual):
    """Two of ten checkpoints stall, which is as many as the test leaves out."""
    return lambda number: 40.0 if number in (3, 7) else usual * (1 + number / 1000)


def test_stalls_that_lower_the_rate_are_never_called_no_difference():
    make_run("base", seconds=lambda _, __, number: 2 * (1 + number / 1000))
    make_run("new", seconds=lambda _, __, number: stalling(2)(number))
    for line, code in (("compare base new", 0), ("compare base new --threshold 10%", 3)):
        words = hpcckpt(line).expect(code, "0.21", "stalled checkpoints").text
        assert "no real difference" not in words and "no regression" not in words


def test_a_variant_whose_stalls_outweigh_its_gain_is_not_advised():
    def seconds(_, variant, number):
        return stalling(1)(number) if variant else 2 * (1 + number / 1000)

    tuning = collected(make_run("run", sweep=["ocdbt=true,false"], seconds=seconds))["tuning"]
    assert not tuning["advises_change"] and "but for its stalls" in tuning["conclusion"]


def test_compare_draws_no_curve_through_unlike_runs():
    make_run("two")
    make_run("four", "nodes=4 size=1TiB")
    make_run("eight", "nodes=8 compression=false")
    hpcckpt("compare two eight").expect(0)
    assert not Path("hpcckpt-scaling.svg").exists()
    hpcckpt("compare two four eight").expect(0)
    assert "orbax compression=true" in Path("hpcckpt-scaling.svg").read_text()
