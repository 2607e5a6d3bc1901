"""scikit-learn estimators for raw tables, with nothing to tune. They need the extra `sklearn`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._distributions.likelihoods import Categorical, NormalMixture
from vogn_optax._prediction.softening import Softening, soften
from vogn_optax._tables import conformal
from vogn_optax._tables.estimator import TableEstimator, pooled
from vogn_optax._tables.rows import is_tame
from vogn_optax._util.checks import check_number
from vogn_optax._util.trees import Tree

__all__ = ["VognClassifier", "VognRegressor"]


class VognRegressor(RegressorMixin, TableEstimator):
    """A whole distribution of the target for each row, which may be skewed or have heavy tails.

    Five Bayesian networks each leave out a fifth of the rows, and give a mixture of four normals.
    The table may hold text, categories, dates, booleans and missing values.

    Args:
        effort: A factor on the training steps, and so on the time.
        module: A linen module of your own, from the encoded columns to 12 outputs.
        optimizer: In place of `auto_vogn`, as `vogn_optax.fit` takes it.
        random_state: A seed, a `RandomState` or None.
        verbose: False hides the progress of a long fit.

    Attributes:
        members_: A `Fitted` for each fold, of the encoded columns and the standardised target.
        encoder_: The `ColumnTransformer` that encodes them.
    """

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Each row's expected target, and with `return_std` the target's standard deviation too."""
        mean = self._in_units(self._answer(_mean, X))
        return (mean, self._unit * self._answer(_stddev, X)) if return_std else mean

    def predict_quantiles(self, X: Any, levels: Any) -> np.ndarray:
        """The model's quantiles, with a column for each level. They are not conformal."""
        levels = check_array(np.atleast_1d(levels), ensure_2d=False, input_name="levels")
        for level in levels:
            check_number("levels", level, positive=True, below=1)
        return self._in_units(self._answer(_quantiles, X, levels))

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of conformal intervals. They cover about `level` for any model.

        With fewer than `level / (1 - level)` training rows, the ends are infinite.
        """
        check_number("level", level, positive=True, below=1)
        levels = np.array([1 - level, 1 + level]) / 2
        new = self._answer(_quantiles_of_each, X, levels).transpose(1, 2, 0)
        left_out = self._answer_left_out(_quantiles_of_each, levels)[:, 0].T
        _, targets, member, _ = self._left_out
        lower, upper = self._in_units(conformal.interval(left_out, targets, member, new, level)).T
        return lower, upper

    def log_prob(self, X: Any, y: Any) -> np.ndarray:
        """The log-density of each row's target."""
        check_is_fitted(self)
        check_consistent_length(X, y := column_or_1d(y, dtype=float))
        return self._answer(_log_prob, X, y=(y - self._shift) / self._unit) - np.log(self._unit)

    def _read_targets(
        self, y: np.ndarray, rows: np.ndarray, weights: np.ndarray
    ) -> tuple[Any, ...]:
        y, likelihood = (
            check_array(y[rows].astype(float), ensure_2d=False, input_name="y"),
            NormalMixture(),
        )
        scaling = likelihood.target_scaling(y[is_tame(y)]) or (0, 1)
        self._shift, self._unit = map(float, scaling)
        targets = ((y - self._shift) / self._unit).clip(-1e6, 1e6)
        return targets, is_tame(y), likelihood, 3 * likelihood.num_components

    def _in_units(self, values: np.ndarray) -> np.ndarray:
        return self._shift + self._unit * values


class VognClassifier(ClassifierMixin, TableEstimator):
    """Calibrated probabilities for each row, which soften where the model knows little.

    Five Bayesian networks each leave out a fifth of the rows. The table may hold text, categories,
    dates, booleans and missing values, and the labels may be of any type.

    Args:
        effort: A factor on the training steps, and so on the time.
        module: A linen module of your own, from the encoded columns to a logit for each class.
        optimizer: In place of `auto_vogn`, as `vogn_optax.fit` takes it.
        class_weight: A dict of each label's weight, or "balanced".
        random_state: A seed, a `RandomState` or None.
        verbose: False hides the progress of a long fit.

    Attributes:
        classes_: The labels, in the order of the probabilities' columns.
        members_: A `Fitted` for each fold, of the encoded columns.
        encoder_: The `ColumnTransformer` that encodes them.
    """

    def __init__(
        self,
        *,
        effort: float = 1.0,
        module: Any = None,
        optimizer: Any = None,
        class_weight: Any = None,
        random_state: Any = 0,
        verbose: bool = True,
    ):
        super().__init__(
            effort=effort,
            module=module,
            optimizer=optimizer,
            random_state=random_state,
            verbose=verbose,
        )
        self.class_weight = class_weight

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each row."""
        places = self.predict_proba(X).argmax(1)
        return self.classes_[places]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities, with a column for each of `classes_`."""
        probabilities = self._answer(_mean, X)
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict_set(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Conformal sets of labels, as booleans with a column for each of `classes_`.

        They hold the true label about `level` of the time for any model. A set is empty where no
        label is as likely as the true ones usually are.
        """
        check_number("level", level, positive=True, below=1)
        new = self._answer(_mean_of_each, X).swapaxes(0, 1)
        _, labels, member, _ = self._left_out
        left_out = self._answer_left_out(_mean_of_each)[np.arange(len(labels)), 0, labels]
        return conformal.label_sets(left_out, member, new, level)

    def _read_targets(
        self, y: np.ndarray, rows: np.ndarray, weights: np.ndarray
    ) -> tuple[Any, ...]:
        check_classification_targets(y)
        self.classes_, labels = np.unique(y[rows], return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"A classifier needs two classes, and got one class: {self.classes_}.")
        factors = compute_class_weight(
            self.class_weight, classes=self.classes_, y=y[rows], sample_weight=weights
        )
        return labels, factors[labels], Categorical(), len(self.classes_)


def _together(likelihood: Likelihood, draws: Tree) -> Tree:
    """The members' draws, halfway to their common mean.

    Each member is calibrated by itself, so a plain mixture would count their errors twice.
    """
    if likelihood.has_classes:
        return soften(pooled(draws), Softening(width=0.5))
    means = likelihood.mean(draws).mean(1, keepdims=True)[..., None]
    return likelihood.smoothed(
        pooled(draws._replace(means=draws.means - (means - means.mean(0)) / 2))
    )


def _mean(likelihood: Likelihood, draws: Tree, _: None) -> jax.Array:
    return likelihood.mean(_together(likelihood, draws)).mean(0)


def _stddev(likelihood: Likelihood, draws: Tree, _: None) -> jax.Array:
    return likelihood.stddev(_together(likelihood, draws))


def _mean_of_each(likelihood: Likelihood, draws: Tree, _: None) -> jax.Array:
    return likelihood.mean(draws).mean(1).swapaxes(0, 1)


def _quantiles(likelihood: Likelihood, draws: Tree, levels: jax.Array) -> jax.Array:
    return likelihood.quantiles(_together(likelihood, draws), levels).T


def _quantiles_of_each(likelihood: Likelihood, draws: Tree, levels: jax.Array) -> jax.Array:
    each = jax.lax.map(lambda own: likelihood.quantiles(likelihood.smoothed(own), levels), draws)
    return jnp.moveaxis(each, -1, 0)


def _log_prob(likelihood: Likelihood, draws: Tree, targets: jax.Array) -> jax.Array:
    each = jax.vmap(likelihood.log_prob, (0, None))(_together(likelihood, draws), targets)
    return jax.nn.logsumexp(each, 0, 1 / len(each))
