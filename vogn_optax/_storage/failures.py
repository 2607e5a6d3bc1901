"""Tells a damaged archive from a failing disk. TensorStore reports both as a `ValueError`."""

import errno
import json
import os
import re

from etils import epath

# The status codes with which TensorStore's messages begin.
_DAMAGE = ("DATA_LOSS", "FAILED_PRECONDITION", "NOT_FOUND", "OUT_OF_RANGE")
_ACCESS = (
    "DEADLINE_EXCEEDED",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "UNAUTHENTICATED",
    "UNAVAILABLE",
)


def damaged(folder: epath.Path, cause: str) -> ValueError:
    """The error for an archive that is not as it was written."""
    return ValueError(
        f"{folder} is damaged or was not saved by vogn_optax: {cause}. It is untouched. Replace "
        "it with a sound copy, or move it away to fall back to an earlier checkpoint."
    )


def shows_damage(error: BaseException) -> bool:
    """Whether an error from Orbax says that a stored file is missing, cut short or altered."""
    cause = _root_cause(error)
    # Orbax's own index files are JSON, in which an altered name gives a KeyError.
    if isinstance(cause, FileNotFoundError | json.JSONDecodeError | UnicodeDecodeError | KeyError):
        return True
    return isinstance(cause, ValueError) and str(cause).startswith(_DAMAGE)


def access_failure(error: BaseException, doing: str) -> OSError | None:
    """A one-line `OSError` if the disk or the store refused, and None for any other error."""
    cause = _root_cause(error)
    if isinstance(cause, OSError):
        code, reason = cause.errno, cause.strerror or str(cause)
    elif found := re.search(r"os_error_code='(\d+)'", str(cause)):
        code, reason = int(found[1]), os.strerror(int(found[1]))
    elif str(cause).startswith(_ACCESS):
        code, reason = errno.EIO, str(cause).partition(" [")[0]
    else:
        return None
    is_full = code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Free some space or use another folder" if is_full else "Check the path and its access"
    return OSError(code, f"Could not {doing}: {reason}. {remedy}; what was stored is untouched.")


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error
