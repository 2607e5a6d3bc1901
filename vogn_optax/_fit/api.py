"""`fit` and `load`: the choice of a method and of its settings."""

import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._distributions.likelihoods import Normal, is_pair
from vogn_optax._fit import data as reading
from vogn_optax._fit.chains import Dynamics, capacity, run_chains
from vogn_optax._fit.outline import Outline, check_targets, outlined
from vogn_optax._fit.prior import read_prior
from vogn_optax._fit.problem import Problem
from vogn_optax._fit.tangent import tangent_draws
from vogn_optax._fit.training import calibrated, train_members
from vogn_optax._optimizer.tree import states_in
from vogn_optax._prediction.fitted import Fitted, column_names, read_fitted
from vogn_optax._prediction.members import Network, draws_from, plain_network
from vogn_optax._training.tracking import track_posterior
from vogn_optax._util.checks import check_count, typed_key
from vogn_optax._util.devices import data_axes
from vogn_optax._util.trees import Tree

# Chains run up to so many examples, and so many operations in one example's forward pass.
_LITTLE_DATA, _SMALL_NETWORK = 2048, 250_000
# A long chain's steps, times those operations.
_LONG_RUN = 1e8
# The exact solution is for so many examples, and so many weights.
_VERY_LITTLE_DATA, _TANGENT_WEIGHTS = 128, 30_000
# A stream's scaling comes from its first examples.
_FIRST_EXAMPLES = 1024


def fit(
    key: Any,
    init_fn: Callable[[jax.Array], Tree],
    apply_fn: Callable[[Tree, Tree], Tree],
    data: Any,
    *,
    likelihood: Likelihood,
    **options: Any,
) -> Fitted:
    """Fits a Bayesian network to data, with nothing to tune.

    Up to 2,048 examples, a small network without running statistics gets eight members that each
    sample the weights, the prior's scales and the noise. Otherwise `auto_vogn` trains it, and
    `calibrate` adjusts it on examples that were held out. Another call with the same functions
    compiles again only when the data double. It and the adapters' `fit` take these options:

    | option | meaning |
    |---|---|
    | `num_members` | How many networks to train side by side. |
    | `num_samples` | How many draws to keep in all: 128 with little data, and otherwise 32. |
    | `num_steps`, `batch_size` | In place of the automatic choices. |
    | `start` | An earlier fit of the same model to go on from, in fewer steps. Pass all the data. |
    | `standardize` | False leaves a regression's targets, and a table of floats, in their units. |
    | `optimizer` | Any optax optimizer, or a function of `(data_size, num_steps)` that gives one. |
    | `validation` | `(inputs, targets)` to calibrate on, or False for no calibration. |
    | `data_size` | The number of distinct examples. Batches are then read as training goes. |
    | `checkpoint` | A folder from which the same call resumes after an interruption. |
    | `mesh` | Spreads the members over these devices, or the batch if they do not divide evenly. |
    | `progress` | False hides the progress bar. |

    An `optimizer`, `validation` data, `data_size` or `checkpoint` asks for the second way.

    Args:
        key: A random key.
        init_fn: `init_fn(key)` gives the parameters. With little data their sizes set the prior.
        apply_fn: `apply_fn(params, inputs)` gives a batch's outputs, as the likelihood takes them.
        data: `(inputs, targets)`, or an iterable of such batches. Inputs are an array, a DataFrame,
            or a tuple or a Mapping of arrays. A table of floats whose largest entry is above 10 or
            below 0.1 is standardised, except for columns of 0 and 1.
        likelihood: One of `likelihoods`.
        **options: Those of the table.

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
    return fit_network(key, plain_network(init_fn, apply_fn), data, likelihood, **options)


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
    return read_fitted(path, plain_network(None, apply_fn).evaluate, params, None)


class _Options(NamedTuple):
    num_members: int | None = None
    num_samples: int | None = None
    num_steps: int | None = None
    batch_size: int | None = None
    data_size: int | None = None
    start: Fitted | None = None
    standardize: bool = True
    optimizer: Any = None
    validation: Any = None
    checkpoint: Any = None
    mesh: Mesh | None = None
    progress: bool = True


def fit_network(key: Any, network: Network, data: Any, likelihood: Any, **keywords: Any) -> Fitted:
    """`fit` for a model of any framework."""
    key, options = typed_key(key), _checked(likelihood, keywords)
    if reading.is_one_batch(data):
        columns, stream = column_names(data[0]), None
        pair = reading.read_pair(data, columns)
    else:
        pair, columns, stream = _read_batches(data, options.data_size)
    scaling = reading.scaling_of(pair, likelihood, options.standardize)
    if options.start is not None:
        # Its weights were learnt for inputs in those units.
        origin, extent, *_ = options.start._scaling
        scaling = scaling._replace(origin=origin, extent=extent)
    network, model = outlined(network, scaling, reading.resized(pair[0], 1))
    problem = Problem(network, likelihood, scaling, options.mesh)
    check_targets(likelihood, model.outputs, pair[1])
    is_automatic = not options.validation and all(
        given is None for given in (stream, options.optimizer, options.checkpoint)
    )
    is_small = len(pair[1]) <= _LITTLE_DATA and model.cost <= _SMALL_NETWORK
    # Running statistics would lag behind a chain's weights.
    if is_automatic and is_small and not jax.tree.leaves(model.state):
        draws, chains = _sample(key, problem, model, pair, options)
        return Fitted(likelihood, network.evaluate, scaling, draws, None, chains, columns)
    source, count = _train(key, problem, model, pair, stream, columns, options)
    draws = draws_from(*source, count)
    return Fitted(likelihood, network.evaluate, scaling, draws, source, None, columns)


def _sample(
    key: jax.Array, problem: Problem, model: Outline, pair: reading.Pair, options: _Options
) -> Any:
    size, start = len(pair[1]), options.start
    prior = read_prior(problem.network, problem.scaling, reading.resized(pair[0], 1))
    shares = 1 if options.mesh is None else options.mesh.size
    members = -(-(options.num_members or 8) // shares) * shares
    count, is_normal = options.num_samples or 128, isinstance(problem.likelihood, Normal)
    is_exact = (
        is_normal
        and size <= _VERY_LITTLE_DATA
        and model.size <= _TANGENT_WEIGHTS
        and pair[1].size == size
        and not is_pair(model.outputs)
        and bool(prior.is_random)
    )
    steps, dynamics = 2000, Dynamics(0.98 if is_normal else 0.95)
    if is_normal and not is_exact:
        # A chain takes long to resolve a small noise. Unless the data count for more at first, it
        # settles where it takes their fine structure for noise.
        steps = int(np.clip(_LONG_RUN / model.cost, 8000, 32_000))
        dynamics = Dynamics(0.99, first_weight=4.0)
    chains = None if start is None else start._chains
    if is_exact and (pair[1] == pair[1][0]).all():
        # From targets that are all alike, a chain would learn features that are flat.
        steps, chains = 1, None
    draws, chains = run_chains(
        key,
        problem,
        prior,
        pair,
        num_members=members,
        num_kept=2 if is_exact else -(-count // members),
        num_steps=options.num_steps or (steps if chains is None else steps // 4),
        batch_size=options.batch_size or (128 if is_normal else 64),
        dynamics=dynamics,
        chains=chains,
        progress=options.progress,
    )
    if is_exact:
        draws = tangent_draws(key, problem, prior, pair, chains, count)
    return draws, chains


def _train(
    key: jax.Array,
    problem: Problem,
    model: Outline,
    pair: reading.Pair,
    stream: Any,
    columns: list[str] | None,
    options: _Options,
) -> tuple[tuple[Any, ...], int]:
    validation = reading.read_pair(options.validation, columns) if options.validation else None
    if stream is None and options.validation is None:
        pair, validation = reading.held_out(pair)
    size = len(pair[1]) if stream is None else options.data_size or 0
    seed = np.asarray(jax.random.key_data(key))
    if stream is None:
        batch_size = options.batch_size or min(max(capacity(size) // 32, 32), 128, capacity(size))
        stream = reading.shuffled_batches(pair, batch_size, seed)
    first = next(stream)
    start = options.start and options.start._source
    epochs = 20 * (55_000 / size) ** 0.25 / (2 if start else 1)
    steps = options.num_steps or max(math.ceil(epochs * size / len(first[1])), 300)
    members = options.num_members or (4 if size <= _LITTLE_DATA and model.size < 10**7 else 1)
    tx = options.optimizer(size, steps) if callable(options.optimizer) else options.optimizer
    if tx is not None and not states_in(jax.eval_shape(tx.init, model.params)):
        tx = track_posterior(tx, size)
    checksum = zlib.crc32(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(first)))
    source = train_members(
        key,
        problem,
        itertools.chain([first], stream),
        optimizer=tx,
        data_size=size,
        num_steps=steps,
        num_members=members,
        start=(start[1].mean, start[2]) if start else None,
        checkpoint=options.checkpoint,
        settings={"key": seed, "data_size": size, "num_steps": steps, "first batch": checksum}
        if options.data_size is None
        else {"key": seed, "data_size": size, "num_steps": steps},
        progress=options.progress,
    )
    key, count = jax.random.fold_in(key, 2**31 + 1), options.num_samples or 32
    count = -(-count // members) * members
    if validation is not None:
        source = calibrated(key, problem, source, validation, count)
    return (key, *source), count


def _checked(likelihood: Any, keywords: dict[str, Any]) -> _Options:
    if unknown := sorted(keywords.keys() - set(_Options._fields)):
        raise TypeError(f"fit has no option {unknown[0]!r}. It has {', '.join(_Options._fields)}.")
    if not isinstance(likelihood, Likelihood):
        raise TypeError(f"likelihood must be such as likelihoods.Normal(), got {likelihood!r}.")
    options = _Options(**keywords)
    for name, value in zip(_Options._fields[:5], options, strict=False):
        if value is not None:
            check_count(name, value, 1)
    if not isinstance(options.start, Fitted | None):
        raise TypeError(f"start must come from fit or load, got {type(options.start).__name__}.")
    data_axes(options.mesh, None)
    return options


def _read_batches(data: Any, data_size: int | None) -> tuple[reading.Pair, Any, Any]:
    """All the examples, or given `data_size` the first ones and a stream that begins with them."""
    batches = iter(data) if data_size is None else reading.passes(data)
    if (first := next(batches, None)) is None:
        raise ValueError("The data hold no batches. Has the iterator been used already?")
    columns = column_names(first[0]) if reading.is_one_batch(first) else None
    pairs = (reading.read_pair(batch, columns) for batch in itertools.chain([first], batches))
    if data_size is None:
        return reading.joined(pairs), columns, None
    seen = [jax.tree.map(np.array, next(pairs))]
    more = min(_FIRST_EXAMPLES, data_size) // len(seen[0][1])
    seen += [jax.tree.map(np.array, pair) for pair in itertools.islice(pairs, more)]
    return reading.joined(seen), columns, itertools.chain(seen, pairs)
