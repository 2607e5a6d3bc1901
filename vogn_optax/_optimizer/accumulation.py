"""One update from a batch that arrives in pieces."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from vogn_optax._distributions.rotated_curvature import RotatedCurvature
from vogn_optax._optimizer.keywords import with_keywords
from vogn_optax._optimizer.tree import is_only_tracked
from vogn_optax._util.checks import check_count, check_number
from vogn_optax._util.devices import cast_to_varying, zeros_of_type
from vogn_optax._util.trees import (
    Tree,
    align_shapes,
    present_values,
    unflatten_like,
    wide_dtype,
    wide_zeros,
)

_REMEDY = "Pass the fields of Moments, which are shaped like the parameters that init was given."


class Totals(NamedTuple):
    """Sums over the examples of the pieces so far."""

    examples: jax.Array
    losses: jax.Array
    grads: Tree
    squares: Tree


class AccumulationState(NamedTuple):
    """The state of `accumulate`. `pieces` counts those since the last update."""

    pieces: jax.Array
    totals: Totals
    inner_state: Tree


def accumulate(
    tx: optax.GradientTransformation, num_pieces: int
) -> optax.GradientTransformationExtraArgs:
    """Updates by `tx` at every `num_pieces`-th call, with ĝ and ĥ of those pieces together.

    It takes the place of `optax.MultiSteps`. The other calls give updates of 0. Schedules and
    `num_steps` count whole batches, and a piece that is not finite makes VOGN skip its batch.

    Args:
        tx: Any transformation, such as `vogn`, `auto_vogn` or a chain that holds one.
        num_pieces: The number of calls that make one batch.

    Returns:
        A transformation whose `update` also needs `num_examples=`: the size of the piece, or the
        sum of its `weights`. The ready-made steps pass it, and `batch=` can stand for it.

    Examples:
        >>> tx, params = vo.accumulate(vo.vogn(0.1, data_size=100), num_pieces=2), jnp.zeros(())
        >>> step, opt_state = vo.make_train_step(lambda w, x: (w - x) ** 2 / 2, tx), tx.init(params)
        >>> for seed, piece in enumerate([jnp.ones(5), jnp.ones(3)]):
        ...     params, opt_state, _ = step(jax.random.key(seed), params, opt_state, piece)
        ...     print(params > 0)
        False
        True
    """
    check_count("num_pieces", num_pieces, 1)
    inner = with_keywords(tx)

    def init(params: Tree) -> AccumulationState:
        params = present_values(params)
        dtype = wide_dtype(*jax.tree.leaves(params))
        inner_state, grads = inner.init(params), jax.tree.map(wide_zeros, params)
        # For a tracked posterior, the last piece's curvature is sample enough.
        squares = None if is_only_tracked(inner_state) else jax.tree.map(wide_zeros, params)
        totals = Totals(jnp.zeros((), dtype), jnp.zeros((), dtype), grads, squares)
        return AccumulationState(jnp.zeros((), jnp.int32), totals, inner_state)

    def update(
        updates: Tree,
        state: Any,
        params: Tree = None,
        *,
        curvature: Tree = None,
        num_examples: chex.Numeric | None = None,
        **extra_args: Any,
    ) -> tuple[Tree, AccumulationState]:
        if extra_args.get("pass_through"):
            return inner.update(
                updates, state.inner_state, params, curvature=curvature, **extra_args
            )
        if num_examples is None and extra_args.get("batch") is not None:
            num_examples = len(max(jax.tree.leaves(extra_args["batch"]), key=np.size))
        if num_examples is None or (curvature is None and state.totals.squares is not None):
            raise ValueError(
                "accumulate needs curvature= and num_examples=, since pieces may differ in size: "
                "call tx.update(m.grad, opt_state, params, curvature=m.curvature, num_examples=n), "
                "where n is the size of the piece, or the sum of its weights."
            )
        check_number("num_examples", num_examples)
        rotated = curvature.rotated if isinstance(curvature, RotatedCurvature) else None
        squares = curvature if rotated is None else curvature.squares
        loss = extra_args.get("value", 0)
        sums_squares = state.totals.squares is not None
        totals = _added(
            state.totals, num_examples, loss, updates, squares if sums_squares else None
        )

        def finish() -> tuple[Tree, AccumulationState]:
            count = jnp.where(totals.examples == 0, 1, totals.examples)
            _, loss, grads, squares = jax.tree.map(lambda x: x / count.astype(x.dtype), totals)
            grads = unflatten_like(updates, align_shapes(grads, updates, "The state", _REMEDY))
            given = extra_args | ({"value": loss} if "value" in extra_args else {})
            mean = squares if rotated is None else RotatedCurvature(squares, rotated)
            given["curvature"] = mean if sums_squares else curvature
            # Clipping that came before has hit single pieces, and is not known for their sum.
            given["unclipped"] = grads
            steps, inner_state = inner.update(grads, state.inner_state, params, **given)
            pieces, emptied = jax.tree.map(jnp.zeros_like, (state.pieces, totals))
            return steps, AccumulationState(pieces, emptied, inner_state)

        # The conditional reuses the trace that gives the types.
        traced = jax.jit(finish)
        step_types, state_types = traced.eval_shape()

        def wait() -> tuple[Tree, AccumulationState]:
            kept = AccumulationState(state.pieces + 1, totals, state.inner_state)
            leaves = map(_typed, jax.tree.leaves(kept), jax.tree.leaves(state_types))
            return jax.tree.map(zeros_of_type, step_types), unflatten_like(state_types, leaves)

        return lax.cond(state.pieces + 1 >= num_pieces, traced, wait)

    return optax.GradientTransformationExtraArgs(init, update)


def accumulates(opt_state: Tree) -> bool:
    """Whether any part of the state is that of `accumulate`."""

    def is_own(node: Any) -> bool:
        return isinstance(node, AccumulationState)

    return any(map(is_own, jax.tree.leaves(opt_state, is_own)))


def _added(totals: Totals, count: chex.Numeric, loss: Any, grads: Tree, squares: Tree) -> Totals:
    """`totals` with one more piece, whose means are given. A traced count below 0 gives NaN."""
    count = jnp.asarray(count, totals.examples.dtype)
    count = jnp.where(count >= 0, count, jnp.nan)

    def plus(total: jax.Array, mean: Any) -> jax.Array:
        return total + count.astype(total.dtype) * jnp.asarray(mean, total.dtype)

    def plus_tree(total: Tree, means: Tree, name: str) -> Tree:
        aligned = align_shapes(means, total, name, _REMEDY)
        return unflatten_like(total, map(plus, jax.tree.leaves(total), aligned))

    return Totals(
        totals.examples + count,
        plus(totals.losses, loss),
        plus_tree(totals.grads, grads, "updates"),
        None if squares is None else plus_tree(totals.squares, squares, "curvature"),
    )


def _typed(leaf: Any, kind: jax.ShapeDtypeStruct) -> jax.Array:
    """`leaf` with the type that an update would give it, as both branches must."""
    return cast_to_varying(jnp.asarray(leaf, kind.dtype), jax.typeof(kind).manual_axis_type.varying)
