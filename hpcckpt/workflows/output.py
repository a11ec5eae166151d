"""What a workflow gives the command line to print."""

from collections.abc import Callable
from typing import NamedTuple


class Output(NamedTuple):
    """Only one of the two forms is ever wanted, so each is made on demand."""

    as_json: Callable[[], str]
    as_text: Callable[[], str]
    exit_code: int
