"""What `fit` needs of a model, whatever its framework."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.tree_util import Partial

from vogn_optax._prediction.draws import plain_evaluate
from vogn_optax._util.trees import Tree


class Network(NamedTuple):
    """Three functions. The state is whatever is not trained, such as running statistics.

    Attributes:
        init: `init(key, inputs)` gives `(params, state)`.
        train: `train(params, state, inputs, key, axes)` gives `(outputs, state)`. Its BatchNorm
            also averages over `axes`.
        evaluate: `evaluate(params, state, inputs)` gives the outputs.
    """

    init: Callable[..., tuple[Tree, Tree]]
    train: Callable[..., tuple[Tree, Tree]]
    evaluate: Callable[..., Tree]


def plain_network(init_fn: Callable[..., Tree], apply_fn: Callable[..., Tree]) -> Network:
    """The network of `init_fn(key)` and `apply_fn(params, inputs)`."""
    return Network(Partial(_init, init_fn), Partial(_train, apply_fn), plain_evaluate(apply_fn))


def _init(init_fn: Any, key: jax.Array, inputs: Tree) -> tuple[Tree, Tree]:
    return init_fn(key), None


def _train(apply_fn: Any, params: Tree, state: Tree, inputs: Tree, *unused: Any) -> Any:
    return apply_fn(params, inputs), state
