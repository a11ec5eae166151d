"""--server-cache: planning and the records agree on whether a run outruns it, and cures work."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from hpcckpt.plan.server_cache import COMPRESSED_SHARES, cautions_on_server_cache
from hpcckpt.ranks.read_size import best_compression_ratio
from hpcckpt.results.judged.server_cache import bytes_passing
from hpcckpt.text import GIB
from tests.support import ROOT, collected, edit_json, hpcckpt, plan_of, records
from tests.synthetic import make_run

SMALL = "engine=raw size=1GiB checkpoints=3"


def findings(run):
    return [each for each in collected(run)["findings"] if each["check"] == "server_cache"]


@pytest.mark.parametrize(
    ("order", "passing"),
    [
        ("abc abc", [1, 10, 100, 111, 111, 111]),
        ("abc cba", [1, 10, 100, 100, 110, 111]),
        ("abc bc", [1, 10, 100, 110, 110]),  # The first has been deleted.
        ("aabb ab", [1, 1, 10, 10, 11, 11]),  # Each is restored in the loop too.
    ],
)
def test_each_checkpoint_since_the_last_use_counts_once(order, passing):
    steps = [SimpleNamespace(subject=name) for name in order.replace(" ", "")]
    assert bytes_passing(steps, {"a": 1, "b": 10, "c": 100}) == passing


@pytest.mark.parametrize(
    ("settings", "is_outrun"),
    [
        ("server_cache=2.5GiB", True),
        ("server_cache=3.5GiB", False),
        ("server_cache=3.5GiB engine=raw,hdf5", True),
        ("server_cache=2.5GiB keep_last=2", False),
    ],
)
def test_the_plan_and_the_records_agree(settings, is_outrun):
    asked = " ".join({word.split("=")[0]: word for word in f"{SMALL} {settings}".split()}.values())
    assert (not cautions_on_server_cache(plan_of("site=slurm", *asked.split()))) is is_outrun
    assert (not findings(make_run("run", asked))) is is_outrun


def test_each_cure_ends_the_finding():
    asked = {
        "engine": "raw",
        "size": GIB,
        "checkpoints": 3,
        "keep_last": 2,
        "server_cache": 4 * GIB,
    }

    def found(name, changes):
        return findings(make_run(name, " ".join(f"{k}={v}" for k, v in (asked | changes).items())))

    [finding] = found("run", {})
    assert finding["severity"] == "warning"
    assert finding["figures"]["size"] == pytest.approx(2.1 * GIB, rel=0.01)
    assert [list(each) for each in finding["changes"]] == [["checkpoints", "keep_last"], ["size"]]
    assert [found(f"cured-{n}", each) for n, each in enumerate(finding["changes"])] == [[], []]


@pytest.mark.parametrize(("stored", "passed"), [(GIB // 2, 1.5), (0, 1.65)])
def test_it_rests_on_the_stored_bytes_or_else_on_the_fewest_possible(stored, passed):
    asked = "size=1GiB checkpoints=3 server_cache=2GiB"
    [finding] = findings(make_run("run", asked, fields=lambda *_: {"moved_bytes": stored}))
    assert finding["figures"]["passed"] == pytest.approx(passed * GIB, rel=0.01)


@pytest.mark.parametrize("dtype", COMPRESSED_SHARES)
def test_planning_assumes_the_best_that_compression_can_do(dtype):
    assert 0 <= best_compression_ratio(dtype) - COMPRESSED_SHARES[dtype] < 0.02


def test_a_profile_states_it_and_planning_warns():
    Path("site.toml").write_text('extends = "slurm"\nserver_cache = "10GiB"')
    line = "--site site.toml --engine raw --size 1GiB --checkpoints 3"
    hpcckpt(f"render {line}").expect(0, "Warning: The read may come", "Try --checkpoints 11")
    needs = hpcckpt(f"datasize --json {line}").expect(0).json["server_cache"]
    assert (needs["bytes"], needs["is_outrun"], needs["checkpoints"]) == (10 * GIB, False, 11)
    enough = hpcckpt(f"datasize {line.replace('1GiB', str(needs['checkpoint_bytes']))}")
    assert "Warning" not in enough.expect(0, "10 GiB, outrun").text


def test_a_restore_in_the_loop_follows_its_own_checkpoint_alone():
    run = shutil.copytree(ROOT / "tests/release-0.2/run", Path("run"))
    saves = [step["moved_bytes"] for step in records(run)[0]["steps"] if step["kind"] == "save"]
    edit_json(run / "plan.json", lambda plan: plan["settings"].update(server_cache=sum(saves) - 1))
    [finding] = findings(run)
    assert (finding["figures"]["passed"], finding["figures"]["cached"]) == (min(saves), len(saves))
    assert [list(each) for each in finding["changes"]] == [["size"], ["restore_in_loop"]]
    planned = plan_of("site=slurm", *SMALL.split(), "restore_in_loop=true", "server_cache=2GiB")
    [caution] = cautions_on_server_cache(planned)
    assert caution.endswith("Try --size 2151MiB, or --no-restore-in-loop.")
