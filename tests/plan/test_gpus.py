"""What a plan makes of --platform gpu."""

from pathlib import Path

import pytest

from hpcckpt.engines.jax_common import pinned
from hpcckpt.plan import estimates
from hpcckpt.text import GIB, MIB
from tests.support import collected, edit_json, hpcckpt, plan_of
from tests.synthetic import make_run

LARGE = "account=X checkpoint_folder=/ckpt model=llama3-70b platform=gpu engine=orbax-direct"


@pytest.mark.parametrize(
    ("words", "of_write_and_read"),
    [
        ("platform=gpu copy_on_device=true", [False, False]),
        ("platform=cpu copy_on_device=true", [True, False]),
        ("platform=gpu single_replica_restore=true", [False, True]),
        ("platform=gpu single_replica_restore=true restore_in_loop=true", [True, True]),
    ],
)
def test_collectives_start_only_where_orbax_needs_them(words, of_write_and_read):
    plan = plan_of("site=slurm", "replicas=2", *words.split())
    assert [plan.needs_collectives(phase) for phase in ("write", "read")] == of_write_and_read


def test_tune_on_gpus_tries_the_copy_on_the_device_without_nccl():
    plan = plan_of("site=slurm", "platform=gpu", "size=8GiB", sweep=[])
    assert any(variant.options.get("copy_on_device") for variant in plan.variants)
    assert not plan.needs_collectives("write") and not plan.needs_collectives("read")


@pytest.mark.parametrize(
    ("copies", "pool"),
    [
        ([], 0),
        ([1, 1], 2),
        ([1, 1, 1], 2 + 4),
        ([5], 8),
        ([5, 5, 5], 8 + 8 + 16),  # A region that had to be enlarged does not double the next.
        ([600, 300], 1024),
        ([600, 500], 1024 + 1024),
    ],
)
def test_a_pool_grows_by_regions_that_double(copies, pool):
    assert pinned.pool_holding(size * MIB for size in copies) == pool * MIB


def test_a_run_whose_pinned_pools_do_not_fit_the_node_is_refused():
    line = f"--site nersc-perlmutter {LARGE} --nodes"
    needed = hpcckpt(f"datasize {line} 8 --json").expect(0).json["memory_bytes_per_node"]
    assert 245 <= needed / GIB <= 270
    hpcckpt(f"render {line} 8").expect(2, "pinned pools", "Use more nodes")
    hpcckpt(f"render {line} 8 --bytes-in-flight 8GiB").expect(0)
    hpcckpt(f"render {line} 16").expect(0)


def test_the_pools_lie_beside_the_engines_that_follow_and_only_on_gpus():
    def memory(*words):
        return estimates.node_memory(plan_of("site=slurm", "ranks_per_node=1", *words))

    share = plan_of("site=slurm", "ranks_per_node=1").write.rank_bytes
    assert memory("engine=orbax-direct") < 1.1 * share
    assert memory("engine=orbax-direct", "platform=gpu") > 2 * share
    assert memory("engine=orbax-direct,torch-dcp", "platform=gpu") > 3 * share
    unpinned = memory("engine=orbax", "platform=gpu", "pinned_transfer=false")
    assert unpinned == memory("engine=orbax") + 2 * GIB


@pytest.mark.parametrize(
    ("own", "limit"),
    [({}, "4096"), ({pinned.LIMIT: "8"}, "8"), ({pinned.PREALLOCATE: "True"}, None)],
)
def test_the_limit_of_a_pool_is_raised_unless_the_user_has_a_say(own, limit):
    environment = dict(own)
    pinned.raise_limit(environment)
    assert environment.get(pinned.LIMIT) == limit


@pytest.mark.parametrize(
    ("setting", "code", "words"),
    [
        (f"{pinned.LIMIT} = '80'", 0, ""),
        (f"{pinned.LIMIT} = '$MINE'", 0, ""),
        (f"{pinned.LIMIT} = '64'", 2, "allows 64 GiB"),
        (f"{pinned.LIMIT} = '1.5'", 2, "whole GiB"),
        (f"{pinned.PREALLOCATE} = 'true'", 2, "allows 16 GiB"),
    ],
)
def test_a_profiles_own_limit_must_hold_a_save(setting, code, words):
    Path("mine.toml").write_text(f'extends = "cscs-alps"\nenvironment.{setting}')
    hpcckpt(f"render --site mine.toml {LARGE} --nodes 13 --ranks-per-node 1").expect(code, words)


@pytest.mark.parametrize(("platform", "rehearsals"), [("cpu", 0), ("gpu", 2)])
def test_both_orbax_engines_rehearse_on_gpus_and_have_room_for_it(platform, rehearsals):
    plan = plan_of("site=slurm", "engine=raw,orbax,orbax-direct", f"platform={platform}")
    assert list(map(plan.rehearses, plan.variants)) == [False, *[platform == "gpu"] * 2]
    assert estimates.disk(plan) == (3 * 10 + rehearsals) * plan.write.padded_bytes


def test_a_rehearsal_is_reported_and_is_in_no_rate():
    run = make_run("run", "platform=gpu engine=raw,orbax-direct")
    for launch, kind, seconds in (("001-write", "save", 41), ("002-read", "restore", 17)):
        rehearsed = {"rehearsals": [{"kind": kind, "variant": 1, "seconds": seconds}]}
        edit_json(
            run / f"invocations/{launch}/metadata.json", lambda r, new=rehearsed: r.update(new)
        )
    report = collected(run)
    raw, direct = report["results"]
    for phase, seconds in (("write", 41), ("read", 17)):
        assert (raw[phase]["rehearsal_seconds"], direct[phase]["rehearsal_seconds"]) == (
            None,
            seconds,
        )
        assert direct[phase]["gib_per_s"] == raw[phase]["gib_per_s"]
        assert f"orbax-direct took {seconds}" in " ".join(report["caveats"])
