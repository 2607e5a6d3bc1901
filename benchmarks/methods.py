"""Every method behind one interface.

A method is a pytree whose settings are traced, so all its trials and seeds share one compiled step.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct

import vogn_optax as vo
from benchmarks.runner import Settings

Tree = Any
WARM_UP = 0.05


class State(NamedTuple):
    """`statistics` are BatchNorm's, and `prior` is what earlier tasks left, or None."""

    params: Tree
    statistics: Tree
    opt_state: Tree
    prior: Tree = None


class Method(struct.PyTreeNode):
    """One network trained by gradient descent. Subclasses replace the parts that differ."""

    model: nn.Module = struct.field(pytree_node=False)
    settings: Settings
    data_size: float
    steps: float
    # JAX takes dataclasses with the same fields for equal trees, and may then run one's compiled
    # step for the other. This field tells them apart.
    kind: type | None = struct.field(pytree_node=False, default=None, kw_only=True)

    stochastic = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self))

    def schedule(self, count: jax.Array, peak: str = "learning_rate") -> jax.Array:
        """A linear warm-up and cosine decay, which every method uses."""
        progress = (count + 1) / self.steps
        shape = jnp.minimum(progress / WARM_UP, 1) * (1 + jnp.cos(jnp.pi * count / self.steps)) / 2
        return self.settings[peak] * shape

    def loss(self, params: Tree, batch: Tree, statistics: Tree) -> tuple[jax.Array, Tree]:
        """A batch's mean NLL, and BatchNorm's new running statistics."""
        variables = {"params": params, **statistics}
        logits, statistics = self.model.apply(variables, batch[0], True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), statistics

    def optimizer(self) -> optax.GradientTransformation:
        raise NotImplementedError

    def init(self, params: Tree, statistics: Tree, prior: Tree) -> State:
        return State(params, statistics, self.optimizer().init(params), prior)

    def gradient(self, key: jax.Array, state: State, batch: Tree) -> tuple[Tree, Tree]:
        return jax.grad(self.loss, has_aux=True)(state.params, batch, state.statistics)

    def step(self, key: jax.Array, state: State, batch: Tree) -> State:
        return self.descend(state, *self.gradient(key, state, batch))

    def descend(self, state: State, grad: Tree, statistics: Tree, **extra: Tree) -> State:
        updates, opt_state = self.optimizer().update(grad, state.opt_state, state.params, **extra)
        return State(optax.apply_updates(state.params, updates), statistics, opt_state, state.prior)

    def mean(self, state: State) -> Tree:
        return state.params

    def draw(self, key: jax.Array, state: State) -> Tree:
        """The weights of one prediction."""
        return self.mean(state)

    def apply(self, statistics: Tree, params: Tree, x: jax.Array) -> jax.Array:
        return self.model.apply({"params": params, **statistics}, x, False)

    def logits(self, key: jax.Array, state: State, x: jax.Array) -> jax.Array:
        return self.apply(state.statistics, self.draw(key, state), x)

    def next_prior(self, key: jax.Array, state: State, examples: Tree) -> Tree:
        """What the next task is to remember, beside the weights."""
        return None


class Adam(Method):
    """Adam with an L2 penalty."""

    def optimizer(self) -> optax.GradientTransformation:
        def penalised(params: Tree) -> Tree:
            return jax.tree.map(lambda flag: not flag, _is_batch_norm(params))

        penalty = optax.add_decayed_weights(self.settings["l2"], penalised)
        return optax.chain(penalty, optax.adam(self.schedule))


class Dropout(Adam):
    """MC-dropout (Gal and Ghahramani 2016), on the inputs of each dense layer but the first."""

    stochastic = True

    def gradient(self, key: jax.Array, state: State, batch: Tree) -> tuple[Tree, Tree]:
        with self._dropping(key):
            return super().gradient(key, state, batch)

    def logits(self, key: jax.Array, state: State, x: jax.Array) -> jax.Array:
        with self._dropping(key):
            return super().logits(key, state, x)

    def _dropping(self, key: jax.Array) -> Any:
        keep, layers = 1 - self.settings["dropout_rate"], itertools.count()

        def drop(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
            dense = isinstance(context.module, nn.Dense) and context.method_name == "__call__"
            if dense and (layer := next(layers)):
                kept = jax.random.bernoulli(jax.random.fold_in(key, layer), keep, args[0].shape)
                args = (args[0] * kept / keep,)
            return call(*args, **kwargs)

        return nn.intercept_methods(drop)


class Ewc(Adam):
    """Online elastic weight consolidation (Kirkpatrick et al. 2017; Huszár 2018)."""

    def gradient(self, key: jax.Array, state: State, batch: Tree) -> tuple[Tree, Tree]:
        grad, statistics = super().gradient(key, state, batch)
        if state.prior is not None:
            pull = jax.tree.map(lambda w, anchor, f: f * (w - anchor), state.params, *state.prior)
            grad = optax.tree.add_scale(grad, self.settings["strength"], pull)
        return grad, statistics

    def next_prior(self, key: jax.Array, state: State, examples: Tree) -> Tree:
        # Labels drawn from the model give the true Fisher information.
        x = examples[0]
        batch = x, jax.random.categorical(key, self.logits(key, state, x))
        moments_fn = vo.grad_moments(vo.linen.per_example(self.loss), has_aux=True)
        fisher = moments_fn(state.params, batch, state.statistics).curvature
        return state.params, optax.tree.add(fisher, state.prior[1]) if state.prior else fisher


class BayesByBackprop(Method):
    """Blundell et al. 2015, with an exact KL. Over several tasks it is VCL (Nguyen et al. 2018).

    Its parameters are a dictionary of μ and log σ.
    """

    stochastic = True

    def optimizer(self) -> optax.GradientTransformation:
        # log σ has much further to go than μ, so a shared rate would leave it where it began.
        rates = {"mean": "learning_rate", "log_stddev": "stddev_rate"}
        each = {r: optax.adam(functools.partial(self.schedule, peak=r)) for r in rates.values()}
        return optax.partition(each, rates)

    def init(self, params: Tree, statistics: Tree, prior: Tree) -> State:
        if prior is None:
            stddev = optax.tree.full_like(params, self.settings["prior_precision"] ** -0.5)
            prior = vo.Gaussian(optax.tree.zeros_like(params), stddev)
        log_stddev = optax.tree.full_like(params, jnp.log(self.settings["initial_stddev"]))
        return super().init({"mean": params, "log_stddev": log_stddev}, statistics, prior)

    def gradient(self, key: jax.Array, state: State, batch: Tree) -> tuple[Tree, Tree]:
        size = self.data_size * self.settings["augmentation_factor"]
        noise = _standard_normal(key, self.mean(state))

        def divergence(mean: Any, log_stddev: Any, centre: Any, width: Any) -> jax.Array:
            spread = (jnp.exp(2 * log_stddev) + (mean - centre) ** 2) / width**2
            return jnp.sum(spread / 2 - log_stddev)

        def negative_elbo(q: Tree) -> tuple[jax.Array, Tree]:
            pair = q["mean"], q["log_stddev"]
            weights = jax.tree.map(lambda m, s, e: m + jnp.exp(s) * e, *pair, noise)
            loss, statistics = self.loss(weights, batch, state.statistics)
            kl = optax.tree.sum(jax.tree.map(divergence, *pair, *state.prior))
            return loss + kl / size, statistics

        return jax.grad(negative_elbo, has_aux=True)(state.params)

    def mean(self, state: State) -> Tree:
        return state.params["mean"]

    def posterior(self, state: State) -> vo.Gaussian:
        return vo.Gaussian(self.mean(state), jax.tree.map(jnp.exp, state.params["log_stddev"]))

    def draw(self, key: jax.Array, state: State) -> Tree:
        return vo.sample(key, self.posterior(state))

    def next_prior(self, key: jax.Array, state: State, examples: Tree) -> Tree:
        return self.posterior(state)


class Ivon(Method):
    """IVON (Shen et al. 2024, arXiv 2402.17641), written from its update equations."""

    stochastic = True

    def init(self, params: Tree, statistics: Tree, prior: Tree) -> State:
        hessian = optax.tree.full_like(params, self.settings["initial_hessian"])
        return State(params, statistics, (jnp.int32(0), optax.tree.zeros_like(params), hessian))

    def precision(self, hessian: jax.Array) -> jax.Array:
        size = self.data_size * self.settings["augmentation_factor"]
        return size * (hessian + self.settings["l2"])

    def draw(self, key: jax.Array, state: State) -> Tree:
        stddev = jax.tree.map(lambda h: jax.lax.rsqrt(self.precision(h)), state.opt_state[2])
        return vo.sample(key, vo.Gaussian(state.params, stddev))

    def step(self, key: jax.Array, state: State, batch: Tree) -> State:
        count, momentum, hessian = state.opt_state
        l2, weights = self.settings["l2"], self.draw(key, state)
        grad, statistics = self.gradient(key, state._replace(params=weights), batch)

        def new_hessian(h: jax.Array, g: jax.Array, w: jax.Array, m: jax.Array) -> jax.Array:
            change = self.settings["hessian_rate"] * (g * (w - m) * self.precision(h) - h)
            return h + change + change**2 / (2 * (h + l2))

        def new_mean(m: jax.Array, g: jax.Array, h: jax.Array) -> jax.Array:
            return m - self.schedule(count) * (g / (1 - 0.9 ** (count + 1)) + l2 * m) / (h + l2)

        momentum = optax.tree.update_moment(grad, momentum, 0.9, 1)
        hessian = jax.tree.map(new_hessian, hessian, grad, weights, state.params)
        params = jax.tree.map(new_mean, state.params, momentum, hessian)
        return State(params, statistics, (count + 1, momentum, hessian))


class Evon(Method):
    """EVON (arXiv 2606.23357), as blrax implements it: IVON in each matrix's full eigenbases."""

    stochastic = True

    def optimizer(self) -> optax.GradientTransformation:
        import blrax

        return blrax.evon(
            self.schedule,
            ess=self.data_size * self.settings["augmentation_factor"],
            hess_init=self.settings["initial_hessian"],
            b2=1 - self.settings["hessian_rate"],
            weight_decay=self.settings["l2"],
        )

    def step(self, key: jax.Array, state: State, batch: Tree) -> State:
        import blrax

        (_, statistics), grad, opt_state = blrax.noisy_value_and_grad(
            lambda params, _: self.loss(params, batch, state.statistics),
            state.opt_state,
            state.params,
            key,
            has_aux=True,
        )
        return self.descend(state._replace(opt_state=opt_state), grad, statistics)

    def draw(self, key: jax.Array, state: State) -> Tree:
        import blrax

        return blrax.sample_posterior(key, state.params, state.opt_state[0])


class Vogn(Method):
    """`vo.vogn`, with the settings as its arguments."""

    rank: int = struct.field(pytree_node=False, default=0)

    stochastic = True

    def optimizer(self) -> optax.GradientTransformation:
        own = ("learning_rate", "evidence_weight")
        settings = {name: value for name, value in self.settings.items() if name not in own}
        return vo.vogn(
            self.schedule, self.data_size, deterministic=_is_batch_norm, rank=self.rank, **settings
        )

    def init(self, params: Tree, statistics: Tree, prior: Tree) -> State:
        opt_state = self.optimizer().init(params)
        return State(params, statistics, vo.with_prior(opt_state, prior) if prior else opt_state)

    def step(self, key: jax.Array, state: State, batch: Tree) -> State:
        moments_fn = vo.grad_moments(vo.linen.per_example(self.loss), has_aux=True)
        estimate = vo.monte_carlo(moments_fn, num_samples=int(self.stochastic))
        m = estimate(key, self.posterior(state), batch, state.statistics)
        return self.descend(state, m.grad, m.aux, curvature=m.curvature)

    def posterior(self, state: State) -> Any:
        return vo.posterior(state.opt_state, state.params)

    def draw(self, key: jax.Array, state: State) -> Tree:
        return vo.sample(key, self.posterior(state)) if self.stochastic else state.params

    def next_prior(self, key: jax.Array, state: State, examples: Tree) -> Tree:
        weight = self.settings.get("evidence_weight", 1.0)
        return vo.next_prior(state.opt_state, state.params, evidence_weight=weight)


class Ogn(Vogn):
    """VOGN's update at the mean, with no samples."""

    stochastic = False


METHODS: dict[str, Callable[..., Method]] = {
    "adam": Adam,
    "dropout": Dropout,
    "ewc": Ewc,
    "bbb": BayesByBackprop,
    "ivon": Ivon,
    "evon": Evon,
    "ogn": Ogn,
    "vogn": Vogn,
    **{f"rank{rank}": functools.partial(Vogn, rank=rank) for rank in (2, 4, 16, 64)},
}


def _is_batch_norm(params: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, _: "BatchNorm" in jax.tree_util.keystr(path), params)


def _standard_normal(key: jax.Array, like: Tree) -> Tree:
    # VOGN's own sampler, so that times compare the methods and not their noise.
    return vo.sample(key, vo.Gaussian(optax.tree.zeros_like(like), optax.tree.ones_like(like)))
