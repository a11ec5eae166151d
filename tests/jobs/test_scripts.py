"""What `render` writes. `make lint` runs shellcheck on the golden scripts."""

import os
import re
from pathlib import Path

import pytest

from hpcckpt.config.sites import shipped_sites
from tests.support import ONE_RANK, ROOT, hpcckpt, launch, rendered, shell, stand_ins

GOLDEN = {name: f"--site {name}" for name in shipped_sites()} | {
    "alcf-aurora-daos": "--site alcf-aurora --daos pool:cont --one-job --elastic",
    "olcf-frontier-gpu": "--site olcf-frontier --platform gpu --avoid-writers --read-nodes 3",
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_script(name, monkeypatch, request):
    stand_ins(monkeypatch, mpiexec="echo HYDRA build details")
    monkeypatch.setenv("SCRATCH", "/scratch")
    run = rendered(f"{GOLDEN[name]} --account PROJECT --python /env/bin/python")
    scripts = {path.name: path.read_text() for path in run.glob("*.sh")}
    if name in ("slurm", "alcf-aurora-daos"):  # record.sh differs little, and is slow to check.
        shell("shellcheck", run / "record.sh").expect(0)
    run_id = re.search(r"hpcckpt run (\w+)", scripts["write.sh"])[1]
    for script in ["job.sh"] if "job.sh" in scripts else ["write.sh", "read.sh"]:
        text = scripts[script].replace(run_id, "0123abcd").replace(str(run.parent), "/home/user")
        golden = ROOT / "tests/golden" / name / script
        if request.config.getoption("--rewrite-golden"):
            golden.parent.mkdir(exist_ok=True)
            golden.write_text(text)
        assert text == golden.read_text()


def test_each_launcher_gets_its_own_flags():
    polaris = (rendered("--site alcf-polaris --account X", at="a") / "write.sh").read_text()
    sophia = (rendered("--site alcf-sophia --account X", at="b") / "write.sh").read_text()
    assert "-n 8 --ppn 4" in polaris and not re.search("--mca|--map-by|--host", polaris)
    assert "--map-by ppr:8:node" in sophia and "ppn" not in sophia


def test_a_five_line_profile_overrides_limits_lines_and_directives():
    Path("mine.toml").write_text(
        'extends = "alcf-polaris"\n'
        'account = "Mine"\n'
        'extra_setup = ["module load it\'s"]\n'
        'extra_directives = ["#PBS -m abe"]\n'
        "queues.debug.max_nodes = 8\n"
    )
    script = (rendered("--site mine.toml --nodes 8 --queue debug") / "read.sh").read_text()
    for line in ("#PBS -A Mine", "#PBS -m abe", "#PBS -k doe", "#PBS -q debug", "select=8:"):
        assert line in script
    assert script.index("module use") < script.index("module load")


@pytest.mark.starts_jobs
def test_a_profile_can_bring_its_own_template():
    Path("mine.toml").write_text('extends = "local"\ntemplate = "mine.j2"')
    hpcckpt("render --site mine.toml").expect(2, "mine.j2", "no such file")
    Path("mine.j2").write_text("{{ nonsense }}")
    hpcckpt("render --site mine.toml").expect(2, "mine.j2", "nonsense")
    Path("mine.j2").write_text('{% include "job.sh.j2" %}\necho done {{ run_dir }}\n')
    run = rendered(f"--site mine.toml {ONE_RANK}", at="a;b")
    launch(run, "write").expect(0, f"done {run}")


@pytest.mark.starts_jobs
def test_python_may_be_a_command_prefix():
    hpcckpt(f"run {ONE_RANK} --python", "env 'A=b c' python").expect(0)
    hpcckpt(f"run {ONE_RANK} --python 'env no-such-python'").expect(2, "does not run Python")


@pytest.mark.parametrize(
    ("site", "option", "value"),
    [
        ("slurm", "--account", "x\n#SBATCH --nodes=99"),
        ("slurm", "--account", "x; touch pwned"),
        ("slurm", "--queue", "$(touch pwned)"),
        ("slurm", "--run-dir", "a\nb"),
        ("slurm", "--run-dir", 'a"b'),
        ("slurm", "--run-dir", "a\\b"),
        ("pbs", "--run-dir", "host:path"),
        ("pbs", "--run-dir", "é"),
    ],
)
def test_text_that_a_directive_cannot_hold_is_refused(site, option, value):
    hpcckpt(f"render --site {site}", option, value).expect(2)
    assert not os.listdir()


def test_an_existing_folder_is_not_overwritten():
    Path("run").mkdir()
    Path("run/plan.json").write_text("mine")
    hpcckpt("render --run-dir run").expect(2, "exists already")
    assert os.listdir("run") == ["plan.json"]
