"""Unmodified linen and NNX models, against their ordinary batched training step."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical, normal

KEY = jax.random.key(0)
BATCH = normal(0, 16, 5, 2) + 1, np.arange(16) % 3
# With no noise, prior or momentum, one step leaves ĝ and ĥ in the state.
RECORDER = vo.vogn(0.0, 16, curvature_rate=1, deterministic=True)


class Linen(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, x):
        x = nn.remat(nn.BatchNorm)(False, momentum=0.9, name="norm")(nn.Conv(4, (3,))(x))
        x = nn.Dropout(self.rate, deterministic=False)(jnp.tanh(x))
        return nn.Dense(3)(nn.LayerNorm()(x).mean(1))


class Nnx(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.conv, self.norm = (
            nnx.Conv(2, 4, (3,), rngs=rngs),
            nnx.BatchNorm(4, momentum=0.9, rngs=rngs),
        )
        self.dropout, self.head = nnx.Dropout(rate, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(jnp.tanh(self.norm(self.conv(x)))).mean(1))


def loss_fn(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


def linen_state(model, tx=RECORDER, example=BATCH[0]):
    variables = jax.jit(model.init)(KEY, example)
    params = variables.pop("params")
    return vo.linen.TrainState.create(
        apply_fn=model.apply, params=params, variables=variables, tx=tx
    )


@jax.jit
def batched(state, batch):
    """The gradient and the running statistics of an ordinary linen step."""

    def loss(params):
        logits, variables = state.apply_fn(
            {"params": params, **state.variables}, batch[0], mutable=["batch_stats"]
        )
        return loss_fn(lambda _: logits, batch), variables

    return jax.grad(loss, has_aux=True)(state.params)


def take(rows):
    return jax.tree.map(lambda x: x[rows], BATCH)


def test_padding_and_bad_batches_leave_statistics_alone():
    state, step = linen_state(Linen()), vo.linen.make_train_step(loss_fn)
    spoilt = BATCH[0].at[11:].set(np.nan), BATCH[1]
    new, _ = step(KEY, state, spoilt, weights=1.0 * (np.arange(16) < 11))
    assert_close((new.opt_state[0].momentum, new.variables), batched(state, take(slice(11))))
    for weights in (np.ones(16), np.zeros(16)):
        assert_identical(step(KEY, state, spoilt, weights=weights)[0].variables, state.variables)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("sync", [False, True])
def test_batch_norm_per_device_or_synchronised(sync):
    state, mesh = linen_state(Linen()), jax.make_mesh((4, 2), ("data", "sample"))
    step = vo.linen.make_train_step(loss_fn, mesh=mesh, sample_axis="sample", sync_batch_norm=sync)
    new, _ = step(KEY, state, BATCH)
    parts = [batched(state, take(rows)) for rows in np.arange(16).reshape(1 if sync else 4, -1)]
    expected = jax.tree.map(lambda *xs: np.mean(xs, 0), *parts)
    assert_close((new.opt_state[0].momentum, new.variables), expected, 1e-4)


def test_both_learn_with_batch_norm_dropout_and_the_mask():
    batch = BATCH[0] + 2 * np.eye(3, 2, dtype=np.float32)[BATCH[1]][:, None], BATCH[1]
    model, module = Nnx(0.1), Linen(0.1)
    masks = (
        vo.nnx.batch_norm_mask(model),
        vo.linen.batch_norm_mask(jax.eval_shape(module.init, KEY, batch[0])),
    )
    nnx_tx, linen_tx = (vo.vogn(2e-3, 16_000, deterministic=mask) for mask in masks)
    optimizer, state = nnx.Optimizer(model, nnx_tx, wrt=nnx.Param), linen_state(module, linen_tx)
    nnx_step, linen_step = vo.nnx.make_train_step(loss_fn), vo.linen.make_train_step(loss_fn)
    for key in jax.random.split(KEY, 80):
        nnx_loss = nnx_step(key, model, optimizer, batch)
        state, linen_loss = linen_step(key, state, batch)
    assert max(nnx_loss, linen_loss) < 0.2
    for q in (
        vo.posterior(optimizer.opt_state, nnx.state(model, nnx.Param)),
        vo.posterior(state.opt_state, state.params),
    ):
        assert {name for name in q.stddev if not optax.tree.sum(q.stddev[name])} == {"norm"}


def test_per_example_serves_a_loop_of_ones_own():
    state = linen_state(Linen())

    def batched_loss(params, batch, variables):
        logits, variables = state.apply_fn({"params": params, **variables}, batch[0], mutable=True)
        return loss_fn(lambda _: logits, batch), {"batch_stats": variables["batch_stats"]}

    moments_fn = vo.grad_moments(vo.linen.per_example(batched_loss), has_aux=True)
    m = jax.jit(moments_fn)(state.params, BATCH, state.variables)
    assert_close((m.grad, m.aux), batched(state, BATCH))


def test_masked_batch_norm_is_refused():
    def masked(model, x):
        return model(x, mask=x > 0).mean()

    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="weights= instead"):
        vo.nnx.make_train_step(masked)(
            KEY, model, nnx.Optimizer(model, RECORDER, wrt=nnx.Param), BATCH[0]
        )
    with pytest.raises(ValueError, match="weights= instead"):
        vo.linen.make_train_step(masked)(KEY, linen_state(nn.BatchNorm(False)), BATCH[0])


def test_the_nnx_mnist_example_keeps_its_logits_metrics_and_streams():
    class Net(nnx.Module):
        def __init__(self):
            self.dense, self.dropout = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)

        def __call__(self, x, rngs):
            return self.dense(x[:, 0]) + 1e-9 * self.dropout(x[:, 0, :1], rngs=rngs)

    def with_logits(model, batch, rngs, inside):
        logits = model(batch[0], rngs)
        loss = loss_fn(lambda _: logits, batch)
        inside.update(loss=loss, logits=logits, labels=batch[1])
        return loss, logits

    model, rngs = Net(), nnx.Rngs(1)
    optimizer, expected = nnx.Optimizer(model, RECORDER, wrt=nnx.Param), model(BATCH[0], rngs)
    outside, inside = (
        nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))
        for _ in range(2)
    )
    step = vo.nnx.make_train_step(with_logits, has_aux=True, batched_aux=True)
    loss, logits = step(rngs(), model, optimizer, BATCH, rngs, inside)
    outside.update(loss=loss, logits=logits, labels=BATCH[1])
    assert_close(logits, expected)
    wanted = {"accuracy": np.mean(expected.argmax(1) == BATCH[1]), "loss": loss}
    assert_close([outside.compute(), inside.compute()], [wanted, wanted])
    with pytest.warns(UserWarning, match="batched_aux=True"):
        averaging = vo.nnx.make_train_step(with_logits, has_aux=True)
        averaging.lower(KEY, model, optimizer, BATCH, rngs, inside)


def test_other_kinds_of_state_and_optimizer_are_explained():
    state = train_state.TrainState.create(apply_fn=None, params={}, tx=optax.sgd(1))
    with pytest.raises(TypeError, match=r"got flax\.training"):
        vo.linen.make_train_step(loss_fn)(KEY, state, BATCH)
    with pytest.raises(TypeError, match=r"must be an nnx\.Optimizer"):
        vo.nnx.make_train_step(loss_fn)(KEY, Nnx(), (), BATCH)


def test_prediction_turns_dropout_off_however_it_was_turned_on():
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.Dropout(0.5)(nn.Dense(2)(x), not train)
            x = nn.jit(nn.Dropout)(0.5, deterministic=not train)(x)
            attention = nn.MultiHeadAttention(1, dropout_rate=0.5)
            return attention(x, deterministic=not train)

    class Bridged(nn.Module):
        @nn.compact
        def __call__(self, x, train=True):
            x = Noisy()(x, train)
            return nnx.bridge.to_linen(nnx.Dropout, 0.5, deterministic=not train)(x)

    keys = {"params": KEY, "dropout": KEY}
    params = jax.jit(Bridged().init, static_argnums=2)(keys, BATCH[0], False)["params"]
    state = vo.linen.TrainState.create(apply_fn=Bridged().apply, params=params, tx=RECORDER)
    expected = jax.jit(lambda p: state.apply_fn({"params": p}, BATCH[0], False))(params)
    assert_close(vo.linen.predict(KEY, state, BATCH[0], num_samples=0)[0], expected)
