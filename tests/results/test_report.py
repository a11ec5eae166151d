"""report.html in a real browser, and the other forms of the same record."""

import csv
import html
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from hpcckpt.records.metadata import Progress
from tests.jobs.test_study import synthetic
from tests.support import collected, edit_json, hpcckpt, shell
from tests.synthetic import make_run

pytestmark = pytest.mark.reads_report_html

FIRST_SCREEN = 680  # What a browser's window of 1280 by 800 leaves for the page.
MARKUP = "<script>document.title='pwned'</script><b>|&"
# Runs after the page has loaded, and leaves what a reader would see in an attribute.
PROBE = """<script>onload = () => document.body.dataset.seen = JSON.stringify({
  text: document.body.innerText, title: document.title,
  fetched: performance.getEntriesByType("resource").length,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  heights: [...document.querySelectorAll("body > svg, figure")].map(each => each.clientHeight),
  leads: document.querySelector("body > svg, .charts")?.getBoundingClientRect().bottom,
})</script>"""


def in_browser(run):
    collected(run)
    return page_in_browser(run / "report.html")


def page_in_browser(path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("needs chromium")
    page = Path("probed.html").absolute()
    page.write_text(Path(path).read_text() + PROBE)
    quiet = "--disable-background-networking --disable-component-update --disable-sync"
    flags = f"--headless --disable-gpu --no-first-run --window-size=1280,800 {quiet}".split()
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = shell(
        browser, *flags, f"--user-data-dir={page.parent}/profile", "--dump-dom", page.as_uri()
    )
    seen = json.loads(html.unescape(re.search(r'data-seen="([^"]*)"', dom.out)[1]))
    assert seen["fetched"] == seen["overflow"] == 0
    assert not re.search(r'(src|href)="(?!#)', page.read_text())
    return seen


@pytest.mark.parametrize("nodes", [1, 10_000])
@pytest.mark.slow
def test_the_page_is_readable_at_any_scale(nodes):
    settings = f"nodes={nodes} engine=orbax,raw checkpoints=2 model=llama3-70b bytes_in_flight=0"
    run = make_run(
        "run",
        f"{settings} min_write=1GiB/s min_read=1GiB/s max_stall=5s",
        node_share=lambda n, _: 1 if n == 7 else 0.5 + n % 10 / 100,
        fields=lambda *_: {"progress": Progress("engine", (0.2, 0.7))},
    )
    seen = in_browser(run)
    order = ["PASS", "UTC", "write at least", "no stall over", "Write, GiB/s", "write GiB/s"]
    order += ["Findings", "side by side", "Were the reads cold?", "The machine", "Settings"]
    places = [seen["text"].index(words) for words in order]
    assert places == sorted(places) and seen["leads"] < FIRST_SCREEN
    assert len(seen["heights"]) == 5 + 2 * (nodes > 1)
    assert all(30 < height < 600 for height in seen["heights"])
    assert bool(re.search(r"slow_node: x7 took 1.\d times", seen["text"])) == (nodes > 7)
    for folded in ("bytes_in_flight", "of the bytes were in the page cache", "ior -a POSIX"):
        assert folded not in seen["text"] and folded in (run / "report.html").read_text()
    assert (run / "report.html").stat().st_size < 500_000


@pytest.mark.slow
def test_the_page_of_a_sweep_opens_with_the_answer_and_plots_the_steps():
    run = make_run(
        "run", "train_step=1s", ["ocdbt=true,false"], lost=lambda v, n: 9 - 8 * v + n / 50
    )
    text = in_browser(run)["text"]
    order = [
        "Use orbax ocdbt=false",
        "use_ocdbt = False",
        "training lost",
        "lost s",
        "through a save",
    ]
    places = [text.index(words) for words in order]
    assert places == sorted(places) and places[0] < 200


@pytest.mark.slow
def test_the_pages_of_a_study_a_comparison_and_a_history():
    synthetic(
        lambda nodes: min(nodes, 900), "--vary nodes=1,1000,2000 --checkpoints 5 --engine raw"
    )
    seen = page_in_browser("study/report.html")
    assert "saturated by 1,000 nodes" in seen["text"] and len(seen["heights"]) == 2
    assert seen["leads"] < FIRST_SCREEN
    hpcckpt("compare study").expect(0)
    assert "Rate against nodes" in page_in_browser("hpcckpt-compare.html")["text"]
    hpcckpt("history study").expect(0)
    seen = page_in_browser("study/history.html")
    assert len(seen["heights"]) == 3 and seen["leads"] < FIRST_SCREEN


def test_the_interval_is_not_that_of_the_raw_ceiling():
    run = make_run("run", "nodes=2 engine=raw,orbax checkpoints=2 train_step=1s")
    collected(run)
    assert "orbax: save every" in (run / "report.md").read_text()
    assert "Each node (orbax)" in (run / "report.html").read_text()


@pytest.mark.slow
def test_a_failed_run_leads_with_its_cause_and_text_stays_text():
    run = make_run("run")
    failure = {"status": "failed", "error": MARKUP}
    edit_json(run / "invocations/002-read/metadata.json", lambda record: record.update(failure))
    edit_json(
        run / "invocations/001-write/metadata.json",
        lambda record: record["hosts"][0].__setitem__(0, MARKUP + "$x^$"),
    )
    (run / "logs/002-read.log").write_text("early\n" + "line\n" * 30 + f"\x1b[31m{MARKUP} last\n")
    seen = in_browser(run)
    assert f"line\n{MARKUP} last" in seen["text"] and "early" not in seen["text"]
    assert f"hpcckpt submit {run}" in seen["text"]
    assert MARKUP in seen["text"][:300] and "INVALID" in seen["title"]
    outside_code = re.sub(r"(?m)^    .*", "", (run / "report.md").read_text())
    assert "<script>" not in outside_code


def test_csv_and_markdown_agree_with_the_json():
    run = make_run("run", seconds=lambda phase, _, number: number + (phase == "read") / 2)
    [result] = collected(run)["results"]
    rows = list(csv.DictReader((run / "report.csv").read_text().splitlines()))
    for phase in ("write", "read"):
        seconds = [float(row["seconds"]) for row in rows if row["phase"] == phase]
        assert seconds == result[phase]["seconds"]
        assert f"| {result[phase]['gib_per_s']:.1f} (" in (run / "report.md").read_text()


def test_a_plan_whose_command_has_an_open_quote_is_damaged():
    run = make_run("run")
    edit_json(run / "plan.json", lambda plan: plan.update(command="hpcckpt submit 'x"))
    hpcckpt("collect run").expect(1, "plan.json is damaged")
