"""What every adapter must do alike, against a Python loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vogn_optax as vo
from tests.dense import basis_matrix
from tests.oracles import assert_close, clipped, median_norm, moments_of
from tests.training.frameworks import (
    BATCH,
    FRAMEWORKS,
    KEY,
    WEIGHTS,
    Equinox,
    Linen,
    cross_entropy,
    loop_grads,
    recording,
)

every_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
NOISELESS = recording(vo.vogn(1e-3, 8, deterministic=True))


def scaled_with_logits(logits, labels, factor):
    loss = factor * cross_entropy(logits, labels)
    return loss, (logits, loss)


def assert_first_step(trainer, loss, batch=BATCH, factor=1):
    grad, curvature, value = trainer.opt_state[0]
    expected = moments_of([factor * np.array(leaf) for leaf in loop_grads(WEIGHTS, batch)])
    assert_close((grad, curvature, value), (*expected, loss), 1e-4)
    hidden = batch[0] @ WEIGHTS[0]
    assert_close(trainer.statistics, [0.1 * hidden.mean(0), 0.9 + 0.1 * hidden.var(0)])


@every_framework
def test_moments_arguments_statistics_aux_and_donation(framework):
    options = {"num_samples": 2, "has_aux": True, "batched_aux": True, "donate": True}
    trainer = framework(NOISELESS, scaled_with_logits, **options)
    assert jax.tree.leaves(trainer.mask) == [False, True, True, False]
    old = jax.tree.leaves((trainer.params, trainer.opt_state[1][0].momentum))
    loss, (logits, mean_loss) = trainer.step(BATCH, 3.0)
    assert_first_step(trainer, loss, factor=3)
    assert_close([3 * cross_entropy(logits, BATCH[1]), mean_loss], [loss, loss])
    assert all(leaf.is_deleted() for leaf in old)
    assert trainer.step(BATCH, 0.0)[0] == 0


@every_framework
def test_a_correlated_posterior_is_trained_in_its_basis_and_predicts(framework, caplog):
    trainer = framework(recording(vo.vogn(1e-3, 8, rank=2)), num_samples=0, donate=True)
    for _ in range(30):
        trainer.step(BATCH)
    q = jax.device_get(jax.tree.map(jnp.copy, vo.posterior(trainer.opt_state, trainer.params)))
    trainer.step(BATCH)
    grads, bases = loop_grads(jax.tree.leaves(q.mean)), [q.basis[n] for n in sorted(q.basis)]
    for index in (0, -1):
        matrix = basis_matrix(bases[index], grads[index][0].size)
        assert not np.allclose(matrix, np.diag(np.diag(matrix)))
        rotated = grads[index].reshape(8, -1) @ matrix
        assert_close(trainer.opt_state[0][1][index].ravel(), np.mean(rotated**2, 0), 1e-4)

    # Equinox divides its running statistics by the weight that the 31 batches have in them.
    mean, variance = np.array(trainer.statistics) / (1 - 0.9**31 * (framework is Equinox))

    def network(params, x):
        first, bias, scale, last = jax.tree.leaves(params)
        return jnp.tanh((x @ first - mean) / np.sqrt(variance + 1e-5) * scale + bias) @ last

    q, x = vo.posterior(trainer.opt_state, trainer.params), BATCH[0]
    assert_close(jax.jit(trainer.apply_fn)(q.mean, x), jax.jit(network)(q.mean, x))
    expected = vo.predict(network, 2)(KEY, q, x) / 2
    assert_close(trainer.predict(x, num_samples=2, temperature=2.0, batch_size=3), expected)
    with jax.log_compiles():
        trainer.predict(x, q=q, num_samples=2, temperature=3.0, batch_size=3)
    assert "Compiling" not in caplog.text


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_padded_batch_on_a_mesh(framework):
    mesh = jax.make_mesh((2,), ("data",))
    options = {"has_aux": True, "batched_aux": True, "mesh": mesh, "sync_batch_norm": True}
    trainer = framework(NOISELESS, scaled_with_logits, **options)
    padded = jax.device_put(
        (BATCH[0].at[5:].set(np.nan), BATCH[1]), jax.NamedSharding(mesh, jax.P("data"))
    )
    loss, (logits, _) = trainer.step(padded, 1.0, weights=1.0 * (np.arange(8) < 5))
    assert_first_step(trainer, loss, jax.tree.map(lambda x: x[:5], BATCH))
    assert logits.shape == (8, 5) and np.isfinite(logits).all()


@every_framework
def test_the_check_passes_batch_norm_and_catches_a_hand_written_statistic(framework):
    def centred(logits, labels, is_mended):
        mean = logits.mean(0)
        return cross_entropy(logits - (jax.lax.pmean(mean, axis) if is_mended else mean), labels)

    axis, trainer = vo.BATCH_AXIS, framework(NOISELESS, centred)
    trainer.check(BATCH, True)
    with pytest.raises(ValueError, match="BATCH_AXIS"):
        trainer.check(BATCH, False)


@every_framework
@pytest.mark.parametrize("text", [["a"] * 8, np.array(["a"] * 8)])
def test_text_in_a_batch_is_named(framework, text):
    trainer = framework(NOISELESS)
    for call in (trainer.step, trainer.check):
        with pytest.raises(TypeError, match=r"leaf '2(/0)?' holds text"):
            call((*BATCH, text))


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda logits, _: logits.sum(1), {}, "mean over the examples"),
        (lambda logits, _: (logits.sum(), 0), {}, "pass has_aux=True"),
        (cross_entropy, {"has_aux": True}, "must return a pair"),
        (cross_entropy, {"batched_aux": True}, "needs has_aux=True"),
    ],
)
def test_a_loss_of_the_wrong_form_is_explained(loss, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Linen(NOISELESS, loss, **options).step(BATCH)


def test_equinox_keeps_a_boolean_in_its_state_and_the_check_leaves_it_usable():
    trainer, twin = Equinox(NOISELESS, mode="ema"), Equinox(NOISELESS, mode="ema")
    trainer.check(BATCH)
    for _ in range(2):
        _, twin.state = jax.jit(lambda s: twin.loss_fn(trainer.model, BATCH, state=s))(twin.state)
        trainer.step(BATCH)
        assert_close(trainer.state, twin.state)
    assert trainer.state.get(trainer.model.b.ema_first_time_index).dtype == bool


def test_the_plain_step_passes_the_loss_on_donates_and_names_text():
    tx = optax.chain(vo.vogn(1e-3, 100), optax.contrib.reduce_on_plateau())
    step, params = vo.make_train_step(lambda w, x: (w @ x) ** 2, tx, donate=True), jnp.ones(3)
    with pytest.raises(TypeError, match="leaf 'name' holds text"):
        step(KEY, params, tx.init(params), {"name": "a"})
    _, state, loss = step(KEY, params, tx.init(params), BATCH[0])
    assert_close(optax.tree.get(state, "best_value"), loss)
    assert params.is_deleted()


@every_framework
def test_clipping_a_loss_scale_and_accumulation_with_batch_norm(framework):
    pieces = [BATCH, (2 * BATCH[0], BATCH[1][::-1].copy())]
    grads = jax.tree.map(lambda *x: np.concatenate(x), *(loop_grads(WEIGHTS, p) for p in pieces))
    bound = median_norm(grads)
    trainer = framework(vo.accumulate(NOISELESS, 2), clip_norm=bound, loss_scale=64)
    losses = [trainer.step(piece) for piece in pieces]
    wanted = *moments_of(clipped(grads, bound)), np.mean(losses)
    assert_close(trainer.opt_state.inner_state[0], wanted, 1e-4)
