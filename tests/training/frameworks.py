"""One small network with BatchNorm, written in each framework, behind one interface."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import vogn_optax as vo
from tests.oracles import normal

KEY = jax.random.key(0)
BATCH = normal(0, 8, 3) + 1, np.arange(8) % 5
# In this order in every framework: a kernel, BatchNorm's bias and scale, and another kernel.
WEIGHTS = [normal(1, 3, 4), normal(2, 4), normal(3, 4), normal(4, 4, 5)]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def loop_grads(weights, batch=BATCH):
    """Each example's gradient, from a Python loop in which each has its own copy of the weights."""

    def total(copies):
        hidden = jnp.stack([x @ own[0] for x, own in zip(batch[0], copies, strict=True)])
        hidden = (hidden - hidden.mean(0)) / jnp.sqrt(hidden.var(0) + 1e-5)
        rows = zip(hidden, batch[1], copies, strict=True)
        return sum(cross_entropy(jnp.tanh(h * own[2] + own[1]) @ own[3], y) for h, y, own in rows)

    grads = jax.grad(total)([weights] * len(batch[1]))
    return [jnp.stack(leaf) for leaf in zip(*grads, strict=True)]


def recording(tx):
    """`tx` after a transformation whose state holds the last ĝ and ĥ, as leaves, and the loss."""

    def init(params):
        zeros = lambda: [jnp.zeros_like(leaf) for leaf in jax.tree.leaves(params)]  # noqa: E731
        return zeros(), zeros(), jnp.zeros(())

    def update(updates, state, params=None, *, curvature, value, **extra_args):
        return updates, (jax.tree.leaves(updates), jax.tree.leaves(curvature), value)

    return optax.chain(optax.GradientTransformationExtraArgs(init, update), tx)


def with_weights(params, weights=WEIGHTS):
    return jax.tree.unflatten(jax.tree.structure(params), [jnp.array(w) for w in weights])


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.Dense(4, use_bias=False, name="a")(x)
        x = nn.BatchNorm(not train, momentum=0.9, name="b")(x)
        return nn.Dense(5, use_bias=False, name="c")(jnp.tanh(x))


_init_linen = jax.jit(LinenNet().init)


class Linen:
    def __init__(self, tx, loss=cross_entropy, **options):
        variables = _init_linen(KEY, BATCH[0])
        self.mask = vo.linen.batch_norm_mask(variables)
        params = with_weights(variables.pop("params"))
        self.state = vo.linen.TrainState.create(
            apply_fn=LinenNet().apply, params=params, variables=variables, tx=tx
        )
        self.loss_fn = lambda model, batch, *args: loss(model(batch[0]), batch[1], *args)
        self._step = vo.linen.make_train_step(self.loss_fn, **options)

    def step(self, *args, **kwargs):
        self.state, result = self._step(KEY, self.state, *args, **kwargs)
        return result

    def check(self, *args):
        vo.linen.check_loss(self.loss_fn, self.state, *args)

    def predict(self, *args, **options):
        return vo.linen.predict(KEY, self.state, *args, **options)

    apply_fn = property(lambda self: vo.linen.apply_fn(self.state, train=False))
    params = property(lambda self: self.state.params)
    opt_state = property(lambda self: self.state.opt_state)
    statistics = property(lambda self: jax.tree.leaves(self.state.variables))


class NnxNet(nnx.Module):
    def __init__(self):
        rngs, zeros = nnx.Rngs(0), nnx.initializers.zeros
        self.a = nnx.Linear(3, 4, use_bias=False, kernel_init=zeros, rngs=rngs)
        self.b = nnx.BatchNorm(4, momentum=0.9, rngs=rngs)
        self.c = nnx.Linear(4, 5, use_bias=False, kernel_init=zeros, rngs=rngs)

    def __call__(self, x):
        return self.c(jnp.tanh(self.b(self.a(x))))


class Nnx:
    def __init__(self, tx, loss=cross_entropy, **options):
        self.model = NnxNet()
        nnx.update(self.model, with_weights(self.params))
        self.mask = vo.nnx.batch_norm_mask(self.model)
        self.optimizer = nnx.Optimizer(self.model, tx, wrt=nnx.Param)
        self.loss_fn = lambda model, batch, *args: loss(model(batch[0]), batch[1], *args)
        self._step = vo.nnx.make_train_step(self.loss_fn, **options)

    def step(self, *args, **kwargs):
        result = self._step(KEY, self.model, self.optimizer, *args, **kwargs)
        assert (type(self.model.b), self.model.b.axis_name) == (nnx.BatchNorm, None)
        return result

    def check(self, *args):
        vo.nnx.check_loss(self.loss_fn, self.model, *args)

    def predict(self, *args, **options):
        outputs = vo.nnx.predict(KEY, self.model, self.optimizer, *args, **options)
        assert not self.model.b.use_running_average
        return outputs

    apply_fn = property(lambda self: vo.nnx.apply_fn(self.model))
    params = property(lambda self: nnx.state(self.model, nnx.Param))
    opt_state = property(lambda self: nnx.as_pure(self.optimizer.opt_state))
    statistics = property(lambda self: jax.tree.leaves(nnx.state(self.model, nnx.BatchStat)))


class EquinoxNet(eqx.Module):
    a: jax.Array
    bias: jax.Array
    b: eqx.nn.BatchNorm
    c: jax.Array

    def __init__(self, mode="batch"):
        self.a, self.bias, scale, self.c = map(jnp.array, WEIGHTS)
        norm = eqx.nn.BatchNorm(4, "batch", momentum=0.9, mode=mode)
        # Equinox keeps its scale before its bias, so the bias moves out to keep the order.
        self.b = eqx.tree_at(lambda n: (n.weight, n.bias), norm, (scale, None))

    def __call__(self, x, state):
        norm = eqx.tree_at(lambda n: n.bias, self.b, self.bias, is_leaf=lambda x: x is None)
        x, state = norm(x @ self.a, state)
        return jnp.tanh(x) @ self.c, state


class Equinox:
    def __init__(self, tx, loss=cross_entropy, mode="batch", **options):
        def loss_fn(model, batch, *args, state):
            mapped = jax.vmap(model, (0, None), (0, None), axis_name="batch")
            logits, state = mapped(batch[0], state)
            result = loss(logits, batch[1], *args)
            return *(result if options.get("has_aux") else [result]), state

        self.model, self.state = eqx.nn.make_with_state(EquinoxNet)(mode)
        self.mask = eqx.tree_at(lambda m: m.bias, vo.equinox.batch_norm_mask(self.model), True)
        self.opt_state, self.loss_fn = tx.init(self.params), loss_fn
        self._step = vo.equinox.make_train_step(loss_fn, tx, **options)

    def step(self, *args, **kwargs):
        self.model, self.opt_state, result, self.state = self._step(
            KEY, self.model, self.opt_state, *args, state=self.state, **kwargs
        )
        return result

    def check(self, *args):
        vo.equinox.check_loss(self.loss_fn, self.model, *args, state=self.state)

    def predict(self, *args, **options):
        return vo.equinox.predict(
            KEY, self.model, self.opt_state, *args, state=self.state, **options
        )

    apply_fn = property(lambda self: vo.equinox.apply_fn(self.model, state=self.state))
    params = property(lambda self: eqx.filter(self.model, eqx.is_inexact_array))
    statistics = property(lambda self: list(self.state.get(self.model.b.batch_state_index)))


FRAMEWORKS = [Linen, Nnx, Equinox]
