"""A report says what was recorded, and no more."""

import os
import shutil
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from hpcckpt import text
from tests.support import collected, edit_json, hpcckpt
from tests.synthetic import make_run


def read_again(run, days=0):
    """Adds a second complete read, so many days after the first."""

    def later(fields, *names):
        for name in names:
            fields[name] = (datetime.fromisoformat(fields[name]) + timedelta(days, 60)).isoformat()

    def move(record):
        later(record, "invocation_start_time", "invocation_end_time")
        for step in record["steps"]:
            later(step, "start_time")

    shutil.copytree(run / "invocations/002-read", run / "invocations/003-read")
    edit_json(run / "invocations/003-read/metadata.json", move)


def test_every_command_gives_one_verdict_on_a_launch_that_could_not_close_its_record():
    start = datetime.now(UTC) - timedelta(minutes=4)
    run = make_run("runs/run", "site=local hpc=true checkpoints=1", start=start)
    read_again(run)
    never_closed = {"status": "running", "job_id": f"{2**22 + 1}@{socket.gethostname()}"}
    edit_json(run / "invocations/002-read/metadata.json", lambda r: r.update(never_closed))
    assert hpcckpt("history runs --json").json["runs"][0]["valid"]
    assert hpcckpt("compare --json", run, run).json["verdicts"] == ["VALID"] * 2
    assert collected(run)["valid"]


@pytest.mark.parametrize(
    ("nbytes", "words"), [(2**30 - 2**18, "1 GiB"), (2**30 - 2**20, "1023 MiB"), (1023, "1023 B")]
)
def test_sizes_are_as_a_person_would_write_them(nbytes, words):
    assert text.size(nbytes) == words


def test_so_are_a_scaled_state_and_a_long_gap():
    outcome = hpcckpt("collect", make_run("run", "size=1GiB", gap=1130.360223))
    assert "10 x 1 GiB" in outcome.expect(1, "18.8 min").text and "1130" not in outcome.text


@pytest.mark.parametrize(("gap", "headline"), [(7200, "PASS under the HPC exemption"), (1, "PASS")])
def test_the_headline_names_the_exemption_where_the_run_needs_it(gap, headline):
    run = make_run("run", "hpc=true", gap=gap)
    assert hpcckpt("collect run").expect(0).out.startswith(f"{headline}: ")
    assert f"{headline}<" in (run / "report.html").read_text()
    assert hpcckpt("status run --json").json["verdict"] == "VALID"


def test_each_phase_has_its_own_versions():
    run = make_run("run")
    edit_json(run / "invocations/002-read/metadata.json", lambda r: r["versions"].update(jax="2"))
    assert [each["versions"]["jax"] for each in collected(run)["launches"]] == ["1", "2"]
    hpcckpt("collect run").expect(0, "ran with jax 1 and 2")
    assert "1 in 001-write, 2 in 002-read" in (run / "report.html").read_text()


def test_a_second_read_has_its_own_date():
    run = make_run("runs/run", "hpc=true", start=datetime(2026, 3, 1, tzinfo=UTC))
    assert collected(run)["reread_time"] is None
    read_again(run, days=30)
    assert collected(run)["reread_time"].startswith("2026-03-31")
    hpcckpt("collect", run).expect(0, "read again on 2026-03-31", "replace those of 2026-03-01")
    hpcckpt("history runs").expect(0, "read again 2026-03-31")


def test_bytes_that_the_engine_could_not_count_are_unknown():
    run = make_run("run", fields=lambda *_: {"moved_bytes": 0})
    [result] = collected(run)["results"]
    assert result["stored_bytes"] is None and result["read"]["amplification"] is None


def test_the_page_says_how_to_repeat_the_run_from_its_own_settings():
    run = make_run("run")
    shutil.copytree(run, "copy")
    assert collected("copy")["repeat_command"].endswith(f"--config {Path.cwd()}/copy/settings.toml")
    assert "copy/settings.toml" in Path("copy/report.html").read_text()
    Path("copy/settings.toml").unlink()  # As in a run of an earlier release.
    assert collected("copy")["repeat_command"] == ""


@pytest.mark.reads_report_html
def test_a_folder_whose_name_is_not_utf_8():
    odd = make_run("runs/a", "checkpoints=2").rename(os.fsdecode(b"runs/caf\xe9")).absolute()
    other = make_run("runs/b", "checkpoints=2")
    assert hpcckpt("history runs --json --csv all.csv").expect(0).json["runs"][0]["run_dir"] == str(
        odd
    )
    hpcckpt("history runs").expect(0, "caf")
    for command in ("collect", "status", "status --json", f"compare --plot p.png {other}"):
        hpcckpt(command, odd).expect(0)
    (odd / "plan.json").write_text("{")
    hpcckpt("history runs").expect(0, "is damaged")
    hpcckpt("collect", odd).expect(1, "is damaged")


def test_a_first_run_prints_at_most_twelve_lines():
    step = {"stages": {"transfer": 2}, "cores": 2, "cpu_seconds": 3.2, "busy_share": 1}
    run = make_run(
        "run", "site=local", filesystem="ext4", fetched_bytes=2**30, fields=lambda *_: step
    )
    out = hpcckpt("collect", run).expect(0, "cold", "limited by client-cpu", "run/report.html").out
    assert len(out.splitlines()) <= 12 and max(map(len, out.splitlines())) <= 100
    assert "MLPerf" not in out and "save every" not in out
    closed = make_run("closed", "division=closed checkpoint_folder=/ckpt")
    hpcckpt("collect", closed).expect(0, "MLPerf mean of rates")
