"""What earlier releases stored opens into a fresh template, and trains on as it did with them."""

import jax
import numpy as np
import pytest

import vogn_optax as vo
from tests.storage.sample_runs import FURTHER_STEPS, RUNS, STORED_STEPS, from_file

KNOWN_FAULTS = {
    "fields_named_value": "format 1 dropped the name from the stored path",
}


@pytest.mark.parametrize("name", RUNS)
def test_format_1(format_1, name, request):
    if name in KNOWN_FAULTS:
        request.applymarker(pytest.mark.xfail(reason=KNOWN_FAULTS[name]))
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
