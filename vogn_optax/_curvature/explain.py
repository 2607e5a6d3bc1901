"""Reports how `grad_moments` would treat each leaf."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from vogn_optax._curvature.engine import BatchGradient
from vogn_optax._curvature.inputs import Loss, batch_size, checked_bases
from vogn_optax._curvature.rewrite.reduction import Estimate
from vogn_optax._distributions.basis import Bases
from vogn_optax._util.checks import check_count
from vogn_optax._util.trees import Tree, by_path, check_real


class LeafPlan(NamedTuple):
    """How one leaf's moments are computed.

    Attributes:
        rule: The name of the rule.
        reason: Why it applies.
        memory: An estimate of the bytes that it holds at once, beside the result.
    """

    rule: str
    reason: str
    memory: int


class _Report(dict[str, LeafPlan]):
    """A dictionary that prints as a table."""

    def __repr__(self) -> str:
        rows = [("leaf", "rule", "memory", "why")]
        rows += [
            (path, p.rule, f"{p.memory / 2**20:.2f} MiB", p.reason) for path, p in self.items()
        ]
        leaf, rule, memory = (max(len(row[column]) for row in rows) for column in range(3))
        return "\n".join(f"{a:{leaf}}  {b:{rule}}  {c:>{memory}}  {d}" for a, b, c, d in rows)


def explain(
    loss_fn: Callable[..., Any],
    params: Tree,
    batch: Tree,
    *args: Any,
    has_aux: bool = False,
    has_rng: bool = False,
    chunk_size: int | None = None,
    basis: Bases | None = None,
) -> dict[str, LeafPlan]:
    """The rule that `grad_moments` picks for each leaf, why, and the memory it takes.

    Nothing is computed, so `params` and `batch` may hold `jax.ShapeDtypeStruct`s.

    Args:
        loss_fn: As for `grad_moments`.
        params: The parameters.
        batch: A batch of the size that one device will see.
        *args: Further arguments of the loss.
        has_aux: As for `grad_moments`.
        has_rng: As for `grad_moments`.
        chunk_size: As for `grad_moments`.
        basis: `q.basis` of a correlated posterior.

    Returns:
        A dictionary that prints as a table. It maps each leaf's path to a record with `rule`,
        `reason` and `memory`, an estimate in bytes. The wording of rules and reasons may change.

    Examples:
        >>> loss_fn = lambda params, x: jnp.tanh(x @ params["w"]).sum()
        >>> vo.explain(loss_fn, {"w": jnp.ones((512, 512))}, jnp.ones((64, 512)))
        leaf  rule             memory  why
        w     outer product  0.25 MiB  each example's gradient is one outer product
    """
    if chunk_size is not None:
        check_count("chunk_size", chunk_size, 1)
    check_real(params)
    size = batch_size(batch)
    loss = Loss(loss_fn, has_aux, has_rng)
    report = _Report()

    def trace(params: Tree, batch: Tree, basis: Bases | None) -> None:
        examples = loss.keyed_examples(params, batch, jax.random.key(0))
        shares = jnp.ones(size)
        _, plans = BatchGradient(loss.gradient(params, args), examples, shares, None).plan(
            checked_bases(basis, params), chunk_size
        )
        report.update(zip(map("/".join, by_path(params)), map(_summary, plans), strict=True))

    # Shapes alone, so that a mesh that the arrays live on plays no part.
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)),
        (params, batch, basis),
    )
    jax.eval_shape(trace, *shapes)
    return report


def _summary(estimates: list[Estimate]) -> LeafPlan:
    """One plan for a leaf that may be put together from several parts."""
    estimates = [estimate for estimate in estimates if estimate.rule != "shared"] or estimates
    rules = dict.fromkeys(estimate.rule for estimate in estimates)
    reasons = list(dict.fromkeys(estimate.reason for estimate in estimates))
    if any(estimate.remedy for estimate in estimates):
        reasons.append("far more costly than its gradient")
    return LeafPlan(" + ".join(rules), "; ".join(reasons), sum(e.memory for e in estimates))
