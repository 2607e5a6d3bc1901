"""What other transformations in a chain do to VOGN is made right, or else refused."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from vogn_optax._util.trees import Path, Tree, by_path, describe, widen


def kept_share(grad: Tree, unclipped: Tree) -> Any:
    """The square of the factor by which clipping has shortened ĝ.

    ĥ is not clipped with it, so one outlier would fill s. Its batch counts for this much instead.
    """
    raw = by_path(unclipped)
    pairs = [(x, raw[path]) for path, x in by_path(grad).items() if path in raw]
    if all(x is y for x, y in pairs):
        return 1
    after, before = (sum(jnp.sum(widen(x) ** 2) for x in side) for side in zip(*pairs, strict=True))
    return jnp.where(after < before, after / before, 1)


def check_pipeline(
    tx: optax.GradientTransformationExtraArgs,
    opt_state: Tree,
    params: Tree,
    paths: list[Path],
    may_freeze: bool,
) -> None:
    """Raises if `tx` decays or freezes the leaves at `paths` behind VOGN's back."""

    def bypassed(grad: Tree, opt_state: Tree, params: Tree) -> dict[Path, jax.Array]:
        keywords = {"curvature": grad, "value": jnp.ones(()), "pass_through": True}
        return by_path(tx.update(grad, opt_state, params, **keywords)[0])

    try:
        # Most pipelines run without the parameters, and so cannot decay them.
        jax.eval_shape(lambda: bypassed(params, opt_state, None))
        if not may_freeze:
            return
    except ValueError:
        pass

    def filled(tree: Tree, value: int, count: int = 0) -> Tree:
        def fill(x: Any) -> jax.Array:
            dtype = jnp.result_type(x)
            if jnp.issubdtype(dtype, jax.dtypes.prng_key):
                return jax.random.key(0)
            return jnp.full(jnp.shape(x), count if dtype.kind == "i" else value, dtype)

        return jax.tree.map(fill, tree)

    def findings() -> list[tuple[jax.Array, jax.Array]]:
        # At a count of 1, a learning rate that warms up from 0 is above it.
        small, large, moved = (
            bypassed(filled(params, grad), filled(opt_state, 0, count=1), filled(params, size))
            for grad, size in ((0, 1), (0, 2), (1, 1))
        )
        return [(jnp.any(jnp.abs(small[p] - large[p]) > 0), jnp.any(moved[p] != 0)) for p in paths]

    with jax.core.eval_context():
        found = jax.device_get(jax.jit(findings)())
    for path, (is_decayed, is_moved) in zip(paths, found, strict=True):
        if is_decayed:
            raise ValueError(
                f"The optimizer adds a weight decay to VOGN's step at the leaf {describe(path)}. "
                "VOGN's prior is its decay, and more would move μ without σ. Remove "
                "optax.add_decayed_weights, or keep it in an optimizer of your own and wrap that "
                "in vogn_optax.track_posterior."
            )
        if not is_moved and any(moved for _, moved in found):
            raise ValueError(
                f"The optimizer freezes the leaf {describe(path)}, which VOGN would still sample. "
                "Freeze it with optax.selective_transform(tx, freeze_mask=mask) instead."
            )
