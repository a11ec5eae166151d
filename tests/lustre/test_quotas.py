"""Every quota and pool that would stop a job is found before it is queued."""

import os
from pathlib import Path

import pytest

from hpcckpt.storage.filesystems.lustre import LUSTRE, quotas, tools
from tests.lustre import be_on_lustre, printed
from tests.support import QUICK, hpcckpt, shell

MIB = 2**20


def rooms(layout="no-layout", file_sizes=(2**30,)):
    return quotas.rooms(Path(), LUSTRE.layout_in(printed(f"getstripe-d-{layout}")), file_sizes)


@pytest.mark.parametrize(
    ("reply", "mib", "files", "doubt"),
    [
        ("quota-user-no-limit", None, None, ""),
        ("quota-user-within-limit", 52, 1995, ""),
        ("quota-user-long-path", 52, 1995, ""),
        ("quota-user-over-soft-grace-left", 32, 1994, "will fail in 6d23h59m57s"),
        ("quota-user-grace-expired", 0, None, ""),
        ("quota-user-at-hard-limit", 0, None, ""),
        ("quota-user-over-hard-limit", 0, None, ""),
        ("quota-user-files-over-soft", None, 1975, "will fail in"),
        ("quota-user-files-at-hard-limit", None, 0, ""),
        ("quota-another-group", None, None, "your quota is unknown (Permission denied.)"),
        # These shapes are from Lustre's source: of older versions, or of a server that is down.
        ("echo '/s 3072* 2048 9216 none 1 0 0 -'", 0, None, ""),
        ("printf '/a/rather/long/path\\n 1024 0 2048 - 8 0 10 -\\n'", 1, 2, ""),
        ("echo '/s [1024] 0 2048 - 8 0 [10] -'; exit 5", 1, 2, "a target did not answer"),
        ("echo 'user quotas are not enabled.'; exit 3", None, None, ""),
        ("echo '/s 1M 0k 2M - 8 0 10 -'", None, None, "is unknown"),
    ],
)
def test_what_a_quota_leaves(monkeypatch, reply, mib, files, doubt):
    be_on_lustre(monkeypatch, {"quota -q -u *": reply})
    room = rooms()[0]
    assert (room.bytes, room.files) == (mib and mib * MIB, files)
    assert doubt in room.doubt and bool(doubt) == bool(room.doubt)


IN_A_POOL = {"getstripe *": "getstripe-d-pool"}
WITH_A_PROJECT = {"project *": "project-d-with", "quota -q -p 777 *": "quota-project-at-hard-limit"}
FULL_POOL_QUOTA = IN_A_POOL | {"quota -q -u * --pool flash *": "quota-user-pool-at-hard-limit"}


@pytest.mark.parametrize(
    ("replies", "size", "words"),
    [
        ({"quota -q -g *": "quota-group-at-hard-limit"}, "4MiB", "0 B left of the group's quota"),
        ({"quota -q -u *": "quota-user-grace-expired"}, "4MiB", "0 B left of your quota"),
        (WITH_A_PROJECT, "4MiB", "0 B left of the project's quota"),
        (IN_A_POOL, "1GiB", "1.909 GiB free in pool flash"),
        (FULL_POOL_QUOTA | {"quota -q -u *": "quota-user-within-limit"}, "4MiB", "in pool flash"),
    ],
)
def test_too_little_room_is_refused(monkeypatch, replies, size, words):
    be_on_lustre(monkeypatch, replies)
    hpcckpt(f"run {QUICK} --size {size}").expect(2, words)


@pytest.mark.parametrize(
    "replies", [WITH_A_PROJECT | {"project *": "project-d-not-inheriting"}, FULL_POOL_QUOTA]
)
def test_a_limit_that_lustre_would_not_enforce_is_none(monkeypatch, replies):
    be_on_lustre(monkeypatch, replies | {"quota -q -p *": "quota-project-at-hard-limit"})
    assert 0 not in [room.bytes for room in rooms("pool")]


def test_the_group_is_the_folders_if_new_files_get_that(monkeypatch):
    calls = be_on_lustre(monkeypatch)
    if shell("chgrp", "4321", ".").code:
        pytest.skip("needs root")
    rooms()
    Path().chmod(0o2755)
    rooms()
    asked = [line.split()[3] for line in calls.read_text().splitlines() if " -g " in line]
    assert asked == [str(os.getegid()), "4321"]


def test_a_pool_need_hold_only_its_part_of_each_file(monkeypatch):
    be_on_lustre(monkeypatch)
    found = rooms("progressive-pools", [8 * MIB, 40 * MIB])
    shares = {room.limit: room.share for room in found if "pool" in room.limit}
    assert shares == {"free in pool flash": 0.1, "free in pool disk": 0.5}


def test_a_tool_that_hangs_is_waited_for_once_and_the_user_is_told(monkeypatch):
    calls = be_on_lustre(monkeypatch, {"*": "exec sleep 60"})
    monkeypatch.setattr(tools, "TIMEOUT", 0.5)
    hpcckpt(f"doctor {QUICK}").expect(0, "unknown striping", "unknown space", "quota is unknown")
    assert len(calls.read_text().splitlines()) == 1
