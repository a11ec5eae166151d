"""A value means the same wherever it is typed."""

import json
import os
from pathlib import Path

import pytest

from hpcckpt.config.settings import KEYS, flag
from hpcckpt.config.sites import load_site
from hpcckpt.parsing import hosts
from hpcckpt.plan.request import gather
from tests.support import hpcckpt, plan_of

REFUSED = object()
PLACES = ["flag", "word", "spaced word", "variable", "toml", "yaml", "user's config"]


def view(*words):
    outcome = hpcckpt("configview --json", *words)
    assert outcome.code in (0, 2), outcome.text
    return outcome.json["settings"] if outcome.code == 0 else None


def typed_in(place, key, typed, monkeypatch):
    """The words that give the key this text in that place."""
    if place == "variable":
        monkeypatch.setenv(f"HPCCKPT_{key.upper()}", typed)
    elif place == "user's config":
        Path("hpcckpt").mkdir(exist_ok=True)
        Path("hpcckpt/config.toml").write_text(f"{key} = {json.dumps(typed)}")
        monkeypatch.setenv("XDG_CONFIG_HOME", os.getcwd())
    elif place == "toml":
        Path("my.toml").write_text(f"{key} = {json.dumps(typed)}")
        return ["--config", "my.toml"]
    elif place == "yaml":
        Path("my.yml").write_text(f"model_name: llama3-8b\n{key}: {json.dumps(typed)}")
        return ["--config", "my.yml"]
    elif place == "flag":
        return [flag(key), typed]
    else:
        return [f"{key}={typed}" if place == "word" else f"{key} ={typed}"]
    return []


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("checkpoint_folder", " /scratch/me \r", "/scratch/me"),
        ("checkpoint_folder", '"/scratch/my files"', "/scratch/my files"),
        ("checkpoint_folder", "/local/$JOB/{account}", "/local/7/A"),
        ("checkpoint_folder", "~", "/home/me"),
        ("checkpoint_folder", "null", "/site"),
        ("checkpoint_folder", "None", "/site"),
        ("checkpoint_folder", "/local/$SLURM_JOB_ID", REFUSED),
        ("checkpoint_folder", "/scratch/$(whoami)", REFUSED),
        ("checkpoint_folder", "", REFUSED),
        ("checkpoint_folder", " ", REFUSED),
        ("checkpoint_folder", "--keep", REFUSED),
        ("results_dir", "/runs/$JOB", "/runs/7"),
        ("run_dir", "", REFUSED),
        ("daos", "", REFUSED),
        ("account", " B", "B"),
        ("account", "NULL", "A"),
        ("account", "", ""),
        ("partition", "a, b,", "a,b"),
        ("nodelist", " n[1,3] ", "n[1,3]"),
        ("engine", "raw, HDF5,", ["raw", "hdf5"]),
        ("engine", "null", ["orbax"]),
        ("evict", "None", "none"),
        ("evict", "null", "fadvise"),
        ("label", "null", "null"),
        ("label", "None", "None"),
        ("label", " 1.10 $JOB", " 1.10 $JOB"),
        ("nodes", " 1_000 ", 1000),
        ("nodes", "none", 3),
        ("nodes", "1,000", REFUSED),
        ("nodes", "", REFUSED),
        ("max_to_keep", "None", 0),
        ("size", "1e9", 10**9),
        ("chunk_size", "0.5 gib", 2**29),
        ("checkpoint_storage_concurrent_gb", "8", 8 * 10**9),
        ("checkpoint_storage_concurrent_gb", "None", 96 * 10**9),
        ("min_write", "100GBps", 100 * 10**9),
        ("min_write", "100gbps", REFUSED),
        ("min_write", "", REFUSED),
        ("walltime", "1-12", 36 * 3600),
        ("per_step_interval", "1-12", REFUSED),
        ("per_step_interval", "5e-1", 0.5),
    ],
    ids=lambda value: "refused" if value is REFUSED else repr(value),
)
def test_the_same_text_in_every_place(key, typed, meant, monkeypatch):
    site = 'extends = "slurm"\naccount = "A"\nnodes = 3\ncheckpoint_folder = "/site"\nsize = "1GiB"'
    Path("site.toml").write_text(site)
    monkeypatch.setenv("JOB", "7")
    monkeypatch.setenv("HOME", "/home/me")
    [name] = [n for n, k in KEYS.items() if key in (n, *k.aliases, k.alias_in_gb)]
    found = {}
    for place in PLACES:
        with monkeypatch.context() as patch:
            words = typed_in(place, key, typed, patch)
            # configview shows a folder whose variable is unset, which render refuses.
            if meant is REFUSED:
                refused = hpcckpt("render --site site.toml", *words).code == 2
                found[place] = REFUSED if refused else "accepted"
            else:
                found[place] = view("--site", "site.toml", *words)[name]
    assert found == dict.fromkeys(PLACES, meant)


def test_a_files_own_types_mean_what_their_text_does():
    words = ["label=1.10", "size=1e9", "timeout=1_000.5", "walltime=01:30:00", "keep=true"]
    Path("my.toml").write_text("\n".join(words))
    Path("my.yml").write_text("\n".join(words).replace("=", ": "))
    for source in (words, ["--config", "my.toml"], ["my.yml"]):
        found = view(*source)
        values = [found[word.partition("=")[0]] for word in words]
        assert values == ["1.10", 10**9, 1000.5, 5400, True]


@pytest.mark.parametrize("null", ["null", "~", ""])
def test_yamls_null_unsets_any_setting(null):
    Path("base.yml").write_text("run_name: a")
    Path("my.yml").write_text("".join(f"{name}: {null}\n" for name in KEYS))
    assert gather({}, ["my.yml"]).settings == gather({}, ["base.yml"]).settings


def test_a_null_takes_back_earlier_sources_but_not_maxtexts_own_key(monkeypatch):
    monkeypatch.setenv("HPCCKPT_ACCOUNT", "A")
    Path("my.yml").write_text("account: null\ncheckpoint_folder: null\nbase_output_directory: /x")
    found = view("my.yml", "--site", "slurm")
    assert (found["account"], found["checkpoint_folder"]) == ("", "/x")


@pytest.mark.parametrize("cleared", ['""', '"null"'])
def test_a_profile_can_clear_its_parents_folder(cleared):
    Path("my.toml").write_text(f'extends = "alcf-polaris"\ncheckpoint_folder = {cleared}')
    found = view("--site", "my.toml", "--run-dir", "/run")
    assert (found["checkpoint_folder"], found["expect_filesystem"]) == ("/run/checkpoints", "")


@pytest.mark.parametrize(
    "line", ["--config ''", "base_output_directory=", "--site ''", "model=", "model_name="]
)
def test_an_unset_shell_variable_is_refused(line):
    hpcckpt(f"render {line}").expect(2, "it is empty; is a variable unset?")


def test_an_empty_config_is_noted():
    Path("my.toml").write_text("# size = '1GiB'")
    hpcckpt("render --config my.toml").expect(0, "my.toml holds no settings")


def test_a_dollar_in_the_name_of_an_existing_folder_is_text():
    Path("a$b").mkdir()
    assert plan_of("checkpoint_folder=a$b/c").settings.checkpoint_folder == f"{Path.cwd()}/a$b/c"


def test_a_variable_that_is_no_setting(monkeypatch):
    monkeypatch.setenv("HPCCKPT_ROOT", "/opt")
    hpcckpt("render").expect(0, "$HPCCKPT_ROOT has no effect")
    monkeypatch.setenv("HPCCKPT_MIN_WRIT", "1GiB/s")
    hpcckpt("render").expect(2, "Did you mean HPCCKPT_MIN_WRITE?")


def test_two_variables_for_one_setting(monkeypatch):
    monkeypatch.setenv("HPCCKPT_QUEUE", "a")
    monkeypatch.setenv("HPCCKPT_PARTITION", "b")
    hpcckpt("render").expect(2, "$HPCCKPT_PARTITION and $HPCCKPT_QUEUE give queue different")


@pytest.mark.parametrize("key", ["launcher_args", "extra_launcher_args"])
@pytest.mark.parametrize(
    ("typed", "arguments"),
    [
        ('"--cpu-bind=none --mpi=pmix"', ("--cpu-bind=none", "--mpi=pmix")),
        ("\"-genv A 'b c'\"", ("-genv", "A", "b c")),
        ('["-genv", "A", "b c"]', ("-genv", "A", "b c")),
        ('""', ()),
    ],
)
def test_launcher_arguments(key, typed, arguments):
    Path("my.toml").write_text(f'extends = "slurm"\n{key} = {typed}')
    assert load_site("my.toml", {})[0].launcher_args == arguments
    Path("my.toml").write_text(f'extends = "slurm"\n{key} = "it\'s"')
    hpcckpt("render --site my.toml").expect(2, key, "No closing quotation")


def varied(axis, *words):
    hpcckpt("study --site slurm --render-only --run-dir s --vary", axis, *words).expect(0)
    plans = [json.loads(path.read_text()) for path in sorted(Path("s").glob("*/plan.json"))]
    return [plan["settings"][axis.partition("=")[0]] for plan in plans]


@pytest.mark.parametrize(
    ("axis", "values"),
    [
        ("chunk_size=1MiB,2MiB,", [2**20, 2**21]),
        ("chunk_size= 0, 1mib ,1024KiB,536870912,1GiB", [0, 2**20, 2**29, 2**30]),
        ("chunk_size=null,1MiB", [0, 2**20]),
        ("compression=True,off", [True, False]),
    ],
)
def test_vary_and_sweep_read_a_list_alike(axis, values):
    swept = plan_of(sweep=[axis]).variants[: len(values)]
    assert varied(axis) == [v.options[axis.partition("=")[0]] for v in swept] == values


@pytest.mark.parametrize(
    ("axis", "values"),
    [
        ("nodelist=nid[01,02],nid[03,04]", [["nid01", "nid02"], ["nid03", "nid04"]]),
        ("nodes=1,128,256", [1, 128, 256]),
        ("nodes=512,1, 536", [512, 1, 536]),
        ("train_step=0,20ms,0.5s", [0, 0.02, 0.5]),
        ("per_step_interval=1,2.5", [1, 2.5]),
        ("label=1,007,none", ["1", "007", "none"]),
    ],
)
def test_lists_that_are_clear(axis, values):
    found = varied(axis)
    assert (list(map(hosts.expand, found)) if "nodelist" in axis else found) == values


@pytest.mark.parametrize("command", ["study --vary", "tune --sweep"])
@pytest.mark.parametrize(
    ("axis", "words"),
    [
        ("train_step=20,50,100ms", "20 is ambiguous beside 100ms"),
        ("timeout=5m,10", "10 is ambiguous beside 5m"),
        ("chunk_size=1,5GiB", "1 is ambiguous beside 5GiB"),
        ("nodes=512,1,024", "1,024 is ambiguous: one number, or two? Write 1024"),
        ("nodes=512,1,536", "Write 1536"),
        ("io_threads=1,000", "Write 1000"),
        ("chunk_size=,", "write KEY=A,B"),
    ],
)
def test_lists_that_are_not(command, axis, words):
    hpcckpt(command, axis, "--render-only").expect(2, words)


@pytest.mark.parametrize(("command", "option"), [("study", "--vary"), ("tune", "--sweep")])
def test_a_key_in_two_lists_is_refused(command, option):
    line = f"{command} --render-only {option} async_save=true {option} async_checkpointing=false"
    hpcckpt(line).expect(2, "async_save is varied twice")


def test_a_varied_nodelist_is_not_cut_short():
    line = "study --site slurm --render-only --vary nodelist=n[1-2],n[1-4]"
    hpcckpt(line).expect(2, "names 4 nodes, and no job has more than 2")


def test_a_long_list_in_yaml_is_read_whole():
    names = [f"n{number}" for number in range(300)]
    Path("my.yml").write_text(f"exclude: {json.dumps(names)}")
    assert view("my.yml", "--site", "slurm")["exclude"] == ",".join(names)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("my.toml", "a." * 40_000 + "a = 1", "at most 32 dotted parts"),
        ("my.toml", "[" + "'a' . \"b\"." * 20_000 + "a]", "at most 32 dotted parts"),
        ("my.yml", "a: [" + "1," * 500_000 + "]", "over 200 keys and values"),
        ("my.yml", "a:\n" + "- 1\n" * 250_000, "over 200 keys and values"),
        ("my.toml", f'exclude = "{"n1," * 3000}"', "more than 1,000 nodes"),
        ("my.toml", f'exclude = "n[{"1-999," * 1000}1]"', "more than 1,000 nodes"),
        ("my.toml", f'size = "{"9" * 10**6}"', "is not a size"),
    ],
    ids=range(7),
)
def test_a_huge_file_is_refused_briefly(name, content, words, monkeypatch):
    monkeypatch.setattr("hpcckpt.parsing.files.MAX_YAML_VALUES", 200)
    monkeypatch.setattr("hpcckpt.parsing.hosts.MAX_HOSTS", 1000)
    Path(name).write_text(content)
    outcome = hpcckpt("configview --config", name).expect(2, words)
    assert len(outcome.text) < 500
