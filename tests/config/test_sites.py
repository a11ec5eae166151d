"""The shipped profiles as a site's new user meets them, and the planning that they drive.

No site is at hand, so stand-ins take the place of its `module`, `conda`, `uenv` and `qsub`.
"""

import os
import re
import shlex
from pathlib import Path

import pytest

from hpcckpt.config.sites import load_site, shipped_sites
from hpcckpt.plan import estimates
from tests.support import hpcckpt, plan_of, rendered, shell, stand_ins

CENTRES = [name for name in shipped_sites() if name not in ("local", "slurm", "pbs")]
ALCF = [name for name in CENTRES if name.startswith("alcf-")]
POLARIS = "--site alcf-polaris --account X"


@pytest.fixture(autouse=True)
def scratch(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")


def install_lines(name):
    return hpcckpt("sites", name).expect(0).out.partition("in a clone of hpcckpt:\n")[2]


def write_script(line, *more):
    return (rendered(line, *more, at=f"run{len(os.listdir())}") / "write.sh").read_text()


@pytest.mark.parametrize("name", shipped_sites())
def test_install_lines_are_bash_and_can_be_copied_from_the_profile(name):
    lines = install_lines(name)
    shell("shellcheck", "--shell=bash", "--exclude=SC1090", "-", input=lines).expect(0)
    assert lines.strip() in shipped_sites()[name].read_text()


def test_pasted_install_lines_build_mpi4py_afresh_in_an_environment_for_each_machine(monkeypatch):
    calls = Path("calls").absolute()
    stand_ins(
        monkeypatch,
        module="true",
        python3='mkdir -p "$3/bin" && echo "export ACTIVE=$3" >"$3/bin/activate"',
        pip=f'echo "$ACTIVE $*" >>{calls}',
        qsub="PBS_O_WORKDIR=$PWD bash -e",
        uenv="[[ ${*: -1} != bash ]] || bash -e",
    )
    conda = "conda() { [[ $1 != activate ]] || export ACTIVE=$2; }; export -f conda\n"
    login = {"HOME": os.getcwd(), "HPCCKPT_ACCOUNT": "X", "CLUSTER_NAME": "daint"}
    for name in CENTRES:
        shell("bash", "-ec", conda + install_lines(name), env=os.environ | login).expect(0)
    builds = re.findall(
        r"^(/\S+) install --no-cache-dir --no-binary mpi4py \.$", calls.read_text(), re.MULTILINE
    )
    assert len(set(builds)) == len(CENTRES) == 9


@pytest.mark.parametrize("name", CENTRES)
def test_jobs_load_the_compiler_and_mpi_that_mpi4py_was_built_on(name):
    site, _ = load_site(name, {})
    toolchain = re.compile(r"(?:PrgEnv-gnu|cpe/|gcc|cray-mpich|compilers/)\S*")
    built, run = (set(toolchain.findall(" ".join(lines))) for lines in (site.install, site.setup))
    assert built == run
    if 'MPICC="cc -shared"' in " ".join(site.install):
        assert any(module.startswith("PrgEnv-gnu") for module in built)


@pytest.mark.parametrize("name", ALCF)
def test_the_default_run_fits_a_new_alcf_project(name):
    assert estimates.disk(plan_of(f"site={name}", "account=X")) <= 600 * 10**9


def test_the_closed_division_gets_its_ten_checkpoints_unless_told_otherwise():
    assert plan_of("site=alcf-polaris", "account=X", "division=closed").settings.checkpoints == 10
    hpcckpt(f"render {POLARIS} --division closed --checkpoints 5").expect(2, "needs 10 of each")


@pytest.mark.parametrize("name", ["alcf-polaris", "alcf-aurora", "alcf-crux"])
@pytest.mark.parametrize("line", ["", "--checkpoints 10"])
def test_debug_is_picked_when_one_job_at_a_time_will_do(name, line, monkeypatch):
    line += f" --site {name} --account X"
    assert "#PBS -q debug\n" in write_script(f"{line} --one-job")
    stand_ins(
        monkeypatch,
        qsub='grep "PBS -q" "${@: -1}" >&2; echo Job rejected >&2; exit 1',
        qselect="true",
    )
    waited = hpcckpt(f"submit {line} --skip-checks --wait").expect(2, "#PBS -q debug")
    assert "Note" not in waited.text
    hpcckpt(f"render {line}").expect(0, "with --wait it would go to queue debug")


def test_a_list_of_queues_is_passed_on_with_a_walltime_that_suits_those_that_fit():
    Path("mine.toml").write_text(
        'extends = "slurm"\nqueues.short.max_walltime = "30m"\nqueues.long.max_walltime = "1d"\n'
        'queues.urgent.directive = "--qos=urgent"'
    )
    script = write_script("--site mine.toml --queue short,long")
    assert "--partition=short,long\n" in script and "--time=00:30:00\n" in script
    assert "=short,long\n" in write_script("--site mine.toml --queue short,long --walltime 2h")
    hpcckpt("render --site mine.toml --queue short,long --walltime 2d").expect(2, "does not take")
    hpcckpt("render --site mine.toml --queue short,lnog").expect(2, "Did you mean 'long'?")
    hpcckpt("render --site mine.toml --queue long,urgent").expect(2, "cannot be in a list")


def test_frontier_has_its_folder_in_lower_case_and_the_modules_for_jax():
    plan = plan_of("site=olcf-frontier", "account=ABC123")
    assert plan.settings.checkpoint_folder.startswith("/lustre/orion/abc123/scratch/")
    script = write_script("--site olcf-frontier --account ABC123 --platform gpu")
    assert re.search(r"cpe/26\.03.*rocm/7\.2\.0.*gfx90a.*CRAY_LD_LIBRARY_PATH", script, re.DOTALL)


@pytest.mark.parametrize(
    ("profile", "requests"),
    [
        ('extends = "slurm"', ["--gpus-per-node=6"]),
        ('extends = "pbs"', ["ngpus=6"]),
        ('extends = "slurm"\ngpu_order = [7, 6, 5, 4, 3, 2, 1, 0]', ["--gpus-per-node=8"]),
        ('extends = "slurm"\nextra_directives = ["--gres=gpu:a100:8"]', ["--gres=gpu:a100:8"]),
        ('extends = "pbs"\nwith_gpus.chunk_resources = "ngpus=8"', ["ngpus=8"]),
        ('extends = "slurm"\nextra_directives = ["-p gpu"]', ["--gpus-per-node=6"]),
    ],
)
def test_gpus_are_asked_for_once(profile, requests):
    Path("mine.toml").write_text(profile)
    script = write_script("--site mine.toml --platform gpu --ranks-per-node 3 --devices-per-rank 2")
    assert re.findall(r"(?:--gpus|--gres|ngpus)\S*", script) == requests


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("nersc-perlmutter", "--platform gpu"),
        ("cscs-alps", "--platform gpu"),
        ("alcf-aurora", "--daos a:b"),
    ],
)
def test_extra_directives_outlast_a_list_that_the_parent_replaces(name, option):
    Path("mine.toml").write_text(f'extends = "{name}"\nextra_directives = ["--mine"]')
    for line in ("", option):
        assert write_script(f"--site mine.toml --account X {line}").count(" --mine\n") == 1


def test_extras_for_gpus_are_added_to_the_parents():
    Path("mine.toml").write_text('extends = "lumi"\nwith_gpus.extra_directives = ["--mine"]')
    site, _ = load_site("mine.toml", {"platform": "gpu"})
    assert site.directives[-2:] == ("--gpus-per-node=8", "--mine")


@pytest.mark.parametrize("name", CENTRES)
def test_a_site_with_gpus_states_their_memory_and_its_default_run_fits(name):
    site, _ = load_site(name, {"platform": "gpu"})
    if site.gpu_backend != "none":
        assert site.gpu_memory
        assert plan_of(f"site={name}", "account=X", "platform=gpu").settings.queue


def test_the_state_must_fit_the_pool_that_jax_takes_of_a_gpu():
    line = "--account X --platform gpu --engine orbax-direct --model llama3-70b --nodes"
    refusal = hpcckpt(f"render --site alcf-polaris {line} 7").expect(2, "75% of its 40", "8 nodes")
    hpcckpt(f"configview --site alcf-polaris {line} 8 --walltime 1h").expect(0)
    cure = re.search(r"environment\.\w+ = [\d.]+", refusal.text)[0]
    Path("mine.toml").write_text(f'extends = "alcf-polaris"\n{cure}')
    assert "export XLA_PYTHON_CLIENT_MEM_FRACTION=0.8" in write_script(f"--site mine.toml {line} 7")
    Path("mine.toml").write_text(
        'extends = "alcf-polaris"\nenvironment.XLA_CLIENT_MEM_FRACTION="x"'
    )
    hpcckpt(f"render --site mine.toml {line} 7").expect(2, "XLA_CLIENT_MEM_FRACTION", "0.9")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        (f"{POLARIS} --model llama3-70b", "--nodes 16 --ranks-per-node 4"),
        (f"{POLARIS} --model llama3-405b", "--nodes 128 --ranks-per-node 4"),
        ("--site alcf-aurora --account X", "--nodes 1 --ranks-per-node 8"),
        (
            f"{POLARIS} --read-nodes 3",
            "--nodes 2 --ranks-per-node 4 --read-nodes 2 --read-ranks-per-node 4",
        ),
    ],
)
def test_the_closed_division_advises_nodes_and_ranks_that_work(line, advice):
    refusal = hpcckpt(f"render {line} --division closed").expect(2, f"Use {advice}.")
    assert "--size" not in refusal.text
    hpcckpt(f"render {line} --division closed {advice}").expect(0)


def test_a_closed_run_that_cannot_fit_is_never_told_to_scale_its_model():
    line = "render --division closed --model llama3-405b --account X --site"
    refusal = hpcckpt(f"{line} alcf-sophia").expect(2, "--nodes 64 --ranks-per-node 8, but")
    crowded = hpcckpt(f"{line} alcf-polaris --nodes 16 --ranks-per-node 32").expect(2, "Spread")
    assert "--size" not in refusal.text + crowded.text


def test_a_caution_is_shown_only_to_the_runs_that_it_concerns(monkeypatch):
    def warnings(line):
        return " ".join(re.findall(r"^Warning: (.*)", hpcckpt(line).expect(0).err, re.MULTILINE))

    aurora = "render --account X --engine raw --checkpoint-folder /flare/X --site"
    assert "project's folder" in warnings(f"{aurora} alcf-aurora")
    Path("project").mkdir()
    Path("link").symlink_to("project")
    Path("project/mine.toml").write_text(
        f'extends = "alcf-aurora"\ncautions.project-folder.unless_below = "{Path.cwd()}/link"'
    )
    monkeypatch.chdir("project")
    assert warnings(f"{aurora} mine.toml --nodes 1000") == ""
    assert "Copper" in warnings(f"{aurora} mine.toml --nodes 1001")

    lumi = "render --site lumi --account X"
    container = shlex.quote("singularity exec image.sif python")
    assert "ROCm" in warnings(f"{lumi} --platform gpu")
    assert warnings(lumi) == warnings(f"{lumi} --platform gpu --python {container}") == ""


@pytest.mark.parametrize(
    ("ranks", "profile", "binding"),
    [
        (12, "", "=list:1-8:9-16:17-24:25-32:33-40:41-48:53-60:61-68:69-76:77-84:85-92:93-100"),
        (1, "", "=list:1-51,53-103"),
        (2, "", "=list:1-51:53-103"),
        (3, "", "=list:1-25:26-50:53-77"),
        (102, "", "=list:" + ":".join(str(cpu) for cpu in range(1, 104) if cpu != 52)),
        (2, "node_cpus = 32", "=list:1-16:53-68"),
        (204, "node_cpus = 204", " depth"),
    ],
)
def test_no_rank_on_aurora_has_a_reserved_core_or_a_part_of_each_socket(ranks, profile, binding):
    Path("mine.toml").write_text(f'extends = "alcf-aurora"\n{profile}')
    script = write_script(f"--site mine.toml --account X --engine raw --ranks-per-node {ranks}")
    assert f" --cpu-bind{binding} " in script


def test_a_sockets_cpus_are_a_range():
    Path("mine.toml").write_text('extends = "pbs"\nsocket_cpus = ["51-1"]')
    hpcckpt("render --site mine.toml").expect(2, "socket_cpus", '"1-51"')


@pytest.mark.parametrize("name", ["olcf-frontier", "lumi"])
def test_a_rocm_site_pins_the_jax_that_was_built_for_its_rocm(name):
    site, _ = load_site(name, {"platform": "gpu"})
    lines = "\n".join(site.install + site.setup)
    assert re.findall(r'"(jax.*?)"', lines) == ["jax[rocm7-local]==0.10.2"]
    assert set(re.findall(r"rocm[ /](\d+\.\d+)", lines, re.IGNORECASE)) == {"7.2"}


@pytest.mark.parametrize("name", ["olcf-frontier", "lumi", "nersc-perlmutter"])
def test_nccl_is_told_the_fast_network(name):
    assert "NCCL_SOCKET_IFNAME=hsn" in write_script(f"--site {name} --account X --platform gpu")
