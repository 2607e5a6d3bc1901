"""The exception that the command turns into a line on standard error."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any


class InputError(ValueError):
    """Something the user can mend: its message names the file or flag, and the cause."""


@contextlib.contextmanager
def from_input() -> Iterator[None]:
    """Marks a call of the library whose `ValueError` comes from the user's flags or files."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error


def hide_orbax_tracebacks() -> None:
    """Leaves one line for a full disk: Orbax reports it for every array before it raises."""
    # asyncio reports the failed writes once more, whenever they are garbage-collected.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
    show = sys.unraisablehook

    def show_unless_abandoned(event: Any) -> None:
        # The reads and writes that were still under way end after Orbax has closed its loop.
        if str(event.exc_value) != "Event loop is closed":
            show(event)

    sys.unraisablehook = show_unless_abandoned
