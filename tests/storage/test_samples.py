"""What earlier releases stored opens into a fresh template, and trains on as it did with them."""

import jax
import numpy as np
import pytest

import vogn_optax as vo
from tests.oracles import assert_identical
from tests.storage.sample_runs import FURTHER_STEPS, RUNS, STORED_STEPS, from_file


@pytest.mark.parametrize("name", RUNS)
def test_format_1(format_1, name):
    folder, run = format_1 / name, RUNS[name]()
    with np.load(folder / "numbers.npz") as file:
        stored, later = file["stored"], file["later"]
    assert np.abs(later - stored).max() > 0.01

    step, restored = vo.checkpoint.restore(folder / "run", run.fresh, settings={"seed": 1})
    assert step == STORED_STEPS
    states = {"checkpoint": restored}
    states |= {path.suffix: from_file(path, run) for path in folder.glob("state.*")}
    assert len(states) == 4
    for source, state in states.items():
        np.testing.assert_allclose(run.numbers(state), stored, 1e-5, err_msg=source)
        state = run.train(state, STORED_STEPS, FURTHER_STEPS)
        np.testing.assert_allclose(run.numbers(state), later, 1e-4, 1e-6, err_msg=source)

    _, params, _ = run.parts(run.fresh)
    q, variables = vo.checkpoint.load_posterior(folder / "posterior", params)
    assert jax.tree.structure(q.mean) == jax.tree.structure(params)
    found = np.concatenate([np.ravel(x) for x in jax.tree.leaves((q, variables))])
    size = sum(x.size for x in jax.tree.leaves(q))
    np.testing.assert_allclose(found, np.delete(stored, np.s_[size : 2 * size]), 1e-5)


def test_a_field_named_value_comes_back_from_format_1_without_a_template(format_1):
    path, params = (
        format_1 / "fields_named_value" / "posterior",
        RUNS["fields_named_value"]().fresh[0],
    )
    expected = vo.checkpoint.load_posterior(path, params)[0].stddev["mix"]._asdict()
    assert_identical(vo.checkpoint.load_posterior(path)[0].stddev["mix"], expected)
