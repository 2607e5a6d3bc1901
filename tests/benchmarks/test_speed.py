import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import costs, signatures, training
from benchmarks.models import Mlp
from benchmarks.studies.speed import count_kernels, estimate_ratio


def test_the_timed_steps_hold_a_refresh_and_are_not_those_of_the_start():
    method, state, _ = signatures.train("tracked muon")
    batch, weights = signatures.EXAMPLES.take(slice(16)), state.params
    state, found = costs.late(method, state, batch), []
    for key in training.keys(0, 65):
        found.append(method.compiled("posterior", state.replace(params=weights)))
        state = method.advance(key, state, batch)

    def changes(part):
        flat = [np.concatenate(jax.tree.leaves(getattr(q, part)), None) for q in found]
        return np.diff(flat, axis=0).any(1).sum()

    assert (changes("scale"), changes("basis")) == (2, 1)


def test_kernels_count_the_trips_of_a_loop_and_the_cheaper_branch():
    def count(fn):
        return count_kernels(jax.jit(fn).lower(jnp.eye(8)).compile().as_text())

    def loop(trips):
        return count(lambda x: jax.lax.fori_loop(0, trips, lambda _, y: y @ x, x))

    def branches(x):
        return jax.lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x @ x @ x @ x @ x @ x @ x @ x)

    assert count(lambda x: x @ x @ x @ x) == 3
    assert loop(30) - loop(20) == loop(20) - loop(10) >= 10
    assert count(branches) < 7


def test_both_kinds_of_estimate_run():
    assert 0 < estimate_ratio(costs.Workload(Mlp(10, ()), (4, 3))) < np.inf
