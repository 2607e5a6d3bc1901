"""A loss whose squared gradients estimate the Gauss-Newton matrix of its likelihood."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from vogn_optax._curvature.inputs import Loss, batch_size, example_keys
from vogn_optax._curvature.placement import run_placed
from vogn_optax._curvature.traces import MarkedTrace, Traits
from vogn_optax._distributions.marking import FAINT, NUM_COUNTERS, LabelSums
from vogn_optax._util.checks import typed_key
from vogn_optax._util.devices import cast_to_varying, varying_axes
from vogn_optax._util.trees import Tree, wide_dtype


class FisherLoss(Loss):
    """A `Loss` that is built on `likelihood.nll`. Its aux is the `LabelSums`."""

    def gradient(
        self, params: Tree, args: tuple[Any, ...], scale: jax.Array | None = None
    ) -> Callable[[Tree], Any]:
        """The function from (example, key) to (a random root, (loss, sums))."""

        gain = jnp.ones(()) if scale is None else scale

        def root(keyed: Tree) -> Any:
            example, key = keyed
            trace = MarkedTrace(lambda params: self.checked(params, example, key, args)[0], params)
            if not trace.traits().names_likelihood:
                raise ValueError(
                    "gauss_newton=True needs a loss that is built on a likelihood, such as "
                    "vo.likelihoods.Categorical().nll(logits, label)."
                )

            def faint(params: Tree, counters: jax.Array) -> tuple[jax.Array, jax.Array]:
                loss = trace(key, gain, counters, params)
                if loss.dtype == jnp.float16:
                    raise TypeError("Leave the result of likelihood.nll in float32, not float16.")
                return FAINT * loss, loss

            shape, dtype = (trace.num_calls, NUM_COUNTERS), wide_dtype(*jax.tree.leaves(params))
            counters = cast_to_varying(jnp.zeros(shape, dtype), varying_axes(params))
            (grad, rows), loss = jax.grad(faint, (0, 1), has_aux=True)(params, counters)
            return grad, (loss, _joined_calls(rows))

        return root

    def keyed_examples(self, params: Tree, batch: Tree, key: Any) -> tuple[Tree, jax.Array]:
        """The checked batch, beside a key for each example."""
        if key is None:
            raise ValueError(
                "With gauss_newton=True the curvature is a random estimate: pass key=."
            )
        examples, _ = super().keyed_examples(params, batch, key)
        return examples, example_keys(typed_key(key), batch_size(examples))


def _joined_calls(rows: jax.Array) -> LabelSums:
    """The sums over all of an example's calls of `nll`, from a row of counters for each.

    Calls on the same outputs are parts of one label, as in mixup or label smoothing, as far as
    their weights add up to 1. Beyond that they are repeated measurements.
    """
    sums = LabelSums(*rows[:, :-1].sum(0))
    if len(rows) == 1:
        return sums
    roots, fingerprints = jnp.sqrt(rows[:, -2]), rows[:, -1]
    is_shared = jnp.isclose(fingerprints[:, None], fingerprints[None], 1e-5, 0)
    joined = jnp.sum(jnp.outer(roots, roots), where=is_shared)
    return sums._replace(weights=jnp.maximum(jnp.minimum(sums.labels, joined), sums.weights))


def traits_of(loss: Loss, params: Tree, batch: Tree, args: tuple[Any, ...]) -> Traits:
    """What `loss` does, from a trace that computes nothing."""
    found = []

    def inspect(params: Tree, examples: Tree, args: tuple[Any, ...]) -> Any:
        def value(params: Tree, examples: Tree) -> jax.Array:
            example, key = jax.tree.map(lambda x: x[0], examples)
            return loss.checked(params, example, key, args)[0]

        found.append(MarkedTrace(value, params, examples, size=batch_size(examples)).traits())
        return None, jnp.zeros(()), None

    def mixes(*operands: Any) -> bool:
        inspect(*operands)
        return found[-1].mixes_examples

    def placed() -> None:
        examples = loss.keyed_examples(params, batch, jax.random.key(0))
        run_placed(inspect, params, examples, args, PartitionSpec, mixes)

    jax.eval_shape(placed)
    return found[-1]
