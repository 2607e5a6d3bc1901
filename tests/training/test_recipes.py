"""Loops as people write them get one posterior, whether `jit`, `pmap` or `shard_map` runs them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import vogn_optax as vo

KEY, RNG, SIZE, STEPS = jax.random.key(0), np.random.default_rng(0), 256, 6
IMAGES, LABELS = RNG.normal(size=(SIZE, 3, 3, 1)).astype("f"), RNG.integers(3, size=SIZE)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def tracked(tx):
    return vo.track_posterior(tx, SIZE, rank=0)


def mean_over(axis, tree):
    return lax.pmean(tree, axis) if axis else tree


def plain_step(tx, loss_of, axis):
    def step(state, key, batch):
        params, opt_state, statistics = state
        loss_fn = loss_of(statistics, key)
        grads, statistics = jax.grad(loss_fn, has_aux=True)(params, batch)
        grads = mean_over(axis, grads)
        updates, opt_state = tx.update(grads, opt_state, params, batch_loss=loss_fn, batch=batch)
        return optax.apply_updates(params, updates), opt_state, mean_over(axis, statistics)

    return step


def image_classifier(axis):
    """As Flax's ImageNet example: BatchNorm, a weight penalty and mutable statistics."""
    norm = nn.BatchNorm(False, axis_name=axis)
    layers = (
        nn.Conv(4, (2, 2), use_bias=False),
        norm,
        nn.relu,
        lambda x: x.mean((1, 2)),
        nn.Dense(3),
    )
    model, tx = nn.Sequential(layers), tracked(optax.sgd(0.1, 0.9, nesterov=True))

    def loss_of(statistics, key):
        def loss_fn(params, batch):
            variables = {"params": params, **statistics}
            logits, new = model.apply(variables, batch["image"], mutable=["batch_stats"])
            penalty = sum(jnp.sum(w**2) for w in jax.tree.leaves(params) if w.ndim > 1)
            return cross_entropy(logits, batch["label"]).mean() + 1e-4 * penalty, new

        return loss_fn

    statistics = model.init(KEY, IMAGES)
    params = statistics.pop("params")
    return (
        plain_step(tx, loss_of, axis),
        (params, tx.init(params), statistics),
        {"image": IMAGES, "label": LABELS},
    )


def language_model(axis):
    """As Flax's LM1B example: dropout, padding, and a mean over the real tokens."""
    layers = nn.Embed(4, 4), nn.Dropout(0.1, deterministic=False), nn.LayerNorm(), nn.Dense(4)
    model, tx = nn.Sequential(layers), tracked(optax.adamw(0.01))
    tokens = np.random.default_rng(1).integers(1, 4, (SIZE, 6)) * (
        np.arange(6) < 3 + LABELS[:, None]
    )

    def loss_of(_, key):
        def loss_fn(params, batch):
            logits, is_real = (
                model.apply(params, batch[:, :-1], rngs={"dropout": key}),
                batch[:, 1:] > 0,
            )
            return jnp.sum(cross_entropy(logits, batch[:, 1:]) * is_real) / is_real.sum(), None

        return loss_fn

    params = model.init(KEY, tokens)
    return plain_step(tx, loss_of, axis), (params, tx.init(params), None), tokens


def nnx_classifier(axis):
    """As NNX's MNIST tutorial: a model and an optimizer that change in place."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(9, 4, rngs=rngs), nnx.relu, nnx.Linear(4, 3, rngs=rngs))
    optimizer = nnx.Optimizer(model, tracked(optax.adamw(0.01)), wrt=nnx.Param)
    graph, first = nnx.split((model, optimizer))

    def loss_fn(model, batch):
        return cross_entropy(model(batch[0]), batch[1]).mean()

    def step(state, key, batch):
        model, optimizer = nodes = nnx.merge(graph, state[2], copy=True)
        grads = mean_over(axis, nnx.grad(loss_fn)(model, batch))
        optimizer.update(model, grads, batch_loss=vo.nnx.batch_loss(loss_fn, model), batch=batch)
        return (*nnx.as_pure((nnx.state(model), optimizer.opt_state)), nnx.state(nodes))

    state = *nnx.as_pure((nnx.state(model), optimizer.opt_state)), first
    return step, state, (IMAGES.reshape(SIZE, 9), LABELS)


def accumulated_mixup(axis):
    """Gradients summed over pieces of the batch, mixed examples, and an average of the weights."""
    model, tx = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(3)]), tracked(optax.adam(0.01))

    def loss_fn(params, batch):
        logits, share = model.apply(params, batch["x"]), batch["share"]
        first, second = (cross_entropy(logits, batch[name]) for name in ("y", "other y"))
        return jnp.mean(share * first + (1 - share) * second)

    def step(state, key, batch):
        (params, opt_state, average), (x, y), share = state, batch, jax.random.uniform(key)
        mixed = {"x": share * x + (1 - share) * x[::-1], "y": y, "other y": y[::-1]}
        pieces = jax.tree.map(lambda v: v.reshape(2, -1, *v.shape[1:]), mixed)
        grads = lax.map(lambda piece: jax.grad(loss_fn)(params, piece | {"share": share}), pieces)
        grads, batch = (
            mean_over(axis, jax.tree.map(lambda g: g.mean(0), grads)),
            mixed | {"share": share},
        )
        updates, opt_state = tx.update(grads, opt_state, params, batch_loss=loss_fn, batch=batch)
        params = optax.apply_updates(params, updates)
        return params, opt_state, optax.incremental_update(params, average, 0.1)

    params = model.init(KEY, np.ones(9))
    return step, (params, tx.init(params), params), (IMAGES.reshape(SIZE, 9), LABELS)


def stddevs(recipe, way):
    step, state, batch = recipe(None if way == "jit" else "data")
    if way == "pmap":
        run = jax.pmap(
            step, "data", in_axes=(None, None, 0), out_axes=None, devices=jax.devices()[:2]
        )
        batch = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), batch)
    elif way == "shard_map":
        specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
        mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
        run = jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))
    else:
        run = jax.jit(step)
    for key in jax.random.split(KEY, STEPS):
        state = jax.device_get(run(state, key, batch))
    return np.concatenate(
        [np.ravel(x) for x in jax.tree.leaves(vo.posterior(state[1], state[0]).stddev)]
    )


@pytest.mark.parametrize(
    "recipe", [image_classifier, language_model, nnx_classifier, accumulated_mixup]
)
def test_a_recipe_gets_the_same_posterior_however_it_is_mapped(recipe):
    expected = stddevs(recipe, "jit")
    assert np.isfinite(expected).all() and expected.max() > 1.5 * expected.min() > 0
    for way in ("pmap", "shard_map"):
        # Devices drop other units and mix other pairs, so the runs differ a little.
        np.testing.assert_allclose(stddevs(recipe, way), expected, rtol=0.2)
