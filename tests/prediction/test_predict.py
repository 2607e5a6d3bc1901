"""`predict` against a Python loop over draws."""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import vogn_optax as vo
from tests.dense import random_gaussian
from tests.oracles import assert_close, normal

KEY = jax.random.key(0)
X = normal(0, 8, 3)
Q = vo.Gaussian({"w": normal(1, 3, 4)}, {"w": jnp.full((3, 4), 0.5)})


def network(params, x, gain=3.0):
    return gain * jnp.tanh(x @ params["w"])


def draws(q, indices):
    return np.stack([vo.sample(jax.random.fold_in(KEY, index), q)["w"] for index in indices])


def reduced(outputs, average):
    log_probs = np.log(special.softmax(outputs, -1).mean(0))
    return {None: outputs, "outputs": outputs.mean(0), "softmax": log_probs}[average]


@pytest.mark.parametrize(("average", "batch_size"), [(None, 3), ("softmax", 5), ("outputs", 9)])
def test_an_ensemble_in_batches(average, batch_size):
    other = random_gaussian(0, {"w": (3, 4)}, 2)
    weights = np.concatenate([draws(Q, range(3)), draws(other, range(3, 6))])
    predict = vo.predict(network, 3, batch_size=batch_size, average=average)
    expected = reduced(2 * np.tanh(np.asarray(X) @ weights), average)
    assert_close(predict(KEY, [Q, other], X, gain=jnp.array(2.0)), expected)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("average", ["softmax", "outputs"])
def test_the_average_on_a_mesh(average):
    options = {"mesh": jax.make_mesh((2, 2), ("data", "sample")), "sample_axis": "sample"}
    predict = vo.predict(network, 4, batch_size=3, average=average, **options)
    expected = reduced(2 * np.tanh(np.asarray(X) @ draws(Q, range(4))), average)
    assert_close(predict(KEY, Q, X, gain=jnp.array(2.0)), expected)


def test_the_linearised_network_is_its_tangent_at_the_mean():
    predict = vo.predict(lambda p, x: (network(p, x), x.argmax(1)), 3, linearize=True)
    at_mean = np.tanh(X @ Q.mean["w"])
    first, second = draws(Q, range(2)) - Q.mean["w"][None]
    expected = 3 * (at_mean + (1 - at_mean**2) * (X @ np.stack([first, -first, second])))
    assert_close(predict(KEY, Q, X), (expected, np.stack([X.argmax(1)] * 3)))


@pytest.mark.parametrize(
    ("likelihood", "mean"),
    [
        (vo.likelihoods.Categorical(), lambda z: special.softmax(z / 2, -1)),
        (vo.likelihoods.Bernoulli(), lambda z: special.expit(z / 2)),
        (vo.likelihoods.Poisson(), np.exp),
    ],
)
def test_the_mean_under_a_likelihood(likelihood, mean):
    predict = vo.predict(network, 3, likelihood=likelihood, level=2.0, average="mean")
    expected = mean(3 * np.tanh(np.asarray(X) @ draws(Q, range(3)))).mean(0)
    assert_close(predict(KEY, Q, X), expected)


def test_a_linearised_noise_stays_positive_and_a_log_variance_stays_linear():
    q = vo.Gaussian(
        {"w": jnp.ones(()), "frozen": jnp.int8(2)}, {"w": jnp.array(3.0), "frozen": 0.0}
    )

    def second(link):
        predict = vo.predict(
            lambda p, x: (x, link(p["w"] * p["frozen"] + 0 * x)), 4, linearize=True
        )
        return predict(KEY, q, X)[1]

    log_noise = second(lambda z: z)
    assert log_noise.min() < 0
    np.testing.assert_allclose(log_noise.mean(0), 2, 1e-5)
    np.testing.assert_allclose(second(lambda z: 3 * jnp.exp(z)), 3 * np.exp(log_noise), 1e-4)


@pytest.mark.parametrize(
    ("model", "linearize"),
    [
        (lambda w, x: x * w.astype(float), False),
        (lambda w, x: x.astype(w.dtype) * w, True),
        # These two cannot use float32 weights: one refuses them, and one rounds them.
        (lambda w, x: jax.lax.mul(x.astype(jnp.bfloat16), w), False),
        (lambda w, x: w.astype(jnp.bfloat16), False),
    ],
)
def test_draws_of_bfloat16_weights_keep_their_spread(model, linearize):
    q = vo.Gaussian(jnp.full(20_000, 1.5, jnp.bfloat16), jnp.full(20_000, 1e-3))
    outputs = vo.predict(model, 2, linearize=linearize)(KEY, q, jnp.ones(20_000))
    np.testing.assert_allclose(np.asarray(outputs, float).std(), 1e-3, 0.1)


GAIN = 1.0


def test_it_answers_for_what_the_model_reads_now(monkeypatch):
    class Model:
        shift = 0.0

        def __call__(self, params, batch):
            return GAIN * batch["x"] + self.shift + table[0] + settings.inner[0]["array"]

    table, settings = np.zeros(1), types.SimpleNamespace(inner=[{"array": jnp.zeros(())}], calls=0)
    model, batch = Model(), collections.UserDict(x=np.ones(1))
    predict = vo.predict(model, 0)
    for expected, change in [
        (1, lambda: None),
        (2, lambda: monkeypatch.setitem(globals(), "GAIN", 2.0)),
        (3, lambda: setattr(Model, "shift", 1.0)),
        (4, lambda: table.fill(1)),
        (5, lambda: settings.inner[0].update(array=jnp.ones(()))),
        (7, lambda: batch.update(x=np.full(1, 2.0))),
    ]:
        change()
        assert predict(KEY, Q, batch) == expected
    compilations, settings.calls = [], 1
    monkeypatch.setattr("jax._src.compiler.compile_or_get_cached", compilations.append)
    assert predict(KEY, Q, batch) == 7
    assert not compilations


def test_it_compiles_once_and_flags_stay_python_values(compilations):
    def apply_fn(params, x, mode, *, train):
        traces.append((mode, train))
        return network(params, x)

    traces, predict = [], vo.predict(apply_fn, 2, batch_size=3, average="outputs")
    predict(KEY, [Q, Q], X, "eval", train=False)
    compilations.clear()
    predict(KEY, [Q, Q], np.asarray(X) + 1, "eval", train=False)
    assert not compilations
    predict(KEY, [Q, Q], X, "eval", train=True)
    assert set(traces) == {("eval", False), ("eval", True)}


@pytest.mark.parametrize("batch_size", [None, 1000])
def test_the_average_of_a_hundred_million_logits_fits_in_two_gibibytes(batch_size):
    weights, x = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(64, 1000), (100_000, 64)])
    predict = vo.predict(lambda w, x: x @ w, 100, batch_size=batch_size, average="softmax")
    used = jax.jit(predict).lower(KEY, vo.Gaussian(weights, weights), x).compile().memory_analysis()
    total = used.temp_size_in_bytes + used.output_size_in_bytes + used.argument_size_in_bytes
    assert total < 2 * 2**30
    # In batches, the sum is the only array of the outputs' size.
    assert batch_size is None or total < 1.2 * used.output_size_in_bytes


@pytest.mark.parametrize(
    ("apply_fn", "options", "arguments", "message"),
    [
        (network, {"average": True}, (Q, X), "average must be"),
        (network, {"batch_size": 0}, (Q, X), "batch_size must be 1 or more"),
        (network, {"batch_size": 2}, (Q, X, X[0]), "by keyword"),
        (network, {}, ([Q, Q.mean], X), "must be a Gaussian"),
        (network, {}, ([], X), "must be a Gaussian"),
        (lambda p, x: x.sum(), {"batch_size": 2}, (Q, X), "a row for each input"),
        (lambda p, x: x[:, :1], {"average": "softmax"}, (Q, X), "two classes or more"),
        (lambda p, x: jax.nn.softmax(x @ p["w"]), {"average": "softmax"}, (Q, X), "probabilities"),
        (network, {"average": "mean"}, (Q, X), "likelihood must be"),
        (network, {"level": 2.0}, (Q, X), "likelihood must be"),
    ],
)
def test_bad_input_is_explained(apply_fn, options, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        vo.predict(apply_fn, 2, **options)(KEY, *arguments)
