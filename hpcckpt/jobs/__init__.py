"""The login node's work: rendering scripts, checking the machine, and following jobs."""

from collections.abc import Callable

Say = Callable[[str], None]  # Shows the user one message.
