"""A trained network with all that it needs to predict from images as the user's files had them."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import vogn_optax as vo
from vogn_optax._command import hosts
from vogn_optax._command.data import Split
from vogn_optax._command.images import Encoding
from vogn_optax._command.models import MODELS

_IMAGES_PER_DEVICE = 250


class Classifier(NamedTuple):
    """A posterior and its network. With `num_samples` 0 it predicts with the mean alone."""

    q: Any
    variables: Any
    model: str
    encoding: Encoding
    num_samples: int
    seed: int
    temperature: float = 1.0

    def save(self, path: Any) -> None:
        """Stores it as a posterior whose settings hold the other fields."""
        fields: dict[str, Any] = self._asdict() | {"encoding": self.encoding._asdict()}
        q, variables = fields.pop("q"), fields.pop("variables")
        vo.checkpoint.save_posterior(path, q, variables, settings={"classifier": fields})

    @classmethod
    def load(cls, path: Any) -> "Classifier":
        """What `save` stored."""
        q, variables = vo.checkpoint.load_posterior(path)
        fields = (vo.checkpoint.load_settings(path) or {}).get("classifier")
        if fields is None:
            raise ValueError(
                f"{path} does not name its model, pixel scaling and labels. If the vogn-optax "
                "command wrote it, move it away and repeat that command: the finished run stores "
                "it anew without training. Otherwise open it with checkpoint.load_posterior."
            )
        return cls(q, variables or {}, **fields | {"encoding": Encoding(**fields["encoding"])})

    def calibrated(self, validation: Split) -> "Classifier":
        """The same with its width and its temperature fitted to `validation`."""
        q, temperature = vo.calibrate(
            self._key(),
            self.q,
            self._apply_fn(self.variables),
            *validation,
            num_samples=self.num_samples,
            batch_size=_IMAGES_PER_DEVICE,
        )
        # Each host has fitted them on a device of its own, and rounding must not set them apart.
        q, temperature = hosts.from_first_host((q, temperature))
        return self._replace(q=q, temperature=float(temperature))

    def log_probabilities(self, images: np.ndarray, mesh: Mesh) -> np.ndarray:
        """The log of the model average, shaped (images, classes). Each batch has the same draws."""

        def forward(q: Any, variables: Any, images: jax.Array) -> jax.Array:
            apply_fn = self._apply_fn(variables)
            predict = vo.predict(
                lambda *args: apply_fn(*args) / self.temperature,
                self.num_samples,
                average="softmax",
            )
            return predict(self._key(), q, images)

        run = jax.jit(forward, out_shardings=NamedSharding(mesh, PartitionSpec()))
        weights = hosts.place((self.q, self.variables), mesh)
        size = hosts.device_multiple(min(len(images), _IMAGES_PER_DEVICE * mesh.size), mesh)
        batches = np.resize(images, (-(-len(images) // size), size, *images.shape[1:]))
        parts = [np.asarray(run(*weights, hosts.place(x, mesh, split=True))) for x in batches]
        return np.concatenate(parts)[: len(images)]

    def _apply_fn(self, variables: Any) -> Any:
        network = MODELS[self.model](len(self.encoding.label_names))
        return lambda params, images: network.apply({"params": params, **variables}, images, False)

    def _key(self) -> jax.Array:
        return run_keys(self.seed)[2]


def entropy(log_probabilities: Any) -> jax.Array:
    """The entropy of each row, in nats."""
    return vo.metrics.entropy(log_probabilities[None]).total


def run_keys(seed: int) -> jax.Array:
    """A run's keys: for the first weights, for training, and for prediction."""
    return jax.random.split(jax.random.key(seed), 3)
