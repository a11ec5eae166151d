"""A stand-in for Lustre, which says what a real Lustre 2.17.57 with four OSTs has said."""

import json
import os
import shlex
from pathlib import Path

import psutil

from hpcckpt.storage.filesystems.lustre import tools
from tests.support import stand_ins

REPLIES = json.loads(Path(__file__).with_name("replies-2.17.json").read_text())
# The files of the replies named "large" hold this, and those named "small" 2 bytes.
LARGE = 20 * 2**20
USUAL = {
    "getstripe -d *": "getstripe-d-no-layout",
    "project *": "project-d-without",
    "quota *": "quota-user-no-limit",
    "df --pool empty *": "df-pool-empty",
    "df *": "df-pool-flash",
}


def printed(name):
    return "".join(f"{line}\n" for line in REPLIES[name]["stdout"])


def attribute(name):
    return bytes.fromhex(printed(f"xattr-lov-file-{name}").partition("=0x")[2])


def replying(name):
    """Shell code that gives this reply."""
    errors = "".join(f"{line}\n" for line in REPLIES[name]["stderr"])
    out, err = shlex.quote(printed(name)), shlex.quote(errors)
    return f"printf %s {out}; printf %s {err} >&2; exit {REPLIES[name]['status']}"


def be_on_lustre(monkeypatch, replies=None, files="no-layout-large"):
    """`replies` has, for shell patterns of lfs's arguments, a reply's name or shell code.

    Returns the file in which lfs notes its calls.
    """
    calls, cases = Path("calls").absolute(), ""
    for pattern, reply in [*(replies or {}).items(), *USUAL.items()]:
        code = replying(reply) if reply in REPLIES else reply
        cases += pattern.replace(" ", "\\ ") + f") {code};;\n"
    stand_ins(monkeypatch, lfs=f'echo "$*" >>{calls}\ncase "$*" in\n{cases}esac')
    mounted = psutil.disk_partitions()[0]._replace(
        device="0@lo:/lustre", mountpoint="/", fstype="lustre"
    )
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mounted])
    monkeypatch.setattr(os, "getxattr", lambda *_: attribute(files))
    monkeypatch.setattr(tools, "_hung", {})
    return calls
