"""A classifier's chains each leave out a fold of the data, which shows if they doubt too much.

Where classes are easier to separate than the prior expects, Bayes' own draws disagree on inputs
that their mean gets right. The examples that a chain has not seen show how far to narrow them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._data.examples import Examples
from vogn_optax._fit.problem import Problem
from vogn_optax._prediction.draws import Draws, outputs_of
from vogn_optax._prediction.softening import Softening, soften
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import take

# With fewer examples no gain would be clear, and with fewer members a fold would be missed.
_LEAST_EXAMPLES, _LEAST_MEMBERS = 64, 4
# The last keeps enough doubt to explore by.
_WIDTHS = np.geomspace(1, 0.25, 9)


def deal(size: int, length: int, members: int) -> np.ndarray:
    """For each member the rows that it leaves out, padded with -1 to serve `length` examples.

    Rows keep their member as the data grow, so a chain that goes on has never seen them.
    """
    turns = np.random.default_rng(0).random((-(-length // members), members)).argsort(1)
    rows = turns.T + members * np.arange(len(turns))
    is_enough = size >= _LEAST_EXAMPLES and members >= _LEAST_MEMBERS
    return np.where(is_enough & (rows < size), rows, -1).astype(np.int32)


@jit_arrays
def held_out_width(problem: Problem, draws: Draws, data: Examples, folds: jax.Array) -> jax.Array:
    """The width whose gain on the folds is clearest of its error. Members take turns in `draws`."""
    likelihood, widths = problem.likelihood, jnp.asarray(_WIDTHS)

    def gains(own: tuple[jax.Array, jax.Array]) -> jax.Array:
        (x, y, mask, weights), chain = take(data, own[0]), draws.take(own[1])
        logits = outputs_of(problem.network.evaluate, likelihood, problem.scaling, chain, x)

        def score(width: jax.Array) -> jax.Array:
            each = jax.vmap(likelihood.log_prob, (0, None, None))(
                soften(logits, Softening(width=width), likelihood), y, mask
            )
            return weights * jax.nn.logsumexp(each, 0).reshape(len(y), -1).sum(1)

        scores = jax.lax.map(score, widths)
        return jnp.where(own[0] >= 0, scores - scores[0], 0)

    turns = jnp.arange(len(draws.member)).reshape(-1, len(folds)).T
    found = jax.lax.map(gains, (folds, turns))
    return widths[jnp.argmax(found.sum((0, 2)) - jnp.sqrt(jnp.sum(found**2, (0, 2))))]
