"""Every cure that a report can print is a change of settings that plans for that run."""

import json
import os
import re
import shlex
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, Phase, assume, event, given, settings
from hypothesis import strategies as st

from hpcckpt.errors import InputError
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.samples import Eviction
from hpcckpt.records.status import RunStatus
from hpcckpt.results.collect import collect
from hpcckpt.results.exports.json import as_json, of_run
from tests.support import collected, edit_json, hpcckpt
from tests.synthetic import make_run

PLACES = [
    "site=local nodes=1 size=64MiB",
    "site=pbs nodes=3",
    "site=pbs nodes=3 nodelist=x[0-2]",
    "nodes=1 size=8GiB",
    "nodes=3",
    "nodes=3 nodelist=x[0-2]",
    "nodes=3 exclude=y1 read_nodes=2",
    "nodes=2 avoid_writers=true nodelist=x[0-3]",
    "nodes=4 replicas=2 size_per_node=4GiB",
    "division=closed checkpoint_folder=/ckpt",
    "site=alcf-polaris account=A nodes=2 queue=debug size=300GiB",
    "site=alcf-polaris account=A nodes=10 platform=gpu size_per_node=60GiB",
    "site=olcf-frontier account=A nodes=3 walltime=30m size=64KiB",
]
ENGINES = ["orbax", "orbax ocdbt=false", "raw o_direct=true", "orbax,raw buffered=true", "hdf5"]
OTHERS = ["", "one_job=true", "evict=none", "checkpoints=1", "hpc=true"]
CACHES = [{}, {"wrote": True, "resident_bytes": 2**50, "eviction": Eviction.NONE}]
STRIPING = "stripe_count: 1 stripe_size: 1048576"


def typed_cures(sentence):
    """As a user would take them from it: the flags of each."""
    flags = r"--[a-z-]+(?: (?!--|\()\S*[^\s,.])?"
    return re.findall(rf"(?:Try|, or) ({flags}(?: {flags})*)", sentence)


def cures_in(report):
    return sorted(set(typed_cures(json.dumps(report).replace('"', " "))))


@settings(
    max_examples=int(os.environ.get("EXAMPLES", 40)),
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    words=st.tuples(*map(st.sampled_from, (PLACES, ENGINES, OTHERS))),
    seconds=st.sampled_from([0.05, 0.5, 20]),
    cpu=st.sampled_from([0.001, 0.9]),
    stage=st.sampled_from(["transfer", "commit"]),
    files=st.sampled_from([10, 10**8]),
    has_slow_node=st.booleans(),
    cache=st.sampled_from([CACHES[0], *CACHES]),
    gap=st.sampled_from([1, 1, 100]),
)
def test_every_cure_plans(words, seconds, cpu, stage, files, has_slow_node, cache, gap):
    place, engine, other = words
    asked = f"checkpoints=3 {place} engine={engine} {other}".replace(
        "checkpoints=3 division", "division"
    )
    step = {
        "stages": {stage: seconds},
        "cores": 8,
        "cpu_seconds": 8 * cpu * seconds,
        "files": files,
    }
    folder = Path(tempfile.mkdtemp(dir=".")).absolute()
    try:
        run = make_run(
            folder / "run",
            asked,
            gap=gap,
            seconds=lambda *_: seconds,
            fields=lambda *_: step,
            node_share=lambda node, _: 0.2 if has_slow_node and node != 1 else 1,
            **cache,
        )
    except InputError:
        assume(False)
    edit_json(run / "invocations/001-write/metadata.json", lambda r: r.update(striping=STRIPING))
    history = RunRecords.of(RunDir.open(run))
    [judged] = collect([(history, RunStatus.of(history))])
    for cure in cures_in(json.loads(as_json(of_run(judged)))):
        event(cure.split()[0])
        again = hpcckpt("configview --json --config", run / "settings.toml", *shlex.split(cure))
        name = cure.split()[0].removeprefix("--").removeprefix("no-").replace("-", "_")
        assert again.expect(0).json["settings"][name] != getattr(judged.asked.settings, name)


def test_a_slow_node_of_a_nodelist_is_taken_out_of_it():
    def cures(site):
        asked = f"site={site} nodes=3 nodelist=x[0-2]"
        run = make_run(site, asked, node_share=lambda node, _: 1 if node == 1 else 0.2)
        return typed_cures(collected(run)["results"][0]["write"]["why"])

    assert cures("slurm") == ["--nodelist x0,x2 --exclude x1", "--nodelist x0,x2 --nodes 2"]
    assert cures("pbs") == ["--nodelist x0,x2 --nodes 2"]
