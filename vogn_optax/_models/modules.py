"""What the adapters share in turning a module into a `Network`."""

import inspect
from typing import Any

_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}


def mode_keywords(module: Any, is_training: bool) -> dict[str, bool]:
    """The usual flags for the mode, as far as the module's call has parameters of those names."""
    names = inspect.signature(type(module).__call__).parameters
    return {name: value == is_training for name, value in _FLAGS.items() if name in names}
