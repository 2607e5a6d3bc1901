"""One method's call of `fit`, and the record of it that a checkpoint folder keeps."""

import itertools
import time
from typing import Any

import jax

import vogn_optax as vo
from vogn_optax._command import hosts, memory, migration
from vogn_optax._command.batches import epoch_batches
from vogn_optax._command.classifier import Classifier, run_keys
from vogn_optax._command.data import Dataset
from vogn_optax._command.errors import InputError, from_input
from vogn_optax._command.models import MODELS
from vogn_optax._command.recipes import Recipe


class Run:
    """Both methods get the same start and the same batches.

    `fit` keeps its steps in `DIR/fit/METHOD`. Beside them is a record of the flags and the
    seconds, whose step is 1 once the run is finished.

    Attributes:
        is_finished: Whether no step remains.
        seconds: The time of the call of `fit` that finished it, with compilation.
    """

    def __init__(self, method: str, data: Dataset, recipe: Recipe):
        options = recipe.options
        self._method, self._data, self._options = method, data, options
        self._settings = recipe.settings(method) | {"data": data.fingerprint()}
        hosts.check_agreement(
            [self._settings, options.test_samples, options.checkpoint is None],
            "the hosts differ in their flags or their training images; give each the same flags "
            "and the whole of the data, from which it takes its own share",
        )
        self._model, images = MODELS[options.model](data.classes), data.train.images
        self._batch_size = min(options.batch_size, len(images))
        memory.check_model(self._model, options.model, images.shape[1:], self._batch_size)
        self._steps = options.epochs * -(-len(images) // self._batch_size)
        variables = jax.eval_shape(lambda: self._model.init(jax.random.key(0), images[:1], False))
        self._tx = recipe.optimizer(method, len(images), self._steps, variables)
        self.is_finished, self.seconds, self._folder = False, 0.0, None
        if options.checkpoint:
            self._folder = options.checkpoint / "fit" / method
            self._record = options.checkpoint / "fit" / f"{method}-record"
            with from_input():
                self._resume(self._folder, recipe, variables)

    def train(self) -> Classifier:
        """The trained network, not yet calibrated. Adam's has a standard deviation of 0."""
        options, train, is_vogn = self._options, self._data.train, self._method == "vogn"
        batches = itertools.chain.from_iterable(
            epoch_batches(train, self._batch_size, options.augment, options.seed, epoch)
            for epoch in range(options.epochs)
        )
        start = time.perf_counter()
        with from_input():
            fitted = vo.linen.fit(
                run_keys(options.seed)[1],
                self._model,
                batches,
                likelihood=vo.likelihoods.Categorical(),
                standardize=False,
                optimizer=self._tx,
                num_members=1,
                num_samples=1 if is_vogn else 0,
                train_samples=options.num_samples if is_vogn else 0,
                num_steps=self._steps,
                data_size=len(train.labels),
                checkpoint=self._folder,
                mesh=hosts.whole_mesh(),
                progress=jax.process_index() == 0,
            )
        if not self.is_finished:
            self.is_finished, self.seconds = True, self.seconds + time.perf_counter() - start
            if options.checkpoint:
                self._keep_record()
        q, variables = jax.device_get((fitted.posteriors[0], fitted.states[0]))
        count = options.test_samples if is_vogn and options.num_samples else 0
        return Classifier(q, variables, options.model, self._data.encoding, count, options.seed)

    def _keep_record(self) -> None:
        step = int(self.is_finished)
        vo.checkpoint.save(self._record, step, self.seconds, settings=self._settings)

    def _resume(self, steps_folder: Any, recipe: Recipe, variables: Any) -> None:
        if self._holds_run(self._record):
            step, self.seconds = vo.checkpoint.restore(self._record, self.seconds)
            self.is_finished = step == 1
            return
        earlier = migration.folders(self._options.checkpoint, self._method, recipe.is_migrated)
        for folder, is_first_release in earlier:
            if self._holds_run(folder, migration.settings if is_first_release else dict):
                epoch, run, self.seconds = migration.restore(
                    folder, self._method, self._tx, variables, is_first_release
                )
                self.is_finished = epoch == self._options.epochs
                if vo.checkpoint.load_settings(steps_folder) is None:
                    step = epoch * self._steps // self._options.epochs
                    vo.checkpoint.save(steps_folder, step, run, settings={})
                break
        self._keep_record()

    def _holds_run(self, folder: Any, upgraded: Any = dict) -> bool:
        """Whether `folder` holds a checkpoint. Raises if it is another run's."""
        stored = vo.checkpoint.load_settings(folder)
        hosts.check_agreement(
            stored, f"the hosts see different contents in {folder}; use a folder that all share"
        )
        changed = {k: v for k, v in upgraded(stored or {}).items() if self._settings.get(k) != v}
        # The fingerprint would mean nothing to the user, and any other flag explains more.
        if name := next((name for name in changed if name != "data"), None):
            raise InputError(
                f"{folder} is from a run with {name}={changed[name]!r}, not "
                f"{self._settings.get(name)!r}; give the same flags, or use another folder"
            )
        if changed:
            raise InputError(
                f"{folder} is from a run on other training images; give the same --data and "
                "--channels, or use another folder"
            )
        return stored is not None
