"""What earlier releases stored opens into a fresh template, and trains on as it did with them."""

import jax
import numpy as np
import pytest

import vogn_optax as vo
from tests.oracles import assert_identical
from tests.storage.sample_runs import FORMATS, FURTHER_STEPS, fields_named_value, from_file
from vogn_optax._storage.migrations import VERSION


@pytest.mark.parametrize(("version", "build"), [(v, b) for v in FORMATS for b in FORMATS[v]])
def test_a_sample_trains_on(samples, version, build):
    folder, run = samples / str(version) / build.__name__, build()
    with np.load(folder / "numbers.npz") as file:
        stored, later = file["stored"], file["later"]
    assert np.abs(later - stored).max() > 0.01

    step, restored = vo.checkpoint.restore(folder / "run", run.fresh, settings={"seed": 1})
    assert step == run.stored_steps
    states = {"checkpoint": restored}
    states |= {path.suffix: from_file(path, run) for path in folder.glob("state.*")}
    assert len(states) == 4
    for source, state in states.items():
        np.testing.assert_allclose(run.numbers(state), stored, 1e-5, err_msg=source)
        state = run.train(state, run.stored_steps, FURTHER_STEPS)
        np.testing.assert_allclose(run.numbers(state), later, 1e-4, 1e-6, err_msg=source)

    _, params, _ = run.parts(run.fresh)
    q, variables = vo.checkpoint.load_posterior(folder / "posterior", params)
    assert jax.tree.structure(q.mean) == jax.tree.structure(params)
    found = np.concatenate([np.ravel(x) for x in jax.tree.leaves((*q, variables))])
    size = sum(x.size for x in jax.tree.leaves(tuple(q)))
    np.testing.assert_allclose(found, np.delete(stored, np.s_[size : 2 * size]), 1e-5)


def test_a_field_named_value_comes_back_from_format_1_without_a_template(format_1):
    path, params = (
        format_1 / "fields_named_value" / "posterior",
        fields_named_value().fresh[0],
    )
    expected = vo.checkpoint.load_posterior(path, params)[0].stddev["mix"]._asdict()
    assert_identical(vo.checkpoint.load_posterior(path)[0].stddev["mix"], expected)


def test_every_format_has_a_sample():
    assert list(FORMATS) == list(range(1, VERSION + 1))
