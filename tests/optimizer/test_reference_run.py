"""Twenty steps of the authors' own implementation (pytorch-sso at d161732), replayed."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import vogn_optax as vo

RUN = dict(np.load(Path(__file__).parents[1] / "data" / "mlp_batchnorm.npz"))


def group(name):
    return {k.split("/")[1]: v for k, v in RUN.items() if k.startswith(f"{name}/")}


def loss_fn(p, example):
    x, y = example
    h = p["fc1.weight"] @ x + p["fc1.bias"]
    h -= lax.pmean(h, vo.BATCH_AXIS)
    h = h / jnp.sqrt(lax.pmean(h**2, vo.BATCH_AXIS) + 1e-5) * p["bn.weight"] + p["bn.bias"]
    return -jax.nn.log_softmax(p["fc2.weight"] @ jnp.tanh(h) + p["fc2.bias"])[y]


@pytest.mark.parametrize("method", ["auto", "vmap"])
def test_mean_and_stddev_match_at_every_step(method, x64):
    tx = vo.vogn(**{k: v.item() for k, v in RUN.items() if v.ndim == 0})
    moments_fn = vo.grad_moments(loss_fn, method=method)

    @jax.jit
    def step(params, opt_state, batch, noise):
        q = vo.posterior(opt_state, params)
        draws = jax.tree.map(lambda mean, std, eps: mean + std * eps, q.mean, q.stddev, noise)
        m = jax.tree.map(lambda x: x.mean(0), jax.vmap(moments_fn, (0, None))(draws, batch))
        updates, opt_state = tx.update(m.grad, opt_state, params, curvature=m.curvature)
        return optax.apply_updates(params, updates), opt_state

    params = group("mean0")
    opt_state = tx.init(params)
    assert len(RUN["x"]) == 20
    for t, batch in enumerate(zip(RUN["x"], RUN["y"], strict=True)):
        noise = {k: v[t] for k, v in group("noise").items()}
        params, opt_state = step(params, opt_state, batch, noise)
        for name, got in vo.posterior(opt_state, params)._asdict().items():
            for leaf, want in group(name).items():
                np.testing.assert_allclose(got[leaf], want[t], rtol=0, atol=1e-9)
