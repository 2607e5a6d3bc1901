"""The rotated moments on eight simulated devices, against a loop on one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import vogn_optax as vo
from tests.curvature.bases import random_bases, rotated_moments_of
from tests.curvature.platforms import small_tiles
from tests.curvature.zoo import convolution, layers, score, spectral_norm, weight_norm
from tests.oracles import assert_close, loop_grads, normal

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

SHAPES = {
    "table": (40, 16),
    "conv": (16, 16, 3),
    "stack": (2, 16, 16),
    "a": (16, 16),
    "b": (16, 16),
}
PARAMS = {name: normal(i, *shape, scale=0.3) for i, (name, shape) in enumerate(SHAPES.items())}
BASES = random_bases({name: leaf for name, leaf in PARAMS.items() if name != "b"})
TOKENS = np.random.default_rng(0).integers(0, 40, (16, 10))
WEIGHTS = np.arange(16.0) % 3


def loss_fn(p, tokens):
    """One leaf for each rule."""
    h = jnp.tanh(convolution(p["table"][tokens].T, p["conv"], (1,), "SAME")[0]).mean(1)
    h = jnp.tanh(layers(h, p["stack"], jnp.ones((2, 16))) @ spectral_norm(p["a"]))
    return score(jnp.tanh(h @ weight_norm(p["b"])) @ weight_norm(p["b"]))


@functools.cache
def expected():
    return rotated_moments_of(loop_grads(loss_fn, PARAMS, TOKENS), BASES, WEIGHTS)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_with_sharded_weights(kind):
    mesh = jax.make_mesh((8,), ("data",), (kind,))
    split = functools.partial(jax.device_put, device=NamedSharding(mesh, P("data")))
    moments_fn = jax.jit(vo.grad_moments(loss_fn, chunk_size=1))
    params = PARAMS | split({"table": PARAMS["table"], "a": PARAMS["a"]})
    m = moments_fn(params, split(TOKENS), weights=split(WEIGHTS), basis=BASES)
    assert_close((m.grad, m.curvature.squares), expected(), 2e-4)


def test_shard_map_with_checked_types():
    def local(params, bases, tokens, weights):
        m = vo.grad_moments(loss_fn)(params, tokens, weights=weights, basis=bases)
        share = weights.sum() / WEIGHTS.sum()
        return jax.tree.map(lambda x: lax.psum(share * x, "data"), (m.grad, m.curvature.squares))

    mesh, specs = jax.make_mesh((8,), ("data",), (AxisType.Auto,)), (P(), P(), P("data"), P("data"))
    sharded = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P()))
    with small_tiles():
        assert_close(sharded(PARAMS, BASES, TOKENS, WEIGHTS), expected(), 2e-4)
