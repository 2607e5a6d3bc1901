"""Trains a network with one method, and predicts with it."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import vogn_optax as vo
from vogn_optax._command import hosts
from vogn_optax._command.batches import epoch_batches
from vogn_optax._command.data import Dataset
from vogn_optax._command.errors import InputError
from vogn_optax._command.models import MODELS
from vogn_optax._command.options import VOGN_OPTIONS

_SHARED_SETTINGS = ("model", "augment", "seed", "epochs")
_OWN_SETTINGS = {
    "vogn": ("learning_rate", "augmentation_factor", "num_samples", *VOGN_OPTIONS),
    "adam": ("adam_learning_rate",),
}
_PREDICTION_BATCH = 250


class Trainer:
    """One method's run. Both methods get the same start, batches and schedule."""

    def __init__(self, method: str, data: Dataset, options: argparse.Namespace):
        self._method, self._data, self._options = method, data, options
        self._mesh, self._model = hosts.whole_mesh(), MODELS[options.model](data.classes)
        size = len(data.train.labels)
        self._batch_size = self._device_multiple(min(options.batch_size, size))
        steps = options.epochs * -(-size // self._batch_size)
        init_key, self._train_key, self._test_key = jax.random.split(
            jax.random.key(options.seed), 3
        )
        variables = jax.jit(self._model.init, static_argnums=2)(
            init_key, data.train.images[:1], False
        )
        if method == "vogn":
            tx = self._vogn(size, steps, vo.linen.batch_norm_mask(variables))
            self._step = vo.linen.make_train_step(
                _loss,
                num_samples=options.num_samples,
                mesh=self._mesh if self._mesh.size > 1 else None,
                sync_batch_norm=True,
            )
        else:
            tx = optax.adam(optax.cosine_decay_schedule(options.adam_learning_rate, steps))
            self._step = _adam_step
        create = functools.partial(vo.linen.TrainState.create, apply_fn=self._model.apply, tx=tx)
        state = jax.jit(create)(params=variables.pop("params"), variables=variables)
        self._state, self._epoch, self.seconds = hosts.place(state, self._mesh), 0, 0.0
        if options.checkpoint:
            self._resume()

    def train(self, progress: Callable[[str, int, float], None]) -> None:
        """Runs the epochs that remain."""
        options = self._options
        step = jax.jit(
            lambda key, state, batch: self._step(
                jax.random.fold_in(jax.random.wrap_key_data(key), state.step), state, batch
            )
        )
        key = hosts.place(jax.random.key_data(self._train_key), self._mesh)
        for epoch in range(self._epoch, options.epochs):
            start, losses = time.perf_counter(), []
            for batch in epoch_batches(
                self._data.train, self._batch_size, options.augment, options.seed, epoch
            ):
                self._state, loss = step(
                    key, self._state, hosts.place(batch, self._mesh, split=True)
                )
                losses.append(loss)
                # One step in flight keeps the devices busy; more can deadlock CPU collectives.
                jax.block_until_ready(losses[-2:-1])
            mean_loss = float(np.mean(jax.device_get(losses)))
            self.seconds += time.perf_counter() - start
            if not np.isfinite(mean_loss):
                flag = "--learning-rate" if self._method == "vogn" else "--adam-learning-rate"
                raise InputError(f"{self._method} diverged in epoch {epoch + 1}; lower {flag}")
            if options.checkpoint:
                folder, tree = options.checkpoint / self._method, (self._state, self.seconds)
                vo.checkpoint.save(folder, epoch + 1, tree, settings=self._settings())
            progress(self._method, epoch + 1, mean_loss)
        if options.checkpoint and self._method == "vogn":
            path = options.checkpoint / "posterior"
            if not path.exists():
                vo.checkpoint.save_posterior(path, self._posterior(), self._state.variables)

    def logits(self, *image_sets: np.ndarray) -> list[np.ndarray]:
        """For each set of images the logits, shaped (samples, images, classes)."""
        is_sampled = self._method == "vogn" and self._options.num_samples > 0

        def forward(q: vo.Gaussian, variables: Any, images: jax.Array) -> jax.Array:
            predict = vo.predict(
                lambda params, x: self._model.apply({"params": params, **variables}, x, False),
                self._options.test_samples if is_sampled else 0,
            )
            return predict(self._test_key, q, images)

        run = jax.jit(forward, out_shardings=NamedSharding(self._mesh, PartitionSpec()))
        params, images = self._state.params, np.concatenate(image_sets)
        q = self._posterior() if is_sampled else vo.Gaussian(params, optax.tree.zeros_like(params))
        size = self._device_multiple(min(len(images), _PREDICTION_BATCH * self._mesh.size))
        parts = [
            np.asarray(run(q, self._state.variables, hosts.place(part, self._mesh, split=True)))
            for part in np.resize(images, (-(-len(images) // size), size, *images.shape[1:]))
        ]
        ends = np.cumsum([len(image_set) for image_set in image_sets])
        return np.split(np.concatenate(parts, axis=1), ends, axis=1)[:-1]

    def _vogn(self, size: int, steps: int, mask: Any) -> optax.GradientTransformation:
        options = self._options
        given = {name: v for name in VOGN_OPTIONS if (v := getattr(options, name)) is not None}
        try:
            return vo.vogn(
                optax.cosine_decay_schedule(options.learning_rate, steps),
                size,
                augmentation_factor=options.augmentation_factor,
                deterministic=mask if any(jax.tree.leaves(mask)) else None,
                **given,
            )
        except ValueError as error:
            raise InputError(str(error)) from error

    def _resume(self) -> None:
        folder, template = self._options.checkpoint / self._method, (self._state, self.seconds)
        try:
            self._epoch, (self._state, self.seconds) = vo.checkpoint.restore(
                folder, template, settings=self._settings()
            )
        except ValueError as error:
            raise InputError(str(error)) from error
        posterior = self._options.checkpoint / "posterior"
        if self._method == "vogn" and self._epoch < self._options.epochs and posterior.exists():
            raise InputError(
                f"{posterior} is from a finished run and this one is not; move it away"
            )

    def _settings(self) -> dict[str, Any]:
        names = (*_SHARED_SETTINGS, *_OWN_SETTINGS[self._method], "batch_size")
        return {"data": self._data.fingerprint()} | {n: getattr(self._options, n) for n in names}

    def _posterior(self) -> vo.Gaussian:
        return jax.jit(vo.posterior)(self._state.opt_state, self._state.params)

    def _device_multiple(self, count: int) -> int:
        return -(-count // self._mesh.size) * self._mesh.size


def _loss(model: Callable[..., jax.Array], batch: Any) -> jax.Array:
    images, labels = batch
    return _cross_entropy(model(images, True), labels)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _adam_step(key: jax.Array, state: Any, batch: Any) -> tuple[Any, jax.Array]:
    def loss_fn(params: Any) -> tuple[jax.Array, Any]:
        images, labels = batch
        logits, variables = state.apply_fn(
            {"params": params, **state.variables}, images, True, mutable=list(state.variables)
        )
        return _cross_entropy(logits, labels), variables

    (loss, variables), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, variables=variables), loss
