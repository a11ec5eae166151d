"""The end of a failed phase's log, for a reader who cannot open the run directory."""

import contextlib
import re
from pathlib import Path

from hpcckpt.masking import OutputMask
from hpcckpt.records.status import RunStatus

_LOG_LINES, _LOG_BYTES = 20, 2**14
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def failed_log_tail(status: RunStatus, mask: OutputMask) -> list[str]:
    """The last lines of the log of the first phase that failed."""
    for phase_status in status:
        if phase_status.failed and phase_status.log:
            return mask("\n".join(_tail(phase_status.log))).splitlines()
    return []


def _tail(log: Path) -> list[str]:
    with contextlib.suppress(OSError), log.open("rb") as file:
        if file.seek(max(0, log.stat().st_size - _LOG_BYTES)):
            file.readline()  # The rest of a line may be a value whose name was cut off.
        return _COLOUR_CODE.sub("", file.read().decode(errors="replace")).splitlines()[-_LOG_LINES:]
    return []
