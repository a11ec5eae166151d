"""Runs `lfs` and `lctl`, which wait for as long as any server that they ask is down."""

import os
import shutil

from hpcckpt.commands import Reply, call

TIMEOUT = 15.0
_hung: dict[str, Reply] = {}


def run_tool(tool: str, *arguments: str) -> Reply:
    """A tool that has hung once is not asked again, so that all the waits are bounded together."""
    if tool in _hung:
        return _hung[tool]
    # `lctl` lies in a folder that is not on most users' PATH.
    command = shutil.which(tool) or shutil.which(tool, path="/usr/sbin:/sbin") or tool
    reply = call(command, *arguments, env=os.environ | {"LC_ALL": "C"}, timeout=TIMEOUT)
    if reply.code is None and reply.was_started:
        _hung[tool] = reply
    return reply
