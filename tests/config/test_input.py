"""Values and files as people type them."""

import json
import os
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcckpt import __version__, text
from hpcckpt.config.settings import KEYS, typed_form
from hpcckpt.config.sites import shipped_sites
from hpcckpt.errors import InputError
from hpcckpt.parsing import parsers
from hpcckpt.plan.request import gather
from tests.support import hpcckpt, plan_of, shell
from tests.workload.test_models import SMOL

MAXTEXT = (
    "per_step_interval=30.0 standalone_checkpointer_enable_restore_in_loop=True "
    "drop_page_cache_before_restore=True checkpoint_save_use_replica_parallel=True "
    "checkpoint_storage_pytree_chunk_size_bytes=536870912"
)


def view(line, *more):
    shown = hpcckpt(f"configview --json {line}", *more, "--run-dir", "run").expect(0).json
    return shown["settings"]


@pytest.mark.parametrize(
    ("parse", "typed", "value"),
    [
        *((parsers.size, text, 2**29) for text in ("512MiB", "512 mib", "0.5GiB", "536870912")),
        (parsers.size, "1GB", 10**9),
        (parsers.long_duration, "48h", 48 * 3600),
        *((parsers.long_duration, t, 5400) for t in ("90m", "1h 30min", "1.5H", "01:30:00")),
        *((parsers.long_duration, t, 48 * 3600) for t in ("2-00:00:00", "2-00:00", "2-0", "1-24")),
        *((parsers.long_duration, t, 131_400) for t in ("1-12:30", "1-12:30:0")),
        *((parsers.rate, text, 10**10) for text in ("10GB/s", "10 gb/s", "10GBps", "1e4MB/sec")),
        (parsers.seconds, "30.0", 30),
        *((parsers.share, text, 0.1) for text in ("10%", "0.1", "10")),
    ],
)
def test_values_are_read_as_meant(parse, typed, value):
    assert parse(typed) == value


@pytest.mark.parametrize("size", ["512M", "1,5GiB", "-1GiB", "1e99", "0.5", "GiB", "9" * 30])
def test_an_unclear_size_is_refused_with_the_forms_that_work(size):
    hpcckpt("datasize", f"--size={size}").expect(2, "--size", "Write 512MiB")


@pytest.mark.parametrize("rate", ["100gbps", "100GBPS", "100Gb/s", "100 gibps", "100Gbit/s", "100"])
def test_a_rate_in_bits_or_with_no_unit_is_refused(rate):
    hpcckpt("render --min-write", rate).expect(2, "is not a rate in bytes")


@pytest.mark.parametrize("walltime", ["30", "0", "1:30", "0m", "UNLIMITED", "1:99:00"])
def test_an_ambiguous_walltime_is_refused(walltime):
    hpcckpt("render --site slurm --walltime", walltime).expect(2, "Write 30m")


@pytest.mark.parametrize(("typed", "directive"), [("48h", "48:00:00"), ("60m", "01:00:00")])
def test_walltimes_reach_the_script_in_one_form(typed, directive):
    hpcckpt(f"render --site pbs --run-dir run --walltime {typed}").expect(0)
    assert f"walltime={directive}\n" in Path("run/write.sh").read_text()


def test_maxtexts_line_works_as_keys_flags_and_config():
    defaults, keys = view(""), view(MAXTEXT)
    assert {name: value for name, value in keys.items() if value != defaults[name]} == {
        "per_step_interval": 30,
        "restore_in_loop": True,
        "drop_page_cache_before_restore": True,
        "evict": "drop-caches",
        "replica_parallel": True,
        "chunk_size": 2**29,
        "walltime": keys["walltime"],
    }
    assert not any(defaults[key] for key in ("per_step_interval", "chunk_size"))
    Path("maxtext.toml").write_text(MAXTEXT.replace(" ", "\n"))
    assert view("--config maxtext.toml") == keys
    assert view(" ".join(f"--{word.removesuffix('=True')}" for word in MAXTEXT.split())) == keys
    assert view("checkpoint_storage_concurrent_gb=8")["bytes_in_flight"] == 8 * 10**9


CLEAN = 'nodes = 3\nranks_per_node = 2\nsize = "1GiB"\nengine = ["raw"]\nweights_only = true\n'


@pytest.mark.parametrize("option", ["--site slurm --config", "--site"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(" ", "\xa0").encode(),
        lambda text: text.upper().encode(),
        lambda text: text.replace("_", "-").encode(),
        lambda text: text.replace("3", '"3"').replace("true", '"True"').encode(),
        lambda text: text.replace('["raw"]', '"raw"').encode(),
    ],
)
def test_files_as_people_save_them(option, saved):
    clean = CLEAN + 'extends = "slurm"\n' * (option == "--site")
    Path("my.toml").write_text(clean)
    expected = view(f"{option} my.toml")
    Path("my.toml").write_bytes(saved(clean))
    assert view(f"{option} my.toml") == expected and expected["nodes"] == 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--site polaris", "Did you mean 'alcf-polaris'?"),
        ("--model llama-8b", "Did you mean 'llama3-8b'?"),
        ("--engine hdf", "Did you mean 'hdf5'?"),
        ("per_step_intervall=3", "Did you mean 'per_step_interval'?"),
        ("--nodez 2", "--nodes"),
        ("stray", "neither an option nor KEY=VALUE"),
        ("--nodes 100001", "from 1 to 100,000"),
        ("--checkpoints 0", "from 1 to 10,000"),
        ("--config nowhere.toml", "nowhere.toml: No such file"),
        ("--config .", "Is a directory"),
        ("--model ./nowhere", "does not exist"),
    ],
)
def test_bad_options(line, words):
    hpcckpt(f"render {line}").expect(2, words)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('extends = "slurm"\nnodez = 2', "Did you mean 'nodes'?"),
        ('extends = "slurm"\nnodes = "many"', "nodes: 'many' is not a whole number"),
        ('extends = "slurm"\nsize = 1GiB', "must be TOML"),
        ('extends = "slurm"\nnodes = 1\nNodes = 2', "given twice"),
        ('extends = "slurm"\nqueues.a.max_walltime = 30', "queues: a: max_walltime"),
        ('extends = "slurm"\nenvironment."A B" = 1', "not the name of a variable"),
        ('extends = "my.toml"', "a loop"),
        ("nodes = 2", "names no scheduler"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "larger than 1 MiB"),
        ("\udcff", "not UTF-8"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_bad_profiles_name_the_file_and_the_cause(content, words):
    Path("my.toml").write_text(content, errors="surrogateescape")
    hpcckpt("render --site my.toml").expect(2, "my.toml", words)
    assert os.listdir() == ["my.toml"]


def test_later_sources_win_and_are_named(monkeypatch):
    Path("hpcckpt").mkdir()
    Path("hpcckpt/config.toml").write_text('site = "alcf-polaris"\naccount = "A"\nnodes = 1')
    Path("run.toml").write_text("checkpoints = 3\nrelaunches = 2\nkeep_last = 1")
    monkeypatch.setenv("XDG_CONFIG_HOME", os.getcwd())
    monkeypatch.setenv("HPCCKPT_NODES", "2")
    monkeypatch.setenv("HPCCKPT_CHECKPOINTS", "2")
    shown = hpcckpt(
        "configview --json --config run.toml relaunches=4 keep_last=2 --keep-last 3"
    ).json
    expected = {
        "hpc": (True, "site profile"),
        "account": ("A", f"{os.getcwd()}/hpcckpt/config.toml"),
        "nodes": (2, "$HPCCKPT_NODES"),
        "checkpoints": (3, "run.toml"),
        "relaunches": (4, "KEY=VALUE"),
        "keep_last": (3, "--keep-last"),
        "read_nodes": (2, "derived"),
        "evict": ("fadvise", "default"),
    }
    assert {key: (shown["settings"][key], shown["origins"][key]) for key in expected} == expected


def test_a_run_here_keeps_the_folder_and_the_target_of_a_clusters_defaults(monkeypatch):
    defaults = {"SITE": "slurm", "NODES": "64", "MIN_WRITE": "1TiB/s", "CHECKPOINT_FOLDER": "F"}
    for name, value in defaults.items():
        monkeypatch.setenv(f"HPCCKPT_{name}", value)
    request = gather({}, here=True)
    found = request.settings
    assert (request.site.name, found.nodes) == ("local", 1)
    assert (found.min_write, found.checkpoint_folder) == (2**40, "F")
    assert "without your site, nodes" in request.notes[0]
    hpcckpt("run --exclude n1").expect(2, "this machine cannot exclude")


def test_hpc_is_off_unless_asked_for_or_declared_by_the_site():
    assert [view(line)["hpc"] for line in ("", "--hpc")] == [False, True]
    assert view("--site alcf-polaris --no-hpc")["hpc"] is False
    for line in ("datasize --hpc", "datasize hpc=true", "collect --hpc ."):
        hpcckpt(line).expect(2)


def test_the_recorded_command_repeats_the_run():
    asked = ["site=lumi", "account=p", "size=1.5GB", "engine=raw,hdf5", "hpc=no", "walltime=90m"]
    command = plan_of(*asked).command
    assert view(shlex.join(shlex.split(command)[2:])) == view(" ".join(asked))


@pytest.mark.parametrize("name", shipped_sites())
def test_every_site_tells_how_to_install(name):
    outcome = hpcckpt("sites", name).expect(0, "pip install")
    assert name in hpcckpt("sites").out
    assert "source " in outcome.out or name == "local"


@pytest.mark.parametrize(
    ("value", "shown"), [(0.00005, "0.0000500"), (0.2, "0.200"), (99.96, "100"), (1234.5, "1,234")]
)
def test_a_figure_has_no_exponent(value, shown):
    assert text.figure(value) == shown


def test_version_and_completion():
    hpcckpt("--version").expect(0, __version__)
    asked = {"COMP_WORDS": "hpcckpt submit --site alcf-p", "COMP_CWORD": "3"}
    outcome = shell("hpcckpt", env=os.environ | asked | {"_HPCCKPT_COMPLETE": "bash_complete"})
    assert outcome.out == "plain,alcf-polaris\n"


NEAR_MISSES = st.text("0123456789.:-+ eEhmsdGgiBb%,٣²", max_size=12)
VALUES = st.recursive(
    NEAR_MISSES | st.text(max_size=8) | st.integers() | st.floats() | st.booleans() | st.dates(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
ONE_KEY_OF_EACH_PARSER = {key.parse: (name, key) for name, key in KEYS.items()}.values()


@settings(max_examples=150)
@given(VALUES)
def test_a_parser_refuses_a_value_or_can_write_it_back(value):
    for name, key in ONE_KEY_OF_EACH_PARSER:
        try:
            parsed = key.parse(value)
        except InputError:
            continue
        assert parsed == () or key.parse(typed_form(name, parsed)) == parsed


@settings(max_examples=80)
@given(st.sampled_from(sorted(shipped_sites().values())), st.data())
def test_a_mangled_profile_is_planned_or_refused(path, data):
    lines = path.read_text().splitlines()
    assignments = [n for n, line in enumerate(lines) if " = " in line]
    index, donor = (data.draw(st.sampled_from(assignments)) for _ in "ab")
    odd = st.sampled_from(["0", "-1", "[]", "{}", "[[1]]", "{a = 1}", "1.5", "12:00:00", '""'])
    value = data.draw(odd | st.just(lines[donor].partition(" = ")[2]))
    lines[index] = f"{lines[index].partition(' = ')[0]} = {value}"
    Path("my.toml").write_text("\n".join(lines))

    assert hpcckpt("configview --site my.toml --account X").code in (0, 2)


@pytest.mark.parametrize("key", ["checkpoint_folder", "run_dir"])
@pytest.mark.parametrize("typed", ["$SCRATCH/ckpt", "${SCRATCH}/ckpt"])
def test_a_variable_in_a_folder_is_expanded_or_refused(key, typed, monkeypatch):
    Path("my.toml").write_text(f'{key} = "{typed}"')
    ways = ["--config my.toml", f"{key}={typed}", f"--{key} {typed}"]
    for way in ways:
        monkeypatch.delenv("SCRATCH", raising=False)
        hpcckpt(f"render {way}").expect(2, key, "SCRATCH", "is not set")
        monkeypatch.setenv("SCRATCH", "")
        hpcckpt(f"render {way}").expect(2, "is not set")
        monkeypatch.setenv("SCRATCH", "/scratch")
        assert hpcckpt(f"configview --json {way}").json["settings"][key] == "/scratch/ckpt"
    assert os.listdir() == ["my.toml"]


def test_files_that_a_config_names_are_found_beside_it():
    Path("etc").mkdir()
    Path("etc/my.toml").write_text('site = "mysite.toml"\nmodel = "config.json"')
    Path("etc/mysite.toml").write_text('extends = "slurm"\nnodes = 3')
    Path("etc/config.json").write_text(json.dumps(SMOL))
    shown = view("--config etc/my.toml")
    assert (shown["nodes"], shown["model"]) == (3, os.path.abspath("etc/config.json"))
    Path("mysite.toml").write_text('extends = "slurm"\nnodes = 5')
    assert view("--config etc/my.toml")["nodes"] == 5
