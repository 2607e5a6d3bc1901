"""A trained network with all that it needs to predict from images as the user's files had them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax.tree_util import Partial

import vogn_optax as vo
from vogn_optax._command.compiling import quick_jit
from vogn_optax._command.data import Split
from vogn_optax._command.images import Encoding
from vogn_optax._command.models import MODELS

_BATCH_SIZE = 250
# However few draws a run predicts with, their variance needs this many.
_DRAWS_FOR_NOVELTY = 8


class Classifier(NamedTuple):
    """A posterior and its network. With `num_samples` 0 it predicts with the mean alone."""

    q: Any
    variables: Any
    model: str
    encoding: Encoding
    num_samples: int
    seed: int
    temperature: float = 1.0
    softened: vo.Fitted | None = None

    def fitted(self, validation: Split | None = None) -> vo.Fitted:
        """The library's model, whose first draws are those that `calibrated` tries."""
        return self.softened or vo.Fitted.from_posterior(
            run_keys(self.seed)[2],
            self.q,
            Partial(_logits, self._network()),
            likelihood=vo.likelihoods.Categorical(),
            validation=validation and tuple(validation),
            level=self.temperature,
            state=self.variables,
            num_samples=max(self.num_samples, _DRAWS_FOR_NOVELTY),
        )

    def save(self, path: Any) -> None:
        """Stores the fitted model, with the fields that are not arrays as its settings."""
        fields: dict[str, Any] = self._asdict() | {"encoding": self.encoding._asdict()}
        del fields["q"], fields["variables"]
        fields["softened"] = self.softened is not None
        self.fitted().save(path, settings={"classifier": fields})

    @classmethod
    def load(cls, path: Any) -> "Classifier":
        """What `save` stored, or the plain posterior that earlier releases stored in its place."""
        q, variables = vo.checkpoint.load_posterior(path)
        fields = (vo.checkpoint.load_settings(path) or {}).get("classifier")
        if fields is None:
            raise ValueError(
                f"{path} does not name its model, pixel scaling and labels. If the vogn-optax "
                "command wrote it, move it away and repeat that command: the finished run stores "
                "it anew without training. Otherwise open it with checkpoint.load_posterior."
            )
        is_softened = fields.pop("softened", False)
        found = cls(q, variables or {}, **fields | {"encoding": Encoding(**fields["encoding"])})
        return found._replace(
            softened=vo.linen.load(path, found._network()) if is_softened else None
        )

    def calibrated(self, validation: Split) -> "Classifier":
        """The same with its width and its temperature fitted to `validation`."""
        q, temperature = vo.calibrate(
            run_keys(self.seed)[2],
            self.q,
            Partial(_logits, self._network(), variables=self.variables),
            *validation,
            num_samples=self.num_samples,
            batch_size=_BATCH_SIZE,
        )
        found = self._replace(q=q, temperature=float(temperature))
        return found._replace(softened=found.fitted(validation) if self.num_samples else None)

    def predictions(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log of the model average, and each image's novelty."""
        fitted, count = self.fitted(), self.num_samples
        log_probs = (
            _log_predictive(fitted.outputs(images), count) if count else self.at_mean(images)[0]
        )
        return np.asarray(log_probs), np.asarray(fitted.novelty(images))

    def at_mean(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The log-probabilities, the logits and the last layer's inputs, with no draws."""
        weights = jax.device_put((self.q.mean, self.variables, self.temperature))
        return _in_batches(functools.partial(_at_mean, self._network(), *weights), images)

    def _network(self) -> nn.Module:
        return MODELS[self.model](len(self.encoding.label_names))


@quick_jit
def entropy(log_probabilities: Any) -> jax.Array:
    """The entropy of each row, in nats."""
    return vo.metrics.entropy(log_probabilities[None]).total


def run_keys(seed: int) -> jax.Array:
    """A run's keys: the second is for training, and the third for prediction."""
    return jax.random.split(jax.random.key(seed), 3)


def _logits(network: nn.Module, params: Any, images: jax.Array, variables: Any) -> Any:
    return network.apply({"params": params, **variables}, images, False)


@functools.partial(quick_jit, static_argnums=1)
def _log_predictive(logits: jax.Array, count: int) -> jax.Array:
    return vo.metrics.log_predictive(logits[:count])


@functools.partial(jax.jit, static_argnums=0)
def _at_mean(network: nn.Module, params: Any, variables: Any, temperature: Any, images: Any) -> Any:
    inputs = []

    def record(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
            inputs.append(args[0])
        return call(*args, **kwargs)

    with nn.intercept_methods(record):
        logits = _logits(network, params, images, variables) / temperature
    return jax.nn.log_softmax(logits), logits, inputs[-1]


def _in_batches(fn: Callable[[np.ndarray], Any], images: np.ndarray) -> Any:
    """All batches have one size, so that one program serves them."""
    size = min(len(images), _BATCH_SIZE)
    batches = (images.take(range(i, i + size), 0, mode="wrap") for i in range(0, len(images), size))
    parts = [jax.device_get(fn(batch)) for batch in batches]
    return jax.tree.map(lambda *xs: np.concatenate(xs)[: len(images)], *parts)
