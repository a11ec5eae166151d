"""history, targets, and compare's files."""

import csv
from pathlib import Path

import pytest

from tests.support import collected, edit_json, hpcckpt, rendered, severities
from tests.synthetic import make_run

DAYS = [2.0, 2.2, 1.9, 2.1, 2.05, 1.95]


def nightly(times, settings=""):
    for seconds in times:
        name = f"runs/night-{99 - len(list(Path().glob('runs/*')))}"  # Not in the order of time.
        run = make_run(name, settings, seconds=lambda _, __, n, s=seconds: s * (1 + n / 1000))
    return run


def test_it_lists_in_time_order_and_marks_what_changed():
    nightly(DAYS[:2], "label=before")
    nightly([9], "nodes=4")
    run = nightly(DAYS[:1], "label=after stripe_count=8")
    edit_json(run / "invocations/002-read/metadata.json", lambda r: r["versions"].update(jax="2"))
    rendered("--site slurm", at="runs/a/b/unstarted")
    (rendered("--site slurm", at="runs/broken") / "plan.json").write_text("{")
    history = hpcckpt("history runs --json").expect(0).json
    assert [run["label"] for run in history["runs"]] == ["before", "before", "", "after", ""]
    assert history["runs"][3]["changes"] == {"stripe_count": [0, 8], "jax": ["1", "1 then 2"]}
    hpcckpt("history runs").expect(0, "not started", "Workload 2:", "broken/plan.json is damaged")
    assert (
        "Mark 1: stripe_count from 0 to 8, jax from 1 to 1 then 2"
        in Path("runs/history.html").read_text()
    )


def test_a_link_to_a_run_counts_once_and_other_links_are_not_followed():
    newest = nightly(DAYS)
    Path("runs/latest").symlink_to(newest.absolute())
    Path("runs/up").symlink_to("..")
    make_run("elsewhere/unrelated")
    slow = make_run("elsewhere/slow", seconds=lambda _, __, n: 4 + n / 1000)
    Path("runs/linked").symlink_to(slow.absolute())
    runs = hpcckpt("history runs --threshold 10% --json").expect(1).json["runs"]
    assert len(runs) == 7
    assert [Path(run["run_dir"]).name for run in runs[-2:]] == [newest.name, "linked"]


def test_a_folder_without_runs_is_refused():
    hpcckpt("history .").expect(2, "holds no run")


def test_a_contracts_figure_is_a_check_that_keeps_the_diagnosis():
    met = make_run("met", "min_write=50GiB/s min_read=50GB/s")  # 105 GiB in 2 s.
    assert collected(met)["valid"]
    report = collected(make_run("missed", "min_write=50GiB/s min_read=60GiB/s"))
    assert severities(report) == {"below_target": "error"} and report["results"][0]["read"]["why"]
    hpcckpt("status missed").expect(1, "the read must reach 60.0 GiB/s (--min-read): orbax at 52.4")
    for typed in ("10", "10Gb/s", "fast"):
        hpcckpt("render --min-write", typed).expect(2, "is not a rate in bytes")


def test_a_label_stays_text_in_every_form():
    label = '=1+1,"$(touch${IFS}x)"<b>`y`\''
    run = make_run("run", f"label={label}")
    assert collected(run)["label"] == label
    [row, *_] = csv.DictReader((run / "report.csv").read_text().splitlines())
    assert row["label"] == f"'{label}"
    hpcckpt("history .").expect(0, label)
    for page in (run / "report.html", run / "report.md", Path("history.html")):
        assert (
            "touch" in page.read_text() and "<b>`y`" not in page.read_text().partition("To rep")[0]
        )
    assert not any("IFS" in script.read_text() for script in run.glob("*.sh"))


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a", b"<?xml")]
)
def test_compare_draws_the_format_that_is_named(name, start):
    hpcckpt("compare --plot", name, make_run("one"), make_run("other")).expect(0)
    assert Path(name).read_bytes().startswith(start)
    assert "Side by side" in Path("hpcckpt-compare.html").read_text()
