"""The stages of a save or a restore."""

import enum
from collections.abc import Callable


class Stage(enum.StrEnum):
    """In the order that they come. Work that overlaps counts as the latest stage begun."""

    COPY = "copy"  # From the device, and whatever else comes before the first file is touched.
    CREATE = "create"
    TRANSFER = "transfer"
    FSYNC = "fsync"
    WAIT = "wait"  # For the other ranks.
    COMMIT = "commit"


BeginStage = Callable[[Stage], None]
