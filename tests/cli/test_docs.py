"""The manual's examples work, its tables are complete, and its links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from hpcckpt.config.settings import KEYS, flag
from hpcckpt.config.sites import Queue, Site, shipped_sites
from hpcckpt.parsing.keys import keys_of
from hpcckpt.results.judged.checks import CHECKS
from hpcckpt.results.judged.cold_rules import RULES
from hpcckpt.storage.filesystems.kinds import FILE_SYSTEMS
from tests.support import ROOT, hpcckpt, shell
from tests.synthetic import make_run

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands_in(page):
    """The words of each example, after `hpcckpt`."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("hpcckpt ")]


def without_starting_jobs(verb, *words):
    if verb in ("tune", "study"):
        words = (*words, "--render-only")
    elif verb in ("run", "submit", "doctor") and words != ("RUN",):
        verb = "render"  # `doctor` would look for a cluster that is not here.
    return verb, *(word for word in words if word != "--wait")


# The commands of acceptance.md are really run, on the test cluster.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands_in(page) and page.name != "acceptance.md"],
    ids=lambda page: page.name,
)
def test_commands(page):
    commands = commands_in(page)
    for name in ("RUN", "OTHER_RUN"):
        if any(name in words for words in commands):
            make_run(name)
    for block in blocks(page, "toml"):
        Path(block.split()[1]).write_text(block)
    for verb, *words in commands:
        looks_at_unstarted_runs = words == ["STUDY"] or verb == "history"
        hpcckpt(*without_starting_jobs(verb, *words)).expect(3 if looks_at_unstarted_runs else 0)


@pytest.mark.slow
def test_python_examples():
    script = """
import pathlib, sys, jax
path, state = pathlib.Path("step").absolute(), {"w": jax.numpy.arange(5)}
abstract_state = state
for code in sys.argv[1:]:
    exec(code)
    assert restored["w"].tolist() == [0, 1, 2, 3, 4]
    del restored
assert "mpi4py" not in sys.modules
"""
    outcome = shell(sys.executable, "-c", script, *blocks(ROOT / "docs/orbax-direct.md", "python"))
    assert "warn" not in outcome.expect(0).text.lower()
    assert Path("steps/1").is_dir()


def test_every_option_site_key_and_check_is_documented():
    options, sites, checks = (
        (ROOT / f"docs/{name}.md").read_text() for name in ("options", "sites", "checks")
    )
    for name, key in KEYS.items():
        row = re.search(rf"^\| `{flag(name)}[ `].*", options, re.MULTILINE)[0]
        assert all(words in row for words in (key.help, *key.aliases, key.alias_in_gb))
    names = [*shipped_sites(), *keys_of(Site), *keys_of(Queue)]
    assert [name for name in names if f"`{name}`" not in sites] == []
    checks += (ROOT / "docs/mlperf.md").read_text()
    assert [check for check in CHECKS if f"| `{check.__name__}` |" not in checks] == []


def anchors_in(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors_in(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    unlisted = [page.name for page in PAGES if f"({page.relative_to(ROOT)})" not in table]
    assert unlisted == ["README.md"]


def test_the_files_and_make_targets_that_the_manual_names_exist():
    manual = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"`((?:hpcckpt|tests|templates|site_profiles|\.ci)/[\w./-]*)`", manual)
    assert paths
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([a-z-]+)", manual)) <= set(targets)


def test_the_manual_has_the_cold_rules_in_order_and_every_file_system():
    manual = (ROOT / "docs/cold-reads.md").read_text()
    listed = re.findall(r"^\| `([\w-]+)` \| (cold|warm|unproven) \|", manual, re.MULTILINE)
    assert listed == [(rule.name, rule.verdict) for rule in RULES]
    for kind in FILE_SYSTEMS:
        if kind.can_prove_cold:
            traits = (
                kind.page_cache_only,
                kind.counts_fetches,
                kind.direct_bypasses_cache,
                kind.remote,
            )
            cells = "".join(" yes |" if holds else " |" for holds in traits)
            assert f"| {kind.name} |{cells}\n" in manual
