"""A jitted step that explains a batch which `jit` cannot take."""

from typing import Any

import numpy as np

from vogn_optax._util.trees import Tree, by_path, describe


class CompiledStep:
    """Behaves as the jitted function that it holds. `call`, if given, is a cheaper way to run it.

    Given text, `jit` advises marking the argument as static, which no batch can be.
    """

    def __init__(self, jitted: Any, batch_position: int, call: Any = None):
        self.__wrapped__, self._call, self._batch_position = jitted, call or jitted, batch_position
        self.__name__, self.lower, self.trace = "step", jitted.lower, jitted.trace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(*args, **kwargs)
        except TypeError:
            is_positional = len(args) > self._batch_position
            check_numeric(args[self._batch_position] if is_positional else kwargs.get("batch"))
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def check_numeric(batch: Tree) -> None:
    """Raises if a leaf of `batch` holds text or Python objects, as a data loader's often do."""
    for path, leaf in by_path(batch).items():
        is_array = isinstance(leaf, np.ndarray)
        if isinstance(leaf, str | bytes) or (is_array and leaf.dtype.kind in "OSTU"):
            raise TypeError(
                f"The batch leaf {describe(path)} holds text or Python objects, and a step takes "
                "only arrays of numbers. Drop it from the batch, or encode it as integers."
            ) from None
