"""Each adapter's `fit` and `load`, on a network with BatchNorm and dropout."""

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import vogn_optax as vo


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.9)(nn.Dense(8)(x["features"]))
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(2, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        self.norm, self.drop = (
            nnx.BatchNorm(8, momentum=0.9, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
        )

    def __call__(self, x):
        return self.last(self.drop(nnx.relu(self.norm(self.first(x["features"])))))


class Equinox(eqx.Module):
    layers: list

    def __init__(self, key):
        first, last = jax.random.split(key)
        norm = eqx.nn.BatchNorm(8, "rows", momentum=0.9, mode="batch")
        self.layers = [eqx.nn.Linear(2, 8, key=first), norm, eqx.nn.Linear(8, 2, key=last)]

    def __call__(self, x, state, *, key):
        x, state = self.layers[1](self.layers[0](x["features"]), state)
        return self.layers[2](jax.nn.relu(x)), state


MODELS = {"linen": Linen(), "nnx": Nnx, "equinox": eqx.nn.make_with_state(Equinox)}
STATELESS = {
    "nnx": lambda rngs: nnx.Linear(2, 1, rngs=rngs),
    "equinox": lambda key: eqx.nn.Linear(2, 1, key=key),
}
OPTIONS = {"num_steps": 60, "num_members": 2, "optimizer": optax.adam(0.03), "num_samples": 4}


@pytest.mark.parametrize("framework", STATELESS)
def test_a_module_is_sampled_and_goes_on_from_its_folder(framework, tmp_path):
    x, adapter = np.random.default_rng(0).normal(size=(16, 2)), getattr(vo, framework)
    args = jax.random.key(0), STATELESS[framework], (x, x[:, 0] > 0)
    options = {"likelihood": vo.likelihoods.Bernoulli(), "progress": False}
    adapter.fit(*args, **options).save(tmp_path / "model")
    fitted = adapter.fit(*args, start=adapter.load(tmp_path / "model", args[1]), **options)
    assert (fitted.predict(np.array([[-2.0, 0], [2, 0]])).ravel().round() == np.arange(2)).all()


@pytest.mark.parametrize("framework", MODELS)
def test_a_module_is_fitted_with_its_statistics_and_loaded(framework, tmp_path):
    # Far from 0, so that the first running statistics would put all inputs in one class.
    x = 5 + np.random.default_rng(0).normal(size=(64, 2))
    y, adapter, model = (x[:, 0] > 5).astype(int), getattr(vo, framework), MODELS[framework]
    fitted = adapter.fit(
        jax.random.key(0),
        model,
        ({"features": x}, y),
        likelihood=vo.likelihoods.Categorical(),
        progress=False,
        **OPTIONS,
    )
    probabilities = fitted.predict({"features": x})
    assert np.mean(probabilities.argmax(1) == y) > 0.85
    one, other = (jax.tree.leaves(state) for state in fitted.states)
    assert any(not np.allclose(a, b, atol=0.1) for a, b in zip(one, other, strict=True))
    fitted.save(tmp_path / "model")
    exported = adapter.load(tmp_path / "model", model).export({"features": x})
    alone = exported.call({"features": np.float32(x[:1])})
    np.testing.assert_allclose(alone, probabilities[:1], atol=1e-5)
