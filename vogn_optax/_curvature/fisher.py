"""A loss whose squared gradients estimate the Gauss-Newton matrix of its likelihood."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from vogn_optax._curvature.inputs import Loss, batch_size, example_keys
from vogn_optax._curvature.placement import run_placed
from vogn_optax._curvature.traces import MarkedTrace, Traits
from vogn_optax._distributions.marking import DIALS, GAIN, Tally
from vogn_optax._util.checks import typed_key
from vogn_optax._util.devices import cast_to_varying, varying_axes
from vogn_optax._util.trees import Tree, wide_dtype

# The marks ask only whether their cotangent is 0. This factor on the loss leaves them that answer,
# and makes the gradient of its other terms vanish.
_FAINT = 2.0**-64


class FisherLoss(Loss):
    """A `Loss` that is built on `likelihood.nll`. Its aux is the `Tally`."""

    def gradient(
        self, params: Tree, args: tuple[Any, ...], scale: jax.Array | None = None
    ) -> Callable[[Tree], Any]:
        """The function from (example, key) to (a random root, (loss, tally))."""

        gain = jnp.ones(()) if scale is None else scale

        def root(keyed: Tree) -> Any:
            example, key = keyed
            trace = MarkedTrace(lambda params: self.checked(params, example, key, args)[0], params)
            if not trace.traits().names_likelihood:
                raise ValueError(
                    "gauss_newton=True needs a loss that is built on a likelihood, such as "
                    "vo.likelihoods.Categorical().nll(logits, label)."
                )

            def faint(params: Tree, dials: jax.Array) -> tuple[jax.Array, jax.Array]:
                loss = trace(key, {GAIN: gain, DIALS: dials}, params)
                if loss.dtype == jnp.float16:
                    raise TypeError("Leave the result of likelihood.nll in float32, not float16.")
                return _FAINT * loss, loss

            dials = jnp.zeros(len(Tally._fields), wide_dtype(*jax.tree.leaves(params)))
            dials = cast_to_varying(dials, varying_axes(params))
            (grad, sums), loss = jax.grad(faint, (0, 1), has_aux=True)(params, dials)
            return grad, (loss, Tally(*sums))

        return root

    def keyed_examples(self, params: Tree, batch: Tree, key: Any) -> tuple[Tree, jax.Array]:
        """The checked batch, beside a key for each example."""
        if key is None:
            raise ValueError(
                "With gauss_newton=True the curvature is a random estimate: pass key=."
            )
        examples, _ = super().keyed_examples(params, batch, key)
        return examples, example_keys(typed_key(key), batch_size(examples))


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
