"""Keeps a fit that is under way, and resumes it only for the same model and data."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vogn_optax._data.examples import Examples
from vogn_optax._data.scaling import Scaling
from vogn_optax._distributions.likelihoods import Normal
from vogn_optax._fit.data import Data
from vogn_optax._fit.problem import Problem
from vogn_optax._prediction.fingerprint import fingerprint, is_same_function, probe_like
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import Tree, take

_NUM_CHECKPOINTS, _SCORED_ROWS, _STANDARD_ERRORS = 20, 256, 6

# From a run to one of its networks, as (params, state, gain, level).
FirstNetwork = Callable[[Tree], tuple[Any, ...]]


class Checkpoints:
    """A folder of a fit's steps. With no folder, it keeps nothing."""

    def __init__(self, folder: Any, key: jax.Array, data: Data):
        self._folder, self._data, self._last = folder, data, None
        self._settings: dict[str, Any] = {}
        if folder is None:
            return
        # Orbax takes a second to import.
        from vogn_optax._storage.fitted import last_run

        self._last = last_run(folder)
        self._settings = {"key": np.asarray(jax.random.key_data(key)).tolist()}
        if data.stream is None:
            self._settings["data"] = _checksum(data.examples)
        else:
            # A stream that begins with the same inputs must give them the same targets.
            inputs, targets = map(_checksum, data.examples[:2])
            self._settings[f"data at {inputs}"] = targets

    @property
    def is_format_3(self) -> bool:
        """Whether it holds a run of format 2 or 3. Those were all trained by an optimizer."""
        return self._last is not None and "scaling" not in self._last[1].settings

    def scaling(self, chosen: Scaling) -> Scaling:
        """That of the stored run, since a shuffled stream begins anew, or else `chosen`."""
        if self._last is None:
            return chosen
        if not self.is_format_3:
            return Scaling.from_dict(self._last[1].settings["scaling"])
        # Those formats scaled Normal's targets alone, and one table of very large or small floats.
        x = self._data.examples.inputs
        is_scaled = (
            isinstance(x, np.ndarray) and x.dtype.kind == "f" and not 0.1 <= abs(x).max() <= 10
        )
        targets = chosen[1:] if isinstance(self._data.likelihood, Normal) else ()
        return Scaling(chosen.tables if is_scaled else {}, *targets)

    def resume(
        self,
        problem: Problem,
        run: Tree,
        first: FirstNetwork,
        batch: Examples | None,
        **settings: Any,
    ) -> tuple[int, Tree]:
        """The steps that are done, and the run after them. `batch` is the first to train on."""
        self._problem, self._first = problem, first
        self._settings |= settings | {"scaling": problem.scaling.to_dict()}
        self._settings["likelihood"] = repr(self._data.likelihood.to_dict())
        if self._last is None:
            return 0, run
        done, stored = self._last[0], self._last[1].settings
        wanted = self._settings | {
            "first batch": batch and _checksum((batch.inputs, batch.targets))
        }
        for name in wanted:
            if stored.get(name, wanted[name]) != wanted[name]:
                raise self._refusal(
                    "other data" if name.split()[0] == "data" else f"another {name}"
                )
        run = self._last[1].read([run])
        if not self.is_format_3:
            found = self._witness(run)
            if not is_same_function(stored["fingerprint"], found["fingerprint"]):
                raise self._refusal("another model")
            # A stream may come in any order, so all that can be compared is how well it is fitted.
            (old, old_error), (new, new_error) = stored["loss"], found["loss"]
            if abs(new - old) > _STANDARD_ERRORS * np.hypot(old_error, new_error) + 0.01 * abs(old):
                raise self._refusal("other data")
        return done, run

    def keep(self, done: int, before: int, total: int, run: Tree) -> None:
        """Stores `run`, if a twentieth of the `total` steps has ended since the step `before`."""
        if (
            self._folder is not None
            and done * _NUM_CHECKPOINTS // total > before * _NUM_CHECKPOINTS // total
        ):
            from vogn_optax._storage.fitted import keep_run

            keep_run(self._folder, done, run, self._settings | self._witness(run))

    def _witness(self, run: Tree) -> dict[str, Any]:
        """What the run's weights give in this model, and on the first of these data."""
        problem, network = self._problem._replace(mesh=None), jax.device_get(self._first(run))
        first = take(self._data.examples, slice(_SCORED_ROWS))
        batch = problem.scaling.examples(self._data.likelihood, first)
        losses = np.nan_to_num(np.asarray(_losses(problem, network, batch), float))
        probe = probe_like(batch.inputs)
        return {
            "fingerprint": fingerprint(problem.network.evaluate, network[0], network[1], probe),
            "loss": [losses.mean(), losses.std() / len(losses) ** 0.5],
        }

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._folder} is from a fit with {cause}. Repeat that call with the same model and "
            "data, or use another folder."
        )


@jit_arrays
def _losses(problem: Problem, network: tuple[Any, ...], batch: Examples) -> jax.Array:
    params, state, gain, level = network
    return problem.losses(problem.network.evaluate(params, state, batch.inputs), batch, gain, level)


def _checksum(tree: Tree) -> int:
    return zlib.crc32(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(tree)))
