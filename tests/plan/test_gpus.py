"""What a plan makes of --platform gpu."""

import pytest

from tests.support import plan_of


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
