"""The methods, for a model whose frozen weights stand where BatchNorm's statistics would."""

from typing import Any

import jax
import optax

import vogn_optax as vo
from benchmarks import methods
from benchmarks.methods import Method, State, Tree


def logits(model: Any, frozen: Tree, params: Tree, x: jax.Array) -> jax.Array:
    return model.apply({"params": params | {"layer": frozen | params["layer"]}}, x, False)


class _FineTuning(Method):
    def apply(self, statistics: Tree, params: Tree, x: jax.Array) -> jax.Array:
        return logits(self.model, statistics, params, x)

    def loss(self, params: Tree, batch: Tree, statistics: Tree) -> tuple[jax.Array, None]:
        outputs = self.apply(statistics, params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(outputs, batch[1]).mean(), None

    def step(self, key: jax.Array, state: State, batch: Tree) -> State:
        return super().step(key, state, batch)._replace(statistics=state.statistics)


class AdamW(_FineTuning):
    def optimizer(self) -> optax.GradientTransformation:
        return optax.adamw(self.schedule, weight_decay=self.settings["weight_decay"])


class Dropout(AdamW, methods.Dropout):
    """MC-dropout, trained by AdamW."""


class Ivon(_FineTuning, methods.Ivon):
    """IVON."""


class Auto(_FineTuning, methods.Vogn):
    """`auto_vogn`, with the prior centred on where all but the head start."""

    def optimizer(self, prior_mean: Tree = None) -> optax.GradientTransformation:
        return vo.auto_vogn(self.data_size, self.steps, prior_mean=prior_mean)

    def init(self, params: Tree, statistics: Tree, prior: Tree) -> State:
        return State(params, statistics, self.optimizer(params | {"head": None}).init(params))


class Diagonal(_FineTuning, methods.Vogn):
    """`vogn` at rank 0, which is only timed."""


METHODS = {"adamw": AdamW, "dropout": Dropout, "ivon": Ivon, "auto": Auto, "rank0": Diagonal}
