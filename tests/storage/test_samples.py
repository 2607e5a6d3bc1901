"""What earlier releases stored opens into a fresh template, and trains on as it did with them."""

import pickle
import shutil

import equinox as eqx
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical
from tests.storage import sample_fits, sample_fits_3
from tests.storage.sample_runs import (
    ARCHIVES,
    ARCHIVES_WITH_FITS,
    FURTHER_STEPS,
    equinox_regressor,
    fields_named_value,
    from_file,
    has_equinox_module,
    plain_prior_under_a_rank,
)
from vogn_optax._distributions.correlated import is_calibrated
from vogn_optax._storage.migrations import VERSION


@pytest.mark.parametrize(("name", "build"), [(n, b) for n in ARCHIVES for b in ARCHIVES[n]])
def test_a_sample_trains_on(samples, name, build):
    folder, run = samples / name / build.__name__, build()
    with np.load(folder / "numbers.npz") as file:
        stored, later = file["stored"], file["later"]
    assert np.abs(later - stored).max() > 0.01
    _, params, _ = run.parts(run.fresh)
    size = sum(x.size for x in jax.tree.leaves(params))

    step, restored = vo.checkpoint.restore(folder / "run", run.fresh, settings={"seed": 1})
    assert step == run.stored_steps
    states = {"checkpoint": restored}
    states |= {path.suffix: from_file(path, run) for path in folder.glob("state.*")}
    assert len(states) == 4 - has_equinox_module(run.fresh)
    for source, state in states.items():
        np.testing.assert_allclose(run.numbers(state), stored, 1e-5, err_msg=source)
        found = run.numbers(run.train(state, run.stored_steps, FURTHER_STEPS))
        if not run.has_fixed_steps and source == "checkpoint":
            assert_goes_on_sanely(found, stored, size)
            later = found
        np.testing.assert_allclose(found, later, 1e-4, 1e-6, equal_nan=False, err_msg=source)

    q, variables = vo.checkpoint.load_posterior(folder / "posterior", params)
    assert jax.tree.structure(q.mean) == jax.tree.structure(params)
    pickled = [pickle.loads(path.read_bytes()) for path in folder.glob("posterior.pickle")]
    for opened in (q, *pickled):
        found = [np.ravel(x).astype(float) for x in jax.tree.leaves((*opened, variables))]
        expected = np.delete(stored, np.s_[2 * size : 4 * size])
        np.testing.assert_allclose(np.concatenate(found), expected, 1e-5)


@pytest.mark.parametrize("name", sample_fits.FITS)
@pytest.mark.parametrize("archive", ARCHIVES_WITH_FITS)
def test_a_fitted_model_answers_as_it_did(samples, archive, name):
    path = samples / archive / "fitted" / name
    fitted = vo.load(path, sample_fits.apply_fn)
    assert (fitted.likelihood, fitted.settings) == (sample_fits.FITS[name][0], {"seed": 1})
    with np.load(path.with_suffix(".npz")) as recorded:
        assert_close(sample_fits.answers(name, fitted), dict(recorded), 1e-4)
    with pytest.raises(ValueError, match="more than one posterior"):
        vo.checkpoint.load_posterior(path)


@pytest.mark.parametrize("name", sample_fits_3.FITS)
def test_every_other_kind_of_fitted_model_answers_as_it_did(samples, name):
    path = samples / "3_fits" / name
    with np.load(path.with_suffix(".npz")) as recorded:
        found = sample_fits_3.answers(name, sample_fits_3.load(name, path))
        assert_close(found, dict(recorded), 1e-4)


def test_a_fit_that_was_under_way_goes_on(samples, tmp_path):
    shutil.copytree(samples / "3_fits" / "run", tmp_path / "run")
    fitted = sample_fits_3.checkpointed_fit(tmp_path / "run")
    means = np.array([q.mean["head"] for q in fitted.posteriors])
    assert_close(means, np.load(samples / "3_fits" / "run.npy"), 1e-3)


@pytest.mark.parametrize("archive", ARCHIVES_WITH_FITS)
def test_stored_chains_go_on(samples, archive):
    start = vo.load(samples / archive / "fitted" / "chains", sample_fits.apply_fn)
    fitted = sample_fits.fit("chains", start=start, num_steps=8)
    # So few steps from a fresh start would leave it at chance.
    assert sample_fits.answers("chains", fitted)["log_prob"].mean() > -0.5


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", ["laplace", "merged", "calibrated"])
def test_a_posterior_from_no_optimizer_opens_as_what_it_was(samples, name, rank):
    path = samples / "3_more" / "posteriors" / f"{name}_rank_{rank}"
    q, _ = vo.checkpoint.load_posterior(path)
    assert (bool(q.basis), is_calibrated(q)) == (rank > 0, name == "calibrated")
    assert_close(np.stack([q.mean["w"], q.stddev["w"]]), np.load(path.with_suffix(".npy")))
    blank = jax.tree.map(np.zeros_like, q)
    others = [
        pickle.loads(path.with_suffix(".pickle").read_bytes()),
        eqx.tree_deserialise_leaves(path.with_suffix(".eqx"), blank),
    ]
    if not rank:
        others.append(serialization.from_bytes(blank, path.with_suffix(".msgpack").read_bytes()))
    for other in others:
        assert type(other) is type(q)
        assert_identical(other, q)


@pytest.mark.parametrize("source", ["run", "state.eqx", "state.pickle"])
def test_empty_arrays_of_format_2_become_zeros(samples, tmp_path, source):
    folder, run = samples / "2_more" / "plain_prior_under_a_rank", plain_prior_under_a_rank()
    old = from_file(folder / "state.pickle", run)
    if source == "state.pickle":
        # Such a state keeps its shapes, and may be saved again and be a template.
        vo.checkpoint.save(tmp_path / "run", 1, old)
        assert_identical(vo.checkpoint.restore(tmp_path / "run", old)[1], old)
        folder, source = tmp_path, "run"
    if source == "run":
        found = vo.checkpoint.restore(folder / source, run.fresh)[1]
    else:
        found = from_file(folder / source, run)
    assert sum(not x.size for x in jax.tree.leaves(old)) == 6
    filled = jax.tree.map(lambda x: x if x.size else np.zeros((len(x), 1, 1), x.dtype), old)
    assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, filled)
    assert_identical(found, filled)


def test_orbax_saves_states_and_posteriors_that_have_an_axis_of_length_1(samples, tmp_path):
    folder, run = samples / "2_more" / "equinox_regressor", equinox_regressor()
    params, opt_state = run.fresh
    loaded, _ = vo.checkpoint.load_posterior(folder / "posterior", params)
    pickled = pickle.loads((folder / "posterior.pickle").read_bytes())

    def derived():
        state = vo.with_prior(opt_state, pickled)
        prior = vo.prior(opt_state, params)
        merged = vo.merge([pickled, loaded], prior)
        return state, vo.posterior(state, params), vo.next_prior(state, params), merged

    assert all(x.size for x in jax.tree.leaves(jax.eval_shape(derived)))
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.save(1, args=ocp.args.StandardSave((opt_state, loaded)))


def assert_goes_on_sanely(found, stored, size):
    """The weights, which are of order 1, move a little. Each σ keeps its order of magnitude."""
    (mean, stddev), (old_mean, old_stddev) = (x[: 2 * size].reshape(2, -1) for x in (found, stored))
    assert 0 < np.abs(mean - old_mean).max() < 1
    assert np.all((old_stddev / 5 <= stddev) & (stddev <= old_stddev * 5))


def test_a_field_named_value_comes_back_from_format_1_without_a_template(format_1):
    path, params = (
        format_1 / "fields_named_value" / "posterior",
        fields_named_value().fresh[0],
    )
    expected = vo.checkpoint.load_posterior(path, params)[0].stddev["mix"]._asdict()
    assert_identical(vo.checkpoint.load_posterior(path)[0].stddev["mix"], expected)


def test_every_format_has_a_sample():
    assert {int(name.split("_")[0]) for name in ARCHIVES} == set(range(1, VERSION + 1))
