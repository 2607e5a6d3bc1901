"""Unmodified linen and NNX models, against their ordinary batched training step."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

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
        self.calls = nnx.Variable(jnp.int32(2**20))

    def __call__(self, x):
        self.calls[...] += 1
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


def test_linen_gives_the_batch_gradient_and_moves_statistics_once():
    state = linen_state(Linen())
    new, _ = vo.linen.make_train_step(loss_fn, num_samples=3)(KEY, state, BATCH)
    assert_close((new.opt_state[0].momentum, new.variables), batched(state, BATCH))


def test_nnx_gives_the_batch_gradient_and_moves_statistics_once():
    model, twin = Nnx(), Nnx()
    optimizer = nnx.Optimizer(model, RECORDER, wrt=nnx.Param)
    vo.nnx.make_train_step(loss_fn, num_samples=3)(KEY, model, optimizer, BATCH)
    grad = nnx.jit(nnx.grad(loss_fn))(twin, BATCH)
    assert_close(jax.tree.leaves(optimizer.opt_state[0].momentum), jax.tree.leaves(grad))
    assert_close(*(nnx.state(m, nnx.BatchStat) for m in (model, twin)))
    assert model.calls[...] == 2**20 + 1
    assert (type(model.norm), model.norm.axis_name) == (nnx.BatchNorm, None)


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


def test_dropout_differs_between_examples_and_steps():
    def dropped(model, rows):
        return model(rows).mean(), rows[0][:, None] * (model(rows)[0] == 0)

    class Drop(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dropout(0.5, deterministic=False)(nn.Dense(64)(x))

    rows, rngs = jnp.eye(4), nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    optimizer, state = (
        nnx.Optimizer(model, RECORDER, wrt=nnx.Param),
        linen_state(Drop(), example=rows),
    )
    linen_step, nnx_step = (m.make_train_step(dropped, has_aux=True) for m in (vo.linen, vo.nnx))
    keys = jax.random.split(KEY)
    for masks in (
        [linen_step(key, state, rows)[1][1] for key in keys],
        [nnx_step(key, model, optimizer, rows)[1] for key in keys],
    ):
        assert len(np.unique(np.concatenate(masks), axis=0)) == 8
        assert 0.4 < np.mean(np.array(masks) > 0) < 0.6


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


def test_nnx_trains_an_adapter_beside_frozen_weights():
    model = nnx.LoRALinear(2, 3, lora_rank=1, rngs=nnx.Rngs(0))
    frozen, before = model.kernel[...], model.lora.lora_b[...]
    optimizer = nnx.Optimizer(model, vo.vogn(1e-3, 16), wrt=nnx.LoRAParam)
    vo.nnx.make_train_step(loss_fn)(KEY, model, optimizer, (BATCH[0][:, 0], BATCH[1]))
    assert_identical(model.kernel[...], frozen)
    assert (model.lora.lora_b[...] != before).all()


def test_per_example_serves_a_loop_of_ones_own():
    state = linen_state(Linen())

    def batched_loss(params, batch, variables):
        logits, variables = state.apply_fn({"params": params, **variables}, batch[0], mutable=True)
        return loss_fn(lambda _: logits, batch), {"batch_stats": variables["batch_stats"]}

    moments_fn = vo.grad_moments(vo.linen.per_example(batched_loss), has_aux=True)
    m = jax.jit(moments_fn)(state.params, BATCH, state.variables)
    assert_close((m.grad, m.aux), batched(state, BATCH))


def test_the_check_catches_hand_written_statistics_sums_and_dropout():
    def centred(model, batch):
        return loss_fn(model, (batch[0] - batch[0].mean(0), batch[1]))

    for check, model in ((vo.linen.check_loss, linen_state(Linen())), (vo.nnx.check_loss, Nnx())):
        check(loss_fn, model, BATCH)
        with pytest.raises(ValueError, match="BATCH_AXIS"):
            check(centred, model, BATCH)
    with pytest.raises(ValueError, match="mean over examples"):
        vo.nnx.check_loss(lambda m, b: len(b[1]) * loss_fn(m, b), Nnx(), BATCH)
    with pytest.raises(ValueError, match="Turn dropout off"):
        vo.nnx.check_loss(loss_fn, Nnx(0.5), BATCH)


def test_the_check_compares_gradients_too():
    def leaky(w, x):
        return (w * x).sum() + 0.1 * (w - jax.lax.stop_gradient(w))

    with pytest.raises(ValueError, match="gradients differ"):
        vo.check_loss(leaky, lambda w, x: (w * x).mean(), 1.0, jnp.arange(3.0))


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
