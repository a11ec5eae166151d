"""Lustre's layouts: read from its own replies, kept unless asked to change, and tried."""

import re
from pathlib import Path

import pytest

from hpcckpt.engines.raw.shared_file import SharedFile
from hpcckpt.jobs.preflight import Checks
from hpcckpt.records.rundir import RunDir
from hpcckpt.storage.filesystems.lustre import LUSTRE, file_layouts, tools
from hpcckpt.storage.filesystems.striping import Component, Striping, describe, uncounted_bytes
from tests.lustre import LARGE, attribute, be_on_lustre, printed
from tests.support import (
    QUICK,
    ROOT,
    collected,
    edit_json,
    hpcckpt,
    message_of,
    plan_of,
    severities,
)
from tests.synthetic import make_run

MIB = 2**20


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("no-layout", "1 stripe of 4 MiB"),
        ("count-minus-1", "stripes of 4 MiB on every OST"),
        ("pool", "2 stripes of 1 MiB in pool flash"),
        ("overstriped", "8 stripes of 1 MiB"),
        ("data-on-mdt", "on the metadata server up to 1 MiB, then 2 stripes of 4 MiB"),
        (
            "progressive-pools",
            "1 stripe of 4 MiB in pool flash up to 4 MiB, then 2 stripes of 4 MiB in pool disk",
        ),
        ("mirrored", ""),
    ],
)
def test_a_folders_layout(name, words):
    assert describe(LUSTRE.layout_in(printed(f"getstripe-d-{name}"))) == words


@pytest.mark.parametrize(
    ("name", "mib_of_osts"),
    [
        ("no-layout", [20]),
        ("plain-wide", [4, 4, 6, 6]),
        ("count-minus-1", [4, 4, 4, 8]),
        ("pool", [10, 10]),
        ("data-on-mdt", [8, 11]),
        ("overstriped", [5, 5, 5, 5]),
    ],
)
def test_a_files_attribute_gives_the_osts_that_lfs_does(name, mib_of_osts):
    stored = file_layouts.decode(attribute(f"{name}-large"), LARGE)
    by_lfs = re.findall(r"l_ost_idx: (\d+)", printed(f"getstripe-yaml-file-{name}-large"))
    assert stored.bytes_by_target.keys() == set(map(int, by_lfs))
    assert sorted(n / MIB for n in stored.bytes_by_target.values()) == mib_of_osts
    assert uncounted_bytes(stored.layout, LARGE) == LARGE - sum(mib_of_osts) * MIB


def test_a_range_of_a_file_lies_on_the_osts_of_its_own_stripes():
    second_stripe = [range(2 * MIB, 3 * MIB), range(10 * MIB, 12 * MIB)]
    stored = file_layouts.decode(attribute("plain-wide-large"), LARGE, second_stripe)
    by_lfs = re.findall(r"l_ost_idx: (\d+)", printed("getstripe-yaml-file-plain-wide-large"))
    assert stored.bytes_by_target == {int(by_lfs[1]): 3 * MIB}
    layout = file_layouts.decode(attribute("data-on-mdt-large"), LARGE).layout
    assert uncounted_bytes(layout, LARGE, [range(MIB - 5, LARGE)]) == 5


@pytest.mark.parametrize(
    ("name", "mib"), [("pool-large", 1), ("data-on-mdt-small", 4), ("mirrored-large", 4)]
)
def test_a_shared_files_parts_keep_to_the_stripes_of_every_component(monkeypatch, name, mib):
    calls = be_on_lustre(monkeypatch, files=name)
    assert SharedFile.create(Path("step").absolute(), 3, 5).stride == mib * MIB
    assert not calls.exists()


def test_a_file_has_only_the_components_that_it_has_reached():
    large = file_layouts.decode(attribute("progressive-large"), LARGE)
    assert [each.count for each in large.layout] == [1, 2, 4]
    assert sum(large.bytes_by_target.values()) == LARGE
    assert len(file_layouts.decode(attribute("progressive-small"), 2).layout) == 1
    assert file_layouts.decode(attribute("data-on-mdt-small"), 2).bytes_by_target == {}


@pytest.mark.parametrize(
    "content", [attribute("mirrored-large"), attribute("pool-large")[:-8], bytes(64), b""]
)
def test_any_other_attribute_is_unknown(content):
    assert file_layouts.decode(content, LARGE) is None


@pytest.mark.parametrize(
    ("folder", "asked", "options"),
    [
        ("plain-wide", Striping(stripe_size=MIB), f"-c 4 -S {MIB}"),
        ("count-minus-1", Striping(stripe_size=MIB), f"-c -1 -S {MIB}"),
        ("pool", Striping(stripe_count=1), f"-c 1 -S {MIB} -p flash"),
        ("plain-wide", Striping(ost_pool="flash"), f"-c 4 -S {2 * MIB} -p flash"),
        ("overstriped", Striping(stripe_size=2 * MIB), f"-C 8 -S {2 * MIB}"),
        ("progressive-pools", Striping(stripe_count=1), f"-c 1 -S {4 * MIB} -p disk"),
        ("progressive", Striping(), None),
    ],
)
def test_what_is_not_asked_for_is_kept(monkeypatch, folder, asked, options):
    calls = be_on_lustre(monkeypatch, {"getstripe *": f"getstripe-d-{folder}"})
    LUSTRE.stripe(Path("run"), asked)
    found = re.findall(r"setstripe (.*) run", calls.read_text())
    assert found == ([options] if options else [])


def test_the_size_by_which_a_layout_extends_itself_is_no_stripe_size(monkeypatch):
    components = (
        f"lcme_extent.e_end: {2**38} stripe_count: 8 stripe_size: {MIB} pool: disk "
        f"lcme_extent.e_end: EOF stripe_count: 0 extension_size: {2**38} pool: disk"
    )
    calls = be_on_lustre(monkeypatch, {"getstripe *": f"echo {components}"})
    LUSTRE.stripe(Path("run"), Striping(stripe_count=4))
    assert f"setstripe -c 4 -S {MIB} -p disk run" in calls.read_text()
    assert describe(LUSTRE.layout_in(components)) == "8 stripes of 1 MiB in pool disk"


@pytest.mark.parametrize(
    ("options", "replies", "words"),
    [
        ("--stripe-size 4MiB", {"getstripe *": "getstripe-d-progressive"}, "--stripe-count too"),
        ("--ost-pool flash", {"getstripe *": "getstripe-d-data-on-mdt"}, "--stripe-count too"),
        ("--stripe-count 9", {"setstripe *": "setstripe-count-2001"}, "lfs refuses"),
        ("--ost-pool empty", {}, "no OST in a pool named empty"),
        ("--ost-pool ignore", {}, "can be named ignore"),
        ("--stripe-size 4GiB", {}, "below 4GiB"),
        ("--stripe-size 100KiB", {}, "multiples of 64KiB"),
    ],
)
def test_a_layout_that_cannot_be_had_is_refused_before_queueing(
    monkeypatch, options, replies, words
):
    be_on_lustre(monkeypatch, replies)
    hpcckpt(f"run {QUICK} --checkpoint-folder . {options}").expect(2, words)
    assert {path.name for path in Path().iterdir()} <= {"bin", "calls"}


def test_striping_is_refused_where_there_are_no_stripes():
    hpcckpt(f"run {QUICK} --ost-pool flash").expect(2, "has no stripes or pools")


def test_doctor_tells_of_a_count_that_files_do_not_get(monkeypatch):
    be_on_lustre(monkeypatch, files="plain-wide-large")
    hpcckpt(f"doctor {QUICK} --stripe-count 8").expect(0, "unknown striping a file got 4 stripes")


@pytest.mark.parametrize("fault", ["sleep 60", "echo 'layout: {v: 9}'", "exit 1"])
def test_a_tool_that_does_not_answer_leaves_the_layout_alone(monkeypatch, fault):
    calls = be_on_lustre(monkeypatch, {"getstripe *": fault})
    monkeypatch.setattr(tools, "TIMEOUT", 0.5)
    assert LUSTRE.stripe(Path(), Striping(stripe_size=MIB)) == "unknown"
    assert "setstripe" not in calls.read_text()


def striped(settings, counts_and_targets):
    def fields(_, variant):
        count, targets = counts_and_targets[variant]
        return {"layout": (Component(count, MIB),), "targets": targets}

    return make_run("run", f"size=64MiB {settings}", fields=fields)


def test_the_report_has_the_layout_that_the_files_got():
    run = striped("stripe_count=8", [(4, 4)])
    report = collected(run)
    write = report["results"][0]["write"]
    assert (write["layout"], write["targets"]) == ("4 stripes of 1 MiB", 4)
    assert "--stripe-count" in message_of(report, "striping") and report["valid"]
    hpcckpt("collect", run).expect(0, "4 stripes of 1 MiB; on 4 OSTs")


@pytest.mark.parametrize(("striping", "is_found"), [("unknown", True), ("stripe_count: 8", False)])
def test_a_layout_that_could_not_be_set_is_a_finding(striping, is_found):
    run = make_run("run", "size=64MiB stripe_count=8")
    edit_json(run / "invocations/001-write/metadata.json", lambda r: r.update(striping=striping))
    assert ("striping" in severities(collected(run))) == is_found


def test_so_is_a_count_of_all_osts_that_could_not_be_set():
    run = striped("stripe_count=-1", [(1, 2)])
    edit_json(run / "invocations/001-write/metadata.json", lambda r: r.update(striping="unknown"))
    assert "striping" in severities(collected(run))


@pytest.mark.parametrize(("targets_of_raw", "is_ceiling"), [(2, False), (8, True)])
def test_raw_is_no_ceiling_on_fewer_osts_than_another_engine(targets_of_raw, is_ceiling):
    report = collected(striped("engine=orbax,raw", [(1, 8), (1, targets_of_raw)]))
    assert [each["is_ceiling"] for each in report["results"]] == [False, is_ceiling]
    assert any("Try --stripe-count 4" in note for note in report["caveats"]) != is_ceiling


@pytest.mark.parametrize(
    ("targets", "folder", "is_narrow"),
    [
        (1, "no-layout", True),
        (4, "plain-wide", True),
        (4, "count-minus-1", False),
        (8, "pool", False),
    ],
)
def test_a_shared_file_on_few_osts_is_no_ceiling(targets, folder, is_narrow):
    run = striped("engine=raw shared_file=true nodes=2 ranks_per_node=4", [(targets, targets)])
    striping = " ".join(printed(f"getstripe-d-{folder}").split())
    edit_json(run / "invocations/001-write/metadata.json", lambda r: r.update(striping=striping))
    report = collected(run)
    assert report["results"][0]["is_ceiling"] != is_narrow
    assert any("--stripe-count -1" in note for note in report["caveats"]) == is_narrow


@pytest.mark.parametrize(
    ("folder", "options", "is_warned"),
    [
        ("no-layout", "shared_file=true size=64MiB", True),
        ("no-layout", "size=64MiB", False),
        ("count-minus-1", "shared_file=true size=64MiB", False),
        ("progressive-pools", "shared_file=true size=4MiB", True),
        ("progressive-pools", "shared_file=true size=64MiB", False),
    ],
)
def test_a_shared_file_on_one_stripe_is_warned_of(monkeypatch, folder, options, is_warned):
    be_on_lustre(monkeypatch, {"getstripe *": f"getstripe-d-{folder}"})
    checks = Checks(RunDir(Path("run"), plan_of("engine=raw", *options.split())))
    checks.by_name()["striping"]()
    assert ("layout" in checks.warnings()) == is_warned


def test_only_the_file_systems_own_folder_names_lustre():
    files = [*ROOT.glob("hpcckpt/**/*.py"), *ROOT.glob("templates/*")]
    naming = [path for path in files if re.search(r"(?i:lustre)|\b(lfs|lctl)\b", path.read_text())]
    assert naming and [path for path in naming if "filesystems" not in path.parts] == []


@pytest.mark.parametrize(
    ("settings", "launcher"),
    [
        ("site=olcf-frontier account=a", "srun --nodes=2 --ntasks=112 --ntasks-per-node=56 "),
        ("site=alcf-polaris account=a", "mpiexec -n 64 --ppn 32 --cpu-bind none "),
    ],
)
def test_the_ior_command_has_the_runs_layout_and_the_sites_launcher(settings, launcher):
    run = make_run("run", f"{settings} engine=raw stripe_size=1MiB checkpoint_folder=/f")
    striping = " ".join(printed("getstripe-d-pool").split())
    edit_json(run / "invocations/001-write/metadata.json", lambda r: r.update(striping=striping))
    report = collected(run)
    folder = f"/f/ior-{report['run_id']}"
    make, stripe, start = report["ior_command"].split(" && ")
    assert (make, stripe) == (
        f"mkdir -p {folder}",
        f"lfs setstripe -c 2 -S {MIB} -p flash {folder}",
    )
    assert start.startswith(launcher) and start.endswith(f" -o {folder}/ior")
