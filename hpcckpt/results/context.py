"""What a report tells a reader who was not there: the machine, and the log of a failure."""

import contextlib
import itertools
import re
import shlex
from pathlib import Path

from hpcckpt.masking import OutputMask, mask_command, mask_passwords
from hpcckpt.records.history import History
from hpcckpt.records.standing import Standings
from hpcckpt.results.report import Machine

_LOG_LINES, _LOG_BYTES = 20, 2**14
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def machine_of(history: History) -> Machine | None:
    write, read = (each.record if each else None for each in (history.write, history.read))
    if write is None or not write.hosts:
        return None
    return Machine(
        write_hosts=[node.host for node in write.hosts],
        read_hosts=[node.host for node in read.hosts] if read else [],
        cpu=write.cpu,
        memory_bytes=write.node_memory_bytes,
        mount_source=mask_passwords(write.filesystem.source),
        mount_point=write.filesystem.point,
        mount_options=mask_passwords(write.mount_options),
        striping=write.striping,
    )


def failed_log_tail(standings: Standings, mask: OutputMask) -> list[str]:
    """The last lines of the log of the first phase that failed."""
    for standing in standings:
        if standing.failed and standing.log:
            return mask("\n".join(_tail(standing.log))).splitlines()
    return []


def shared_command(command: str) -> str:
    """A command line of hpcckpt's, whose --python may set variables."""
    pairs = itertools.pairwise(["", *shlex.split(command)])
    return shlex.join(mask_command(word) if flag == "--python" else word for flag, word in pairs)


def _tail(log: Path) -> list[str]:
    with contextlib.suppress(OSError), log.open("rb") as file:
        if file.seek(max(0, log.stat().st_size - _LOG_BYTES)):
            file.readline()  # The rest of a line may be a value whose name was cut off.
        return _COLOUR_CODE.sub("", file.read().decode(errors="replace")).splitlines()[-_LOG_LINES:]
    return []
