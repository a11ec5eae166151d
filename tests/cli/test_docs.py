"""The manual's examples work, and its tables are complete."""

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


# The commands of acceptance.md are really run, on the test cluster.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "sh") and page.name != "acceptance.md"],
    ids=lambda page: page.name,
)
def test_commands(page):
    make_run("RUN")
    make_run("OTHER_RUN")
    for block in blocks(page, "toml"):
        Path(block.split()[1]).write_text(block)
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("hpcckpt ")]
    assert commands
    for _, verb, *words in commands:
        if verb in ("run", "submit") and words != ["RUN"]:
            verb, words = "render", [word for word in words if word != "--wait"]
        if verb == "doctor" and words:  # It would look for a cluster that is not here.
            verb = "render"
        rendering = ["--render-only"] if verb in ("tune", "study") else []
        words = [word for word in words if word != "--wait" or not rendering]
        looks_at_unstarted_runs = words == ["STUDY"] or verb == "history"
        hpcckpt(verb, *words, *rendering).expect(3 if looks_at_unstarted_runs else 0)


def test_python_examples():
    script = """
import pathlib, sys, jax
path, state = pathlib.Path("step").absolute(), {"w": jax.numpy.arange(5)}
abstract_state = state
for code in sys.argv[1:]:
    exec(code)
    assert restored["w"].tolist() == [0, 1, 2, 3, 4]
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
    assert [check for check in CHECKS if f"| `{check.__name__}` |" not in checks] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_manual_has_the_cold_rules_in_order_and_every_file_system():
    manual = (ROOT / "docs/measuring.md").read_text()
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
