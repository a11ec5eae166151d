"""The CSV: each row says by itself what ran, where and when."""

import csv
from pathlib import Path

from hpcckpt.records.rundir import RunDir
from tests.jobs.test_study import synthetic
from tests.results.test_validate import at_minute
from tests.support import collected, hpcckpt
from tests.synthetic import add_records, make_run

RELEASED = (
    "run_id,valid,engine,variant,phase,index,bytes,seconds,blocking_seconds,gib_per_s,cache,"
    "training_lost_seconds,start_time,label,nodes,"
)


def rows_of(path):
    assert Path(path).read_text().startswith(RELEASED)
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def distinct(rows, *columns):
    return sorted({tuple(row[name] for name in columns) for row in rows})


def test_each_phase_has_its_own_nodes_and_each_checkpoint_its_own_time():
    synthetic(lambda nodes: 2.0, "--vary read_nodes=1,4 --checkpoints 3 --keep-last 2")
    reads = [row for row in rows_of("study/report.csv") if row["phase"] == "read"]
    assert distinct(reads, "nodes", "ranks", "write_nodes") == [("1", "4", "2"), ("4", "16", "2")]
    assert distinct(reads, "index", "checkpoint") == [("1", "2"), ("2", "3")]
    times = [row["start_time"] for row in rows_of("study/report.csv")]
    assert times == sorted(set(times))


def test_every_varied_setting_and_the_file_system_have_a_column():
    synthetic(lambda nodes: 2.0, "--vary checkpoint_folder=/a,/b", source="mgs@tcp:/fs")
    seen = distinct(rows_of("study/report.csv"), "checkpoint_folder", "filesystem", "mount_source")
    assert seen == [("/a", "lustre", "mgs@tcp:/fs"), ("/b", "lustre", "mgs@tcp:/fs")]


def test_a_row_has_its_own_variants_options_and_no_secret():
    collected(make_run("run", "engine=orbax,raw", ["compression=true,false"]))
    seen = distinct(rows_of("run/report.csv"), "engine", "compression")
    assert seen == [("orbax", "false"), ("orbax", "true"), ("raw", "")]
    hpcckpt("render --site slurm --run-dir secret --python", "env TOKEN=abcdefgh python").expect(0)
    add_records(RunDir.open("secret"))
    collected("secret")
    assert distinct(rows_of("secret/report.csv"), "python") == [("env TOKEN=*** python",)]


def test_a_missed_target_is_told_from_an_invalid_run():
    collected(make_run("run", "checkpoints=1 min_write=1TiB/s"))
    assert distinct(rows_of("run/report.csv"), "valid", "outcome") == [("false", "below-target")]


def test_compare_and_history_write_the_rows_of_their_runs():
    runs = [make_run(f"runs/{name}", "checkpoints=2") for name in "ab"]
    own = [row for run in runs if collected(run) for row in rows_of(run / "report.csv")]
    hpcckpt("compare --csv compare.csv", *runs).expect(0)
    hpcckpt("history runs --csv history.csv").expect(0)
    assert rows_of("compare.csv") == rows_of("history.csv") == own and len(own) == 8


def test_mlperfs_results_have_rows_where_they_have_the_times():
    folder = at_minute(0, "save load")
    hpcckpt("compare --csv all.csv llama3-8b llama3-8b").expect(0, "no row for llama3-8b")
    steps = ",".join(
        f'"{v}_ckpt{n}": {{"duration": 5}}' for v in ("save", "load") for n in range(10)
    )
    (folder / "0_per_epoch_stats.json").write_text(f'{{"1": {{{steps}}}}}')
    hpcckpt("compare --csv all.csv llama3-8b", make_run("run")).expect(0)
    theirs = [row for row in rows_of("all.csv") if row["engine"] == "dlio"]
    assert distinct(theirs, "model", "ranks", "seconds") == [("llama3-8b", "8", "5.0")]
