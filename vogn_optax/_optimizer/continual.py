"""Bayes' rule from one task to the next."""

import chex
import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Basis
from vogn_optax._distributions.correlated import as_cold, from_leaves
from vogn_optax._distributions.diagonal import Gaussian
from vogn_optax._distributions.precision import Precision, approximate_sum
from vogn_optax._distributions.priors import prior_leaves
from vogn_optax._distributions.protocol import Distribution, LeafGaussian
from vogn_optax._optimizer.leaves import Leaf, Run, Settings
from vogn_optax._optimizer.posterior import check_progress
from vogn_optax._optimizer.task_priors import with_task_prior
from vogn_optax._optimizer.tracked_state import TrackedState
from vogn_optax._optimizer.tree import find_states, map_runs, match_leaves
from vogn_optax._optimizer.width import LEAST_COLDNESS
from vogn_optax._util.checks import check_number
from vogn_optax._util.devices import compiler_sharded
from vogn_optax._util.trees import Tree, is_traced, present_values, unboxed, wide_zeros


def with_prior(
    opt_state: Tree, prior: Distribution | None, *, data_size: chex.Numeric | None = None
) -> Tree:
    """The optimizer state with a Gaussian prior for each weight, in place of N(0, 1/δ).

    To start a task, pass a fresh `tx.init(params)`: this function leaves the momentum, the
    curvature and the schedules' counts as they are. Every state that it returns has the same
    structure, so a compiled step serves all of them.

    Args:
        opt_state: Any optax state with VOGN in it.
        prior: A Gaussian over the parameters, such as `next_prior` gives. One number may stand for
            a leaf or a subtree. None in place of a leaf, a subtree or the whole prior keeps the
            optimizer's own prior there, as a new head needs. Leaves that VOGN does not sample get
            no prior. A correlated prior keeps as many directions as the optimizer's `rank`.
        data_size: The number of examples in this task, if not the optimizer's own `data_size`.

    Returns:
        A state that shares no memory with `prior`.

    Raises:
        ValueError: If the prior does not fit the parameters, or a sampled leaf's mean is not finite
            or its stddev not positive and finite. Under `jit` values cannot be checked, and a bad
            one turns its weight to NaN at the next step.

    Examples:
        >>> params = {"body": jnp.ones(2), "head": jnp.ones(1)}
        >>> tx = vo.vogn(1e-3, data_size=100, prior_precision=4)
        >>> pretrained = vo.Gaussian({"body": params["body"], "head": None}, stddev=0.25)
        >>> p = vo.prior(vo.with_prior(tx.init(params), pretrained), params)
        >>> print(p.mean["body"], p.stddev["body"].round(3), p.mean["head"], p.stddev["head"])
        [1. 1.] [0.25 0.25] [0.] [0.5]
    """
    if data_size is not None:
        check_number("data_size", data_size, positive=True)

    given = Gaussian(None, None) if prior is None else prior

    def replace(run: Run, params: Tree) -> Run:
        return with_task_prior(run, prior_leaves(given, params), data_size)

    find_states(opt_state)
    return map_runs(replace, opt_state)


def next_prior(
    opt_state: Tree, params: Tree, *, evidence_weight: chex.Numeric = 1.0
) -> Distribution:
    """All that has been learnt so far, to hand to `with_prior` or `merge`.

    Its precision is the prior's plus ρN·s, where s counts only what came from the data. That of
    `posterior` also holds the damping, the remains of a scalar `initial_curvature` and a factor τ
    on the prior, and each of those would compound from task to task.

    Args:
        opt_state: Any optax state with VOGN in it, at the end of a task.
        params: The parameters that belong to this state.
        evidence_weight: A factor on this task's ρN·s, like EWC's λ. 1 is Bayes' rule. A diagonal
            understates the harm when weights move together, so a network forgets less above 1.

    Returns:
        A Gaussian of the posterior's kind and rank, however many tasks it holds. The stddev is 0
        for leaves that VOGN does not sample.

    Examples:
        >>> params = jnp.zeros(1)
        >>> tx = vo.vogn(1e-3, data_size=12, prior_precision=4, damping=5, curvature_rate=0.5)
        >>> _, opt_state = tx.update(params, tx.init(params), params, curvature=jnp.ones(1))
        >>> print(vo.next_prior(opt_state, params).stddev.round(3))  # 1 / √(4 + 12 × 1)
        [0.25]
    """
    check_number("evidence_weight", evidence_weight)
    check_progress(opt_state)
    leaves = [
        LeafGaussian(param, wide_zeros(param))
        if leaf is None
        else LeafGaussian(param, *_learnt(*leaf, evidence_weight))
        for leaf, param in zip(
            match_leaves(opt_state, params), jax.tree.leaves(present_values(params)), strict=True
        )
    ]
    q = from_leaves(params, leaves)
    tracked = [unboxed(x.coldness) for x in find_states(opt_state) if isinstance(x, TrackedState)]
    return as_cold(q) if any(not is_traced(x) and x >= LEAST_COLDNESS for x in tracked) else q


@jax.jit
def _learnt(
    leaf: Leaf, settings: Settings, evidence_weight: chex.Numeric
) -> tuple[jax.Array, Basis | None]:
    """The scale and the basis of the prior times the task's evidence."""
    weight, prior = jnp.asarray(evidence_weight, leaf.curvature.dtype), leaf.prior(settings)
    evidence = Precision(weight * leaf.typed(settings).size * leaf.evidence(settings), leaf.basis)
    if prior.precision.basis is None:
        total = Precision(prior.along_basis + evidence.diagonal, leaf.basis)
    else:
        # The posterior's basis follows this task alone, and would blur the earlier ones.
        total = compiler_sharded(approximate_sum, evidence)([prior.precision, evidence])
    return jnp.where(leaf.sampled, jax.lax.rsqrt(total.diagonal), 0), total.basis
