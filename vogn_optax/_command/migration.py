"""Reads the runs of earlier releases as the flags of today and as a checkpoint of `fit`.

They stored a `TrainState` after each epoch. Release 0.1.0 trained with `vogn` beside plain Adam.
Given each of its settings, `auto_vogn` takes the same step, and so does Adam with an L2 of 0.
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax

import vogn_optax as vo
from vogn_optax._command.errors import InputError

# These were stored as None where no flag set them.
_VOGN_DEFAULTS = vo.vogn.__kwdefaults__ or {}
_IMPLIED = {"rank": 0, "adam_l2": 0.0, "no_calibration": True}
_ADAM_LEARNING_RATE = 8e-4


def is_needed(stored: dict[str, Any]) -> bool:
    """Whether VOGN's stored settings are those of release 0.1.0."""
    return "rank" not in stored


def settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Stored settings with each default spelt out."""
    return {
        name: _VOGN_DEFAULTS[name] if value is None else value for name, value in stored.items()
    }


def options(given: argparse.Namespace, stored: dict[str, Any]) -> argparse.Namespace:
    """The flags, with those that were left out as the run had them."""
    if given.rank or given.adam_l2:
        raise InputError(
            f"{given.checkpoint} holds a run that began with a diagonal posterior and no L2; "
            "drop --rank and --adam-l2 to resume it, or use another folder"
        )
    had = {"adam_learning_rate": _ADAM_LEARNING_RATE} | settings(stored)
    # Under the name "data" it stored a fingerprint.
    left_out = {name for name in had.keys() - {"data"} if getattr(given, name) is None}
    return argparse.Namespace(**vars(given) | {name: had[name] for name in left_out} | _IMPLIED)


def folders(checkpoint: Any, method: str, began_in_first_release: bool) -> list[tuple[Any, bool]]:
    """Where such a run may be, the latest first, and whether release 0.1.0 wrote that folder."""
    if began_in_first_release:
        return [(checkpoint / f"{method}-resumed", False), (checkpoint / method, True)]
    return [(checkpoint / method, False)]


def restore(
    folder: Any, method: str, tx: Any, shapes: Any, is_first_release: bool
) -> tuple[int, Any, float]:
    """The epoch, the tree that `fit` keeps for one member, and the seconds.

    `shapes` are those of the model's variables.
    """
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    state = vo.linen.TrainState.create(
        apply_fn=None, params=variables.pop("params"), variables=variables, tx=tx
    )
    fresh, is_vogn = state.opt_state, method == "vogn"
    if is_first_release:
        count = optax.ScaleByScheduleState(state.step)
        state = state.replace(opt_state=(fresh.diagonal, count) if is_vogn else fresh[1])
    epoch, (state, seconds) = vo.checkpoint.restore(folder, (state, 0.0))
    found = state.opt_state
    if is_first_release:
        found = fresh._replace(diagonal=found[0]) if is_vogn else (fresh[0], found)
    run = state.params, found, (state.variables, np.float32(1))
    return epoch, jax.tree.map(lambda x: np.asarray(x)[None], run), seconds
