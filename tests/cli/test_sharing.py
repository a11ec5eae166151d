"""What is meant to be shared holds no secret, and nothing is more open than the plan."""

import json
import os
import re
import shlex
import string
import struct
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcckpt.masking import OutputMask, mask_command, mask_passwords
from tests.slurm_cluster import skip_without
from tests.support import (
    ONE_RANK,
    QUICK,
    SMALL,
    checkpoint_folder,
    edit_json,
    files_below,
    hpcckpt,
    in_second_step,
    launch,
    on_call,
    python_with,
    records,
    rendered,
    shell,
    with_own_mounts,
)
from tests.synthetic import make_run

MARKER = "zq7Marker"
names = st.from_regex(r"[A-Za-z]{1,4}_[a-zA-Z0-9]{1,4}", fullmatch=True)
padding = st.text(string.ascii_letters + " '\"$;&|=,()`\\#*!:/@é", max_size=4)
values = st.builds(lambda before, after: f"{before}{MARKER}{after}", padding, padding)


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ("export HF_TOKEN=x && module load y", "export HF_TOKEN=*** && module load y"),
        ("env 'a=b c' d=\"e f\" python", "env 'a=***' d=*** python"),
        ("A=$(cat 'my file'); B+=(c d) srun --mpi=pmi2", "A=***; B+=*** srun --mpi=pmi2"),
        ("run --env=A=b,C=d image.sif python", "run --env=A=*** image.sif python"),
        ("bash -c 'export A=b; module load y'", "bash -c 'export A=***; module load y'"),
        ("mpiexec -genv A 'b c' -n 2", "mpiexec -genv A *** -n 2"),
        ("git clone https://me:pw@host/a", "git clone https://***@host/a"),
        ("hf auth login --token x && true", "hf auth login --token *** && true"),
        ("wandb login x", "wandb login ***"),
        ("wandb login x --relogin", "wandb login *** --relogin"),
        ("git clone https://me:p/w@host/a", "git clone https://***@host/a"),
        ("docker run -eA=b image python", "docker run -eA=*** image python"),
        ("env my-var=a my.var=b python", "env my-var=*** my.var=*** python"),
        ('curl -H "X-Auth: a b" host', 'curl -H "X-Auth: ***" host'),
        ("mysql -P3306 -pword base", "mysql -P3306 -p*** base"),
        ("printf -v A %s b; mkdir -p c", "printf -v A ***; mkdir -p c"),
        ("pip install git+https://host/a@v1 && srun --cpu-bind=cores -H a:2", None),
        ("docker login -u me -p x host", "docker login -u me -p *** host"),
        (
            "curl -u me:pw -H 'Authorization: Bearer x'",
            "curl -u *** -H 'Authorization: Bearer ***'",
        ),
        ("echo 'p w' | kinit; kinit <<<pw", "echo *** | kinit; kinit <<<***"),
        ("module load gcc/12 && source ~/env/bin/activate", None),
        ("/opt/env/bin/python", None),
    ],
)
def test_the_rest_of_a_line_stays(line, masked):
    assert mask_command(line) == (masked or line) == mask_command(masked or line)


def test_a_mount_keeps_all_but_its_passwords():
    options = "rw,vers=4.2,secret=a,password=b,rsize=1024"
    assert mask_passwords(options) == "rw,vers=4.2,secret=***,password=***,rsize=1024"
    assert mask_passwords("curlftpfs#ftp://me:pw@host/") == "curlftpfs#ftp://***@host/"
    lustre = "10.0.0.1@o2ib:10.0.0.2@o2ib:/scratch"
    assert mask_passwords(lustre) == lustre


@settings(max_examples=300)
@given(names, values)
def test_no_quoting_lets_a_value_through(name, value):
    in_double_quotes = '"' + re.sub(r'([$`"\\])', r"\\\1", value) + '"'
    escaped = re.sub(r"(\W)", r"\\\1", value)
    lines = [f"export {name}={each}" for each in (shlex.quote(value), in_double_quotes, escaped)]
    lines.append(shlex.join(["env", f"{name}={value}"]))
    lines.append(shlex.join(["bash", "-c", f"export {name}={shlex.quote(value)}"]))
    for line in lines:
        masked = mask_command(f"{line} && module load y")
        assert MARKER not in masked and masked.endswith("&& module load y")
        assert MARKER not in OutputMask([line])(f"+ {line}\nrefused: {value}.")


def shared_files():
    is_shared = re.compile(r"report\.\w+|metadata\.json|.*\.(html|svg)")
    return [path for path in files_below(".") if is_shared.fullmatch(path.name)]


def assert_no_marker_is_shared(*runs):
    printed = [hpcckpt("collect --json", run).out for run in runs]
    printed += [hpcckpt("status --json", run).out for run in runs]
    printed += [hpcckpt("compare --json", *runs, *runs).out, hpcckpt("history . --json").out]
    assert all(map(json.loads, printed)) and len(shared_files()) >= 6
    assert MARKER not in "".join(printed)
    assert [path for path in shared_files() if MARKER in path.read_text()] == []


@pytest.mark.parametrize("failure", [None, "set-up", "interpreter", "rank"])
@pytest.mark.starts_jobs
def test_a_marker_in_every_place_reaches_no_shared_file(monkeypatch, failure):
    name, value = "Ab_c9", f"a '\"$;&{MARKER}|=(`\\#*@é"

    def planted(place):
        return shlex.quote(f"{name}{place}={value}{place}")

    tell = f'echo "${name}1" "${name}2" "${name}3" "$INHERITED"'
    setup = [f"export {planted(1)} && true", f"{tell}; env | grep ^{name}"]
    setup += [f"export {planted(5)} && {tell} && module load y"] if failure == "set-up" else []
    profile = {
        "extends": "local",
        "setup": setup,
        "mount": [f"{planted(6).join(['env ', ' true'])}"],
        "launcher_args": ["-genv", f"{name}4", f"{value}4"],
        f"environment.{name}2": f"{MARKER}2",
    }
    Path("site.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in profile.items()))
    monkeypatch.setenv("INHERITED", f"{MARKER}7")
    python = {
        "interpreter": shlex.join(["bash", "-c", f'echo "${name}3" "${name}1"; false']),
        "rank": in_second_step(
            "write", f"raise OSError([os.getenv('{name}' + n) for n in '24'][0])"
        ),
    }.get(failure, sys.executable)
    line = f"run {QUICK} --site site.toml --run-dir run --skip-checks --python"
    hpcckpt(line, f"env {planted(3)} {python}").expect(1 if failure else 0)
    assert MARKER in Path("run/logs/001-write.log").read_text()
    assert_no_marker_is_shared("run")
    assert failure != "set-up" or records("run")[0]["error"].endswith("&& module load y")


def test_what_an_earlier_release_recorded_is_masked_in_reports():
    run = make_run("run")
    edit_json(run / "plan.json", lambda plan: plan["site"].update(setup=[f"a={MARKER} module"]))
    old = {
        "status": "failed",
        "error": f"failed: a={MARKER} module",
        "mount_options": f"secret={MARKER}",
    }
    edit_json(run / "invocations/001-write/metadata.json", lambda record: record.update(old))
    hpcckpt("collect run").expect(1, "a=*** module")
    assert not [path for path in run.glob("report.*") if MARKER in path.read_text()]


def test_runs_that_differ_only_in_a_hidden_value_still_differ():
    pythons = ",".join(f"env A={MARKER}{n} python" for n in (1, 2))
    hpcckpt("study --site slurm --run-dir study --render-only --vary", f"python={pythons}").expect(
        0
    )
    masked = ["env A=*** python #1", "env A=*** python #2"]
    runs = hpcckpt("collect study --json").json["runs"]
    assert [run["varied"]["python"] for run in runs] == masked
    assert hpcckpt("compare study --json").json["differences"] == {"python": masked}
    assert MARKER not in " ".join(os.listdir("study"))
    assert not [path for path in shared_files() if MARKER in path.read_text()]


def test_a_command_with_a_hidden_value_is_not_run_as_it_stands():
    run = rendered("--python", f"env A={MARKER} python")
    command = hpcckpt("collect --json", run).json["command"]
    hpcckpt(command.removeprefix("hpcckpt ")).expect(2, "Fill it in")


@pytest.mark.starts_jobs
def test_a_line_that_was_added_by_hand_is_not_quoted_in_the_record():
    script = rendered(QUICK) / "write.sh"
    script.write_text(
        script.read_text().replace("require ", f"set_up 'A={MARKER} false'\nrequire ")
    )
    launch(script.parent, "write").expect(1)
    assert records("run")[0]["error"].endswith("failed: A ...")


def modes_below(*folders):
    paths = [path for folder in folders for path in (folder, *folder.rglob("*"))]
    return {path.stat().st_mode & 0o777 for path in paths}


@pytest.mark.parametrize(
    ("plan", "folder", "later_umask", "made"),
    [
        (0o600, 0o755, 0o000, 0o700),
        (0o644, 0o755, 0o077, 0o755),
        (0o644, 0o750, 0o002, 0o750),
    ],
)
@pytest.mark.starts_jobs
def test_what_is_made_later_is_as_open_as_the_plan(plan, folder, later_umask, made):
    run = rendered(f"{ONE_RANK} --keep")
    (run / "plan.json").chmod(plan)
    run.chmod(folder)
    (run / "logs/write.out").touch(0o666)
    for phase in ("write", "read"):
        launch(run, phase, umask=later_umask).expect(0)
    assert modes_below(run / "invocations", run / "checkpoints") == {made, made & 0o666}
    shell("hpcckpt", "collect", run, umask=0).expect(0)
    files = [*run.glob("logs/*"), *run.glob("report.*")]
    assert {path.stat().st_mode & 0o777 for path in files} == {made & 0o666}


@pytest.mark.parametrize("has_default_acl", [False, True])
@pytest.mark.starts_jobs
def test_only_the_owner_can_write_among_the_checkpoints(has_default_acl):
    Path("scratch").mkdir()
    if has_default_acl:  # As setfacl -d -m u::rwx,g::rwx,o::rx stores it.
        entries = [(0x01, 7), (0x04, 7), (0x20, 5)]
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each, -1) for each in entries)
        os.setxattr("scratch", "system.posix_acl_default", acl)
    line = f"hpcckpt render {QUICK} --run-dir run --checkpoint-folder scratch"
    shell(*line.split(), umask=0o002).expect(0)
    launch(Path("run"), "write").expect(0)
    assert modes_below(checkpoint_folder("run")) == {0o755, 0o644}
    assert Path("run/logs/001-write.log").stat().st_mode & 0o777 == 0o664


def test_a_private_runs_pbs_log_is_private():
    shell(*["hpcckpt", "render", "--site", "pbs", "--run-dir", "run"], umask=0o077).expect(0)
    assert "#PBS -W umask=077" in Path("run/write.sh").read_text()


@pytest.mark.starts_jobs
def test_a_local_run_listens_on_loopback_alone():
    """The machine's name leads to another interface, as on a workstation."""
    lists = "os.system('ss -Hltun >listening')"
    python = python_with(on_call(2, "write", lists))
    script = f"""
ip link set lo up; ip link add eth0 type veth peer name eth1; ip address add 10.77.0.1/24 dev eth0
ip link set eth0 up; ip link set eth1 up; ip route add default dev eth0
printf '127.0.0.1 localhost\\n10.77.0.1 desk\\n' >hosts; mount --bind hosts /etc/hosts
hostname desk
until [[ $(ip link show eth0) == *'state UP'* ]]; do sleep 0.1; done
hpcckpt render {SMALL} --engine orbax,raw --run-dir run --python {python}
bash run/write.sh"""
    skip_without("ip", "ss")
    with_own_mounts("-c", 'unshare --net --uts bash -ec "$0"', script).expect(0)
    addresses = [line.split()[4] for line in Path("run/listening").read_text().splitlines()]
    assert addresses and [each for each in addresses if "127.0.0.1" not in each] == []
