"""What the regressor and the classifier share: members that each leave out a fold."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_regressor
from sklearn.utils import (
    Tags,
    check_array,
    check_consistent_length,
    check_random_state,
    column_or_1d,
)
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm import tqdm

from vogn_optax._data.examples import Examples, unweighted
from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._fit.problem import capacity
from vogn_optax._prediction.chunks import in_chunks
from vogn_optax._prediction.draws import stack
from vogn_optax._prediction.fitted import Fitted
from vogn_optax._prediction.softening import Softening, fit_softening, soften
from vogn_optax._tables.columns import column_encoder
from vogn_optax._tables.network import TableNetwork
from vogn_optax._tables.rows import canonical_rows
from vogn_optax._training.auto import auto_vogn
from vogn_optax._util.checks import check_number
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import Tree, take
from vogn_optax.linen import fit

_MEMBERS, _DRAWS = 5, 8
# So many of the left-out rows calibrate the members and make the predictions conformal.
_CALIBRATION_ROWS = 4096
_CHUNK_ROWS, _LARGE_TABLE = 256, 16_384
# Tables are padded to a multiple of so many columns, so that folds share their programs.
_COLUMN_STEP = 8


class TableEstimator(BaseEstimator):
    """A subclass says how its targets are read, and what a member's outputs mean."""

    def __init__(
        self,
        *,
        effort: float = 1.0,
        module: Any = None,
        optimizer: Any = None,
        random_state: Any = 0,
        verbose: bool = True,
    ):
        self.effort = effort
        self.module = module
        self.optimizer = optimizer
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fits to a DataFrame or an array, whose rows count by `sample_weight`."""
        check_number("effort", self.effort, positive=True)
        y = validate_data(self, y=y)
        table = self._table(X, reset=True)
        weights = np.ones(len(y)) if sample_weight is None else column_or_1d(sample_weight)
        weights = check_array(weights, ensure_2d=False, dtype=float, ensure_non_negative=True)
        check_consistent_length(table, y, weights)
        rows, weights = canonical_rows(
            table.assign(target=y.astype(float) if is_regressor(self) else y), weights
        )
        if len(rows) < 2:
            raise ValueError(
                f"Fitting needs two rows whose weight is not zero, got {len(rows)} sample(s)."
            )
        self.encoder_ = column_encoder(table).fit(table.iloc[rows])
        x, rng = self._encoded(table.iloc[rows]), check_random_state(self.random_state)
        self._range = x.min(0), x.max(0)
        targets, factors, likelihood, num_outputs = self._read_targets(y, rows, weights)
        examples = Examples(x, targets, np.ones(len(x), bool), weights * factors)
        examples = take(examples, rng.permutation(len(x)))
        folds = np.arange(len(x)) % min(_MEMBERS, len(x))
        self._fit_members(examples, folds, likelihood, num_outputs, rng.randint(2**31 - 1))
        self._calibrate(take(examples, slice(_CALIBRATION_ROWS)), folds[:_CALIBRATION_ROWS])
        return self

    def novelty(self, X: Any) -> np.ndarray:
        """A score for each row, which is high if the row is unlike those that were fitted."""
        return self._answer(_novelty, X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _read_targets(
        self, y: np.ndarray, rows: np.ndarray, weights: np.ndarray
    ) -> tuple[Any, ...]:
        """The targets of `rows`, factors on their weights, the likelihood and its outputs."""
        raise NotImplementedError

    def _fit_members(
        self,
        examples: Examples,
        folds: np.ndarray,
        likelihood: Likelihood,
        num_outputs: int,
        seed: int,
    ) -> None:
        numbers = self.encoder_.output_indices_["pipeline-1"].stop
        rounded = capacity(examples.size)
        amplitude = min(rounded / _LARGE_TABLE, 1) ** 0.5
        module = self.module or TableNetwork(num_outputs, _padded(max(numbers, 1)), amplitude)
        batch_size = 256 if rounded >= _LARGE_TABLE else 128
        steps = max(round(self.effort * max(12 * examples.size**0.5, 200)), 1)
        keys = jax.random.split(jax.random.key(seed), folds.max() + 1)
        self.members_: list[Fitted] = []
        for fold in tqdm(range(len(keys)), "fit", unit="member", delay=5, disable=not self.verbose):
            x, y, _, weights = take(examples, folds != fold)
            member = fit(
                keys[fold],
                module,
                (x, y),
                likelihood=likelihood,
                weights=weights if weights.any() else None,
                validation=False,
                standardize=False,
                optimizer=self.optimizer or auto_vogn,
                num_members=1,
                num_samples=_DRAWS,
                num_steps=steps,
                batch_size=batch_size,
                # Members of a few seconds each are counted by the outer bar alone.
                progress=self.verbose and steps > 5000,
            )
            self.members_.append(member)

    def _calibrate(self, examples: Examples, folds: np.ndarray) -> None:
        """Fits the softening to the draws of the member that has not seen each row."""
        parts = [m.outputs(examples.inputs[folds == i]) for i, m in enumerate(self.members_)]
        places = folds.argsort(kind="stable").argsort()
        draws = jax.tree.map(lambda *x: np.concatenate(x, 1)[:, places].swapaxes(0, 1), *parts)
        self._left_out = Examples(draws, examples.targets, folds, examples.weights)
        # Rows that only fill up a power of two are masked, so that folds share this program too.
        size = capacity(examples.size)
        draws, targets, *_ = unweighted(self._left_out).resized(size)
        softening = fit_softening(
            jax.tree.map(lambda x: x.swapaxes(0, 1), draws),
            targets,
            likelihood=self.members_[0].likelihood,
            mask=np.arange(size) < examples.size,
        )
        self.softening_ = jax.device_get(softening)

    def _table(self, X: Any, reset: bool) -> pd.DataFrame:
        """`X` with its columns in the order of the fit, and named by their places."""
        if not isinstance(X, pd.DataFrame):
            X = check_array(X, dtype=None, ensure_all_finite="allow-nan", estimator=self)
        elif not reset and set(names := getattr(self, "feature_names_in_", ())) == set(X):
            X = X[names]
        validate_data(self, X, reset=reset, skip_check_array=True)
        table = pd.DataFrame(X).infer_objects()
        return table.set_axis([f"x{i}" for i in range(table.shape[1])], axis=1)

    def _encoded(self, table: pd.DataFrame) -> np.ndarray:
        x = np.asarray(self.encoder_.transform(table), np.float32)
        return x if self.module else np.pad(x, ((0, 0), (0, _padded(x.shape[1]) - x.shape[1])))

    def _answer(self, fn: Callable[..., Tree], X: Any, option: Any = None, y: Any = None) -> Any:
        """`fn(likelihood, draws, option or y)`, for draws shaped (members, samples, rows, ...)."""
        check_is_fitted(self)
        x = self._encoded(self._table(X, reset=False))
        data = x, np.sum((x - x.clip(*self._range)) ** 2, 1), y
        members = [dataclasses.replace(member, _posteriors=None) for member in self.members_]
        run = functools.partial(_of_members, fn, members, self.softening_, option)
        return np.asarray(in_chunks(run, data, _CHUNK_ROWS, 0), float)

    def _answer_left_out(self, fn: Callable[..., Tree], option: Any = None) -> np.ndarray:
        """`_answer` for the calibration rows, each from the one member that left it out."""
        run = functools.partial(_of_draws, fn, self.members_[0].likelihood, self.softening_, option)
        return np.asarray(in_chunks(run, self._left_out.inputs, _CHUNK_ROWS, 0), float)


def pooled(draws: Tree) -> Tree:
    """The members' draws as those of one model."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), draws)


def _novelty(likelihood: Likelihood, draws: Tree, _: None) -> jax.Array:
    return likelihood.novelty(pooled(draws))


def _padded(count: int) -> int:
    return -(-count // _COLUMN_STEP) * _COLUMN_STEP


@jit_arrays
def _of_members(
    fn: Any, members: list[Fitted], softening: Softening, option: Any, data: Any
) -> Any:
    (x, squared_distance, y), likelihood = data, members[0].likelihood
    draws = jax.lax.map(lambda member: member.outputs(x), stack(members))
    if fn is not _novelty:
        draws = jax.vmap(lambda own: soften(own, softening, likelihood))(draws)
        if not likelihood.has_classes:
            # Beyond a column's range the members go on alike, which does not make them right.
            draws = jax.vmap(lambda own: likelihood.softened(own, 1.0, squared_distance))(draws)
    return fn(likelihood, draws, option if y is None else y)


@jit_arrays
def _of_draws(
    fn: Any, likelihood: Likelihood, softening: Softening, option: Any, rows: Tree
) -> Any:
    draws = soften(jax.tree.map(lambda x: x.swapaxes(0, 1), rows), softening, likelihood)
    return fn(likelihood, take(draws, None), option)
