import jax
import numpy as np

from benchmarks import signatures, training
from benchmarks.speed.measure import before_refresh


def test_the_step_that_is_timed_as_a_refresh_is_one():
    method, state, _ = signatures.train("rank16")
    batch = signatures.EXAMPLES.take(slice(signatures.PROTOCOL.batch_size))

    def moves_the_basis(state):
        after, _ = training._step(method, jax.tree.map(np.array, state), jax.random.key(0), batch)
        old, new = (jax.tree.leaves(method.posterior(s).basis) for s in (state, after))
        return not all(map(np.array_equal, old, new))

    assert not moves_the_basis(state)
    assert moves_the_basis(before_refresh("rank16", state))
