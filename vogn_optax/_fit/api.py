"""`fit` and `load`: the choice of a method."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from vogn_optax._data.examples import held_out
from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._fit.checkpoints import Checkpoints
from vogn_optax._fit.data import choose_scaling, read_data
from vogn_optax._fit.options import FitOptions
from vogn_optax._fit.problem import Problem, check_targets, outlined
from vogn_optax._fit.sampling import sample_network
from vogn_optax._fit.training import calibrated, train_network
from vogn_optax._models.network import Network, plain_network
from vogn_optax._prediction.draws import draws_from, plain_evaluate
from vogn_optax._prediction.fitted import (
    NUM_DRAWS,
    NUM_SOFTENED_DRAWS,
    Fitted,
    read_fitted,
    softened,
)
from vogn_optax._util.checks import typed_key
from vogn_optax._util.trees import Tree

# Markov chains serve up to so many operations in one example's forward pass.
_SMALL_REGRESSION, _SMALL_CLASSIFIER = 250_000, 250_000


def fit(
    key: Any,
    init_fn: Callable[[jax.Array], Tree],
    apply_fn: Callable[[Tree, Tree], Tree],
    data: Any,
    *,
    likelihood: Likelihood,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    validation: Any = None,
    standardize: bool = True,
    start: Fitted | None = None,
    optimizer: Any = None,
    num_members: int | None = None,
    num_samples: int | None = None,
    train_samples: int | None = None,
    num_steps: int | None = None,
    batch_size: int | None = None,
    data_size: int | None = None,
    checkpoint: Any = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Fitted:
    """Fits a Bayesian network to data, with nothing to tune.

    A small network without running statistics gets eight Markov chains over its weights, its
    prior's scales and its noise, for any number of examples. A larger one is trained by
    `auto_vogn`, and then calibrated and softened on examples that were held out. Another call with
    the same functions compiles again only when the data double.

    Args:
        key: A random key.
        init_fn: `init_fn(key)` gives the parameters. Their sizes set a small network's prior.
        apply_fn: `apply_fn(params, inputs)` gives a batch's outputs, as the likelihood takes them.
        data: `(inputs, targets)`, or an iterable of such batches. Inputs are an array, a DataFrame,
            or a tuple or a Mapping of arrays. A target of NaN is missing.
        likelihood: One of `likelihoods`. `Normal` may state a noise for each example.
        weights: How much each example counts. Only their ratios matter.
        mask: False for a target, or an example, that is missing.
        validation: `(inputs, targets)` to calibrate on, or False to hold nothing out.
        standardize: False leaves the targets, and tables of numbers, in their units.
        start: An earlier fit of the same model to go on from, in fewer steps. Pass all the data.
        optimizer: Trains a network of any size. It is an optax optimizer, or a function of
            `(data_size, num_steps)` that gives one, such as `auto_vogn`.
        num_members: How many networks to fit side by side.
        num_samples: How many draws to keep in all. 0 gives a baseline with no posterior: the
            trained weights alone, with a temperature or a noise level.
        train_samples: The draws on each device in an optimizer's step, by default 1 for VOGN.
        num_steps: In place of the automatic choice.
        batch_size: Likewise.
        data_size: The number of distinct examples. Batches are then read as training goes.
        checkpoint: A folder from which the same call resumes after an interruption.
        mesh: Spreads the members over these devices, or the batch if they do not divide evenly.
        progress: False hides the progress bar.

    Returns:
        A `Fitted`.

    Examples:
        >>> x = jnp.linspace(-1, 1, 20)
        >>> fitted = vo.fit(
        ...     jax.random.key(0),
        ...     lambda key: jax.random.normal(key, (2,)),
        ...     lambda w, x: w[0] * x + w[1],
        ...     (x, 100 + 30 * x),
        ...     likelihood=vo.likelihoods.Normal(),
        ...     progress=False,
        ... )
        >>> print(fitted.predict(jnp.array([0.0, 2.0])).round())
        [100. 160.]
    """
    if not callable(init_fn):
        raise TypeError("init_fn must be a function of a key. For given weights: lambda _: params.")
    return fit_network(key, plain_network(init_fn, apply_fn), data, FitOptions.among(locals()))


def load(path: Any, apply_fn: Callable[..., Tree], *, params: Tree = None) -> Fitted:
    """What `Fitted.save` stored. It gives the same numbers, and can be the `start` of a fit.

    Args:
        path: Its folder.
        apply_fn: The function that it was fitted with. For a module, use its adapter's `load`.
        params: A tree like the parameters, if those are more than nested dicts, lists and tuples.

    Examples:
        >>> import tempfile
        >>> q, apply_fn = vo.Gaussian(jnp.ones(2), jnp.zeros(2)), lambda w, x: x @ w
        >>> fitted = vo.Fitted.from_posterior(
        ...     jax.random.key(0), q, apply_fn, likelihood=vo.likelihoods.Normal(1.0)
        ... )
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fitted.save(f"{folder}/model")
        ...     print(vo.load(f"{folder}/model", apply_fn).predict(jnp.ones((1, 2))))
        [2.]
    """
    return read_fitted(path, plain_evaluate(apply_fn), params, None)


def fit_network(key: Any, network: Network, given: Any, options: FitOptions) -> Fitted:
    """`fit` for a model of any framework."""
    key, data = typed_key(key), read_data(given, options)
    likelihood, validation = data.likelihood, data.validation
    checkpoints = Checkpoints(options.checkpoint, key, data)
    scaling, suits_start = choose_scaling(network, data, options)
    scaling = checkpoints.scaling(scaling)
    options = options if suits_start else dataclasses.replace(options, start=None)
    first = scaling.inputs(data.examples.resized(1).inputs)
    network, model = outlined(network, first)
    check_targets(likelihood, model.outputs, data.examples)
    problem = Problem(network, scaling.for_examples(likelihood), scaling, options.mesh)
    is_small = model.cost <= (_SMALL_CLASSIFIER if likelihood.has_classes else _SMALL_REGRESSION)
    # Running statistics would lag behind a chain's weights.
    is_sampled = is_small and not jax.tree.leaves(model.state) and not checkpoints.is_format_3
    posteriors = chains = softening = None
    if is_sampled and data.stream is None and not options.asks_for_training:
        examples = scaling.examples(likelihood, data.examples)
        draws, softening, chains = sample_network(
            key, problem, model, examples, options, checkpoints
        )
    else:
        examples = data.examples
        if data.stream is None and options.validation is None:
            examples, validation = held_out(examples)
        members = train_network(key, problem, model, data.stream or examples, options, checkpoints)
        key, size = jax.random.fold_in(key, 2**31 + 1), len(members[2])
        if validation is not None:
            scaled = scaling.examples(likelihood, validation)
            members = calibrated(key, problem, members, scaled, options.num_samples == 0)
        count = options.num_samples
        if count is None:
            softens = validation is not None and likelihood.has_classes
            count = NUM_SOFTENED_DRAWS * size if softens else NUM_DRAWS
        draws = draws_from(key, *members, max(-(-count // size), 1) * size)
        posteriors = members[0]
    fitted = Fitted(
        likelihood, network.evaluate, scaling, draws, softening, posteriors, chains, data.columns
    )
    fitted._trace(first)
    if validation is None or options.num_samples == 0:
        return fitted
    return softened(fitted, validation)
