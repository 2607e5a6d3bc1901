"""What `check_loss` catches, and the scale of a sequence loss, which it cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import vogn_optax as vo
from tests.oracles import assert_close, normal
from tests.training.frameworks import KEY, recording

X = normal(0, 4, 6, 1)
MASK = np.arange(6) < np.array([[6], [2], [3], [1]])


def token_losses(model, batch):
    return model(batch[0])[..., 0] ** 2 / 2 * batch[1]


def test_the_documented_sequence_loss_gives_the_curvature_of_whole_sequences():
    def loss_fn(model, batch):
        return token_losses(model, batch).sum(-1).mean()

    model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    vo.nnx.check_loss(loss_fn, model, (X, MASK))
    optimizer = nnx.Optimizer(model, recording(vo.vogn(0.0, 4)), wrt=nnx.Param)
    vo.nnx.make_train_step(loss_fn, num_samples=0)(KEY, model, optimizer, (X, MASK))
    expected = np.mean((X[..., 0] ** 2 * MASK).sum(1) ** 2)
    assert_close(optimizer.opt_state[0][1][0][0, 0], expected)


@pytest.mark.parametrize(
    ("reduce", "rate", "message"),
    [
        (lambda losses, mask: losses.sum() / mask.sum(), 0, "count of tokens"),
        (lambda losses, mask: losses.sum(), 0, "seems to be a sum"),
        (lambda losses, mask: losses.mean() * np.nan, 0, "batched loss is nan"),
        (lambda losses, mask: losses.mean(), 0.5, "Turn dropout off"),
    ],
)
def test_each_fault_gets_its_own_remedy(reduce, rate, message):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(1, 1, rngs=rngs), nnx.Dropout(rate, rngs=rngs))
    with pytest.raises(ValueError, match=message):
        vo.nnx.check_loss(lambda m, b: reduce(token_losses(m, b), b[1]), model, (X, MASK))


def test_gradients_are_compared_too():
    def leaky(w, x):
        return (w * x).sum() + 0.1 * (w - jax.lax.stop_gradient(w))

    with pytest.raises(ValueError, match="gradients differ"):
        vo.check_loss(leaky, lambda w, x: (w * x).mean(), 1.0, jnp.arange(3.0))


def test_state_that_depends_on_the_batch_size_is_warned_of():
    def counting(model, x):
        model.seen[...] += len(x)
        return model(x).mean()

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    model.seen = nnx.Variable(jnp.int32(0))
    with pytest.warns(UserWarning, match="seen' moves differently"):
        vo.nnx.check_loss(counting, model, X)
