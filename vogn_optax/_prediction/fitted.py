"""The result of `fit`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._data.examples import Examples, read_examples, unweighted
from vogn_optax._data.inputs import Columns, read_batch
from vogn_optax._data.scaling import Scaling
from vogn_optax._distributions.likelihood import Likelihood, check_likelihood
from vogn_optax._distributions.protocol import Distribution
from vogn_optax._jaxpr.closures import keyed, trace_key
from vogn_optax._jaxpr.walk import multiply_adds
from vogn_optax._prediction.chunks import chunk_size, in_chunks
from vogn_optax._prediction.draws import (
    Draws,
    draws_from,
    outputs_of,
    plain_evaluate,
    stack,
    unstack,
)
from vogn_optax._prediction.fingerprint import probe_like
from vogn_optax._prediction.predict_loops import members
from vogn_optax._prediction.softening import Softening, fit_softening, soften
from vogn_optax._util.checks import check_count, check_number, typed_key
from vogn_optax._util.jit_arrays import jit_arrays, join_arrays, split_arrays
from vogn_optax._util.trees import Tree, is_traced, take

NUM_DRAWS, NUM_SOFTENED_DRAWS = 32, 8
# A quantile is found by bisection, which for each draw may cost as much as so many products.
_WORK_OF_QUANTILES = 10**5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """A mixture of networks, as `fit` and `load` return it. It keeps its draws of the weights.

    Its methods take a batch of inputs like those that it was fitted to, and answer in the targets'
    units. Each compiles once, for any number of rows, and works under `jax.jit` and `jax.grad`. It
    is a pytree, so a jitted function that takes one does not compile again for the next fit.

    Attributes:
        likelihood: The likelihood.
        settings: JSON values of your own, from `save`.

    Examples:
        >>> q = vo.Gaussian(jnp.array([1.0, 2.0]), jnp.full(2, 1e-3))
        >>> fitted = vo.Fitted.from_posterior(
        ...     jax.random.key(0), q, lambda w, x: x @ w, likelihood=vo.likelihoods.Normal(0.5)
        ... )
        >>> lower, upper = fitted.interval(jnp.eye(2), 0.95)
        >>> print(fitted.predict(jnp.eye(2)).round(1), lower.round(1), upper.round(1))
        [1. 2.] [0. 1.] [2. 3.]
    """

    likelihood: Likelihood
    _evaluate: Callable[..., Tree]
    _scaling: Scaling
    _draws: Draws
    _softening: Softening | None = None
    # The members: stacked Gaussians, or where Markov chains stand.
    _posteriors: Any = None
    _chains: Any = None
    _columns: Columns = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # For each type of inputs so far: a probe of that type, the network's trace, and a chunk's rows.
    _traces: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_posterior(
        cls,
        key: Any,
        q: Distribution | Sequence[Distribution],
        apply_fn: Callable[..., Tree],
        *,
        likelihood: Likelihood,
        validation: Any = None,
        level: float = 1.0,
        state: Tree = None,
        num_samples: int | None = None,
    ) -> "Fitted":
        """A fitted model from a posterior that you have trained, calibrated or loaded.

        Args:
            key: A random key, for the draws.
            q: A posterior, or a list of them of one kind.
            apply_fn: `apply_fn(params, inputs)`, or with a state `apply_fn(params, inputs, state)`.
            likelihood: One of `likelihoods`.
            validation: `(inputs, targets)` that training has not seen. The model then fits its
                temperature or noise, and softens where the draws disagree, as in `fit_softening`.
            level: The temperature or the noise level from `calibrate`.
            state: Further arrays that are to be saved, such as running statistics.
            num_samples: How many draws to keep of each posterior: 8 with validation data, else 32.
        """
        if num_samples is None:
            num_samples = NUM_DRAWS if validation is None else NUM_SOFTENED_DRAWS
        check_likelihood(likelihood)
        check_number("level", level, positive=True)
        check_count("num_samples", num_samples, 1)
        qs = members(q)
        stacked = stack(qs), stack([state] * len(qs)), jnp.full(len(qs), level * 1.0)
        draws = draws_from(typed_key(key), *stacked, num_samples * len(qs))
        draws, posteriors = on_one_device((draws, stacked[0]))
        fitted = cls(likelihood, plain_evaluate(apply_fn), Scaling({}), draws, None, posteriors)
        return fitted if validation is None else softened(fitted, read_examples(validation, None))

    @property
    def posteriors(self) -> list[Distribution]:
        """Each member's calibrated Gaussian. Markov chains have only draws, and none."""
        return unstack(self._posteriors, self._num_posteriors)

    @property
    def states(self) -> list[Tree]:
        """The running statistics that go with each of `posteriors`."""
        return unstack(self._draws.state, self._num_posteriors)

    @property
    def level(self) -> jax.Array:
        """The typical temperature, or the factor on the noise. For `Normal()` it is the noise."""
        level = jnp.median(self._draws.level, 0) * (self._softening or Softening()).level
        unit = self._scaling.unit
        return level if unit is None else self.likelihood.level_in_units(level, unit)

    def predict(self, inputs: Any) -> jax.Array:
        """The probabilities of the classes, or the expected targets."""
        return self._run(_predict, inputs)

    def stddev(self, inputs: Any) -> jax.Array:
        """The standard deviation of a new target, or of a class's probability."""
        return self._run(_stddev, inputs)

    def quantiles(self, inputs: Any, levels: Any) -> jax.Array:
        """Those of a new target, or of a class's probability, shaped (*levels, inputs, ...)."""
        levels = levels if is_traced(levels) else np.asarray(levels, float)
        if not is_traced(levels) and not np.all((levels > 0) & (levels < 1)):
            raise ValueError(f"levels must be probabilities between 0 and 1, got {levels}.")
        return self._run(_quantiles, inputs, levels, axis=np.ndim(levels))

    def interval(self, inputs: Any, level: float = 0.9) -> tuple[jax.Array, jax.Array]:
        """The ends of the central interval for a new target, or for a class's probability."""
        check_number("level", level, positive=True, below=1)
        return self._run(_interval, inputs, jnp.asarray(level))

    def log_prob(self, inputs: Any, targets: Any) -> jax.Array:
        """The log-probability or log-density of each label, and 0 for one that is missing."""
        targets = read_batch(targets)
        given = Examples(read_batch(inputs, self._columns), targets, targets == targets, None)
        scaled = self._scaling.examples(self.likelihood, given)
        log_probs = self._map(_log_prob, scaled.inputs, None, (scaled.targets, scaled.mask))
        if not is_traced(log_probs) and np.isnan(log_probs).any():
            # Only outside `jit` can the likelihood say what is wrong with the targets.
            self.likelihood.counted(take(self.outputs(inputs), 0), targets, given.mask)
        return log_probs

    def novelty(self, inputs: Any) -> jax.Array:
        """A score for each input, high if it is unfamiliar, as from `metrics.novelty`."""
        return self._run(_novelty, inputs)

    def draws(self, key: Any, inputs: Any, num_samples: int = 1) -> jax.Array:
        """What `predict` averages, shaped (samples, inputs, ...). Each row is one whole function.

        The same key gives the same functions at any inputs. They are chosen among the kept draws,
        and repeat only if you ask for more than there are.
        """
        check_count("num_samples", num_samples, 1)
        # A classifier's softening needs all the draws, and a regression's leaves the means alone.
        needs_all = self._softening is not None and self.likelihood.has_classes
        draws, rows = _choose(
            typed_key(key), None if needs_all else self._draws, len(self._draws.member), num_samples
        )
        chosen = self if needs_all else dataclasses.replace(self, _draws=draws, _softening=None)
        return chosen._run(_means, inputs, rows, axis=1)

    def outputs(self, inputs: Any) -> Tree:
        """The kept draws' logits, or means and noise, for `metrics`: (samples, inputs, ...)."""
        return self._run(_outputs, inputs, axis=1)

    def save(self, path: Any, *, settings: dict[str, Any] | None = None) -> None:
        """Stores all but the network's code in a new folder, with JSON `settings` of your own."""
        from vogn_optax._prediction.stored import write_fitted

        names = [field.name for field in dataclasses.fields(self)]
        parts = {name.lstrip("_"): getattr(self, name) for name in names}
        parts["probe"] = next((probe for probe, *_ in self._traces.values()), None)
        write_fitted(path, parts | ({} if settings is None else {"settings": settings}))

    def export(
        self, inputs: Any, fn: Callable[[Any], Any] | None = None, **options: Any
    ) -> jax.export.Exported:
        """`predict` for batches of any size, with the weights inside. Running it needs only JAX.

        Args:
            inputs: A batch, for its shapes and dtypes.
            fn: Another function to export, such as `lambda x: (f.predict(x), f.interval(x))`.
            **options: Keywords of `jax.export.export`. `platforms` are CPU, CUDA and TPU.
        """
        (rows,) = jax.export.symbolic_shape("batch")
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), jnp.result_type(x)),
            read_batch(inputs, self._columns),
        )
        options.setdefault("platforms", ("cpu", "cuda", "tpu"))
        return jax.export.export(jax.jit(fn or self.predict), **options)(shapes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_traces": {}}

    def __repr__(self) -> str:
        return f"Fitted({self.likelihood}, {len(self._draws.member)} draws)"

    @property
    def _num_posteriors(self) -> int:
        return next(map(len, jax.tree.leaves(self._posteriors)), 0)

    def _run(self, fn: Any, inputs: Any, option: Any = None, axis: int = 0) -> Any:
        return self._map(
            fn, self._scaling.inputs(read_batch(inputs, self._columns)), option, axis=axis
        )

    def _map(self, fn: Any, x: Tree, option: Any, labels: Any = None, axis: int = 0) -> Any:
        _, trace, work = self._trace(x)
        model = keyed(trace, self._evaluate), self.likelihood, self._scaling, self._draws
        run = functools.partial(_compiled, fn, model, self._softening, option)
        work += _WORK_OF_QUANTILES * (fn in (_quantiles, _interval))
        return in_chunks(run, (x, labels), chunk_size(work * len(self._draws.member)), axis)

    def _trace(self, x: Tree) -> tuple[Any, ...]:
        """Traces once for each model, so that a new one sees what its function reads now."""
        leaves, structure = jax.tree.flatten(x)
        types = structure, *((leaf.shape[1:], jnp.result_type(leaf)) for leaf in leaves)
        if types not in self._traces:
            probe, draws = probe_like(x), self._draws
            trace = trace_key(_first_draw, self._evaluate, draws.params, draws.state, probe)
            self._traces[types] = probe, trace, multiply_adds(trace.jaxpr)
        return self._traces[types]


def _flatten(fitted: Fitted) -> tuple[Any, Any]:
    fields = [getattr(fitted, field.name) for field in dataclasses.fields(fitted)[:-1]]
    return split_arrays(tuple(fields))


jax.tree_util.register_pytree_node(
    Fitted, _flatten, lambda static, leaves: Fitted(*join_arrays(leaves, static))
)


def read_fitted(path: Any, evaluate: Callable[..., Tree], params: Tree, state: Tree) -> Fitted:
    """What `save` stored, with its trees arranged like `params` and `state`, if given."""
    from vogn_optax._prediction.stored import read_fields

    *fields, probe = read_fields(path, evaluate, params, state)
    fitted = Fitted(*fields)
    if probe is not None:
        fitted._trace(probe)
    return fitted


def softened(fitted: Fitted, validation: Examples) -> Fitted:
    """`fitted` with the softening that suits `validation`."""
    likelihood, scaling = fitted.likelihood, fitted._scaling
    x, y, mask, _ = scaling.examples(likelihood, unweighted(validation))
    draws = dataclasses.replace(fitted, _softening=None)._map(_unshifted, x, None, axis=1)
    softening = fit_softening(draws, y, likelihood=scaling.for_examples(likelihood), mask=mask)
    return dataclasses.replace(fitted, _softening=softening)


def on_one_device(tree: Tree) -> Tree:
    """`tree` off its mesh, but for arrays that are split, so that it can be exported."""

    def moved(x: Any) -> Any:
        is_copied = not is_traced(x) and x.is_fully_replicated and len(x.sharding.device_set) > 1
        return jnp.asarray(np.asarray(x)) if is_copied else x

    return jax.tree.map(moved, tree)


def _first_draw(evaluate: Callable[..., Tree], params: Tree, state: Tree, x: Tree) -> Tree:
    return evaluate(*take((params, state), 0), x)


@jit_arrays
def _compiled(fn: Any, model: Any, softening: Softening | None, option: Any, data: Any) -> Any:
    (evaluate, likelihood, scaling, draws), (x, labels) = model, data
    # A large shift would round the draws' differences away, so it comes last, or not at all.
    outputs = outputs_of(evaluate, likelihood, scaling, draws, x)
    if softening is not None:
        outputs = soften(
            outputs, softening._replace(gain=0) if fn is _novelty else softening, likelihood
        )
    return fn(likelihood, scaling, outputs, option if labels is None else labels)


@jit_arrays
def _choose(key: jax.Array, draws: Draws | None, size: int, count: int) -> tuple[Any, Any]:
    """Some of `draws`, or without those their places."""
    rows = jnp.resize(jax.random.permutation(key, size), (count,))
    return (None, rows) if draws is None else (draws.take(rows), None)


def _shifted(scaling: Scaling, targets: jax.Array) -> jax.Array:
    return targets if scaling.shift is None else targets + scaling.shift


def _unshifted(likelihood: Likelihood, scaling: Scaling, outputs: Tree, _: None) -> Tree:
    return outputs


def _outputs(likelihood: Likelihood, scaling: Scaling, outputs: Tree, _: None) -> Tree:
    if scaling.shift is None:
        return outputs
    ones = jnp.ones_like(scaling.unit)
    return jax.vmap(lambda one: likelihood.rescaled(one, scaling.shift, ones))(outputs)


def _means(likelihood: Likelihood, scaling: Scaling, outputs: Tree, rows: Any) -> jax.Array:
    chosen = outputs if rows is None else take(outputs, rows)
    return _shifted(scaling, jax.vmap(likelihood.mean)(chosen))


def _predict(likelihood: Likelihood, scaling: Scaling, outputs: Tree, _: None) -> jax.Array:
    return _shifted(scaling, jax.vmap(likelihood.mean)(outputs).mean(0))


def _stddev(likelihood: Likelihood, scaling: Scaling, outputs: Tree, _: None) -> jax.Array:
    return likelihood.stddev(outputs)


def _novelty(likelihood: Likelihood, scaling: Scaling, outputs: Tree, _: None) -> jax.Array:
    return likelihood.novelty(outputs)


def _quantiles(likelihood: Likelihood, scaling: Scaling, outputs: Tree, levels: Any) -> jax.Array:
    return _shifted(scaling, likelihood.quantiles(likelihood.smoothed(outputs), levels))


def _interval(likelihood: Likelihood, scaling: Scaling, outputs: Tree, level: Any) -> Any:
    ends = likelihood.interval(likelihood.smoothed(outputs), level)
    return tuple(_shifted(scaling, end) for end in ends)


def _log_prob(likelihood: Likelihood, scaling: Scaling, outputs: Tree, labels: Any) -> jax.Array:
    log_prob = scaling.for_examples(likelihood).log_prob
    each = jax.vmap(log_prob, (0, None, None))(likelihood.smoothed(outputs), *labels)
    return jax.nn.logsumexp(each, 0) - jnp.log(len(each) * 1.0)
