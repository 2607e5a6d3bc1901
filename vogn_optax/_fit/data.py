"""From the data that a user passes to the examples, and their units, that a fit works on."""

import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._data import examples as reading
from vogn_optax._data.examples import Examples
from vogn_optax._data.inputs import Columns, column_names
from vogn_optax._data.scaling import Scaling, input_scaling, is_usual, named, target_scaling
from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._fit.options import FitOptions
from vogn_optax._jaxpr.closures import retracing_jit
from vogn_optax._models.network import Network
from vogn_optax._util.trees import Tree, take

# A stream's scaling comes from its first examples.
_FIRST_EXAMPLES = 1024
_PROBED_ROWS = 16


class Data(NamedTuple):
    """The data in their own units.

    Attributes:
        examples: All of them, or the first ones of a stream.
        stream: If not None, the batches to train on.
        validation: Those that the user has set aside.
        columns: The names of a table's columns.
        likelihood: The user's, with a noise for each example moved into the weights.
    """

    examples: Examples
    stream: Iterator[Examples] | None
    validation: Examples | None
    columns: Columns
    likelihood: Likelihood


def read_data(data: Any, options: FitOptions) -> Data:
    """`data`, which is `(inputs, targets)` or an iterable of such batches."""
    is_pair, stream = reading.is_one_batch(data), None
    if not is_pair and (options.weights is not None or options.mask is not None):
        raise ValueError(
            "weights= and mask= need the data as one pair (inputs, targets). Join the batches, or "
            "mark a missing target in them with NaN or the likelihood's ignore=."
        )
    is_stream = not is_pair and options.data_size is not None
    batches = reading.passes(data) if is_stream else iter([data] if is_pair else data)
    if (first := next(batches, None)) is None:
        raise ValueError("The data hold no batches. Has the iterator been used already?")
    columns = column_names(first[0]) if reading.is_one_batch(first) else None
    columns = (options.start and options.start._columns) or columns
    read = functools.partial(reading.read_examples, columns=columns)
    rest = map(read, batches)
    examples = read(first, mask=options.mask, weights=options.weights)
    if is_stream:
        more = min(_FIRST_EXAMPLES, options.data_size or 0) // examples.size
        seen = [
            reading.joined([x]) for x in itertools.chain([examples], itertools.islice(rest, more))
        ]
        examples, stream = reading.joined(seen), itertools.chain(seen, rest)
    elif not is_pair:
        examples = reading.joined(itertools.chain([examples], rest))
    likelihood, precisions = options.likelihood.split_noise(examples.targets.shape)
    if not is_stream:
        examples = _weighted(examples, likelihood, precisions)
    validation = read(options.validation) if options.validation else None
    return Data(examples, stream, validation, columns, likelihood)


def choose_scaling(network: Network, data: Data, options: FitOptions) -> tuple[Scaling, bool]:
    """The scaling, and whether it gives the inputs the units that `start` has learnt."""
    scaling, inputs = (
        target_scaling(data.likelihood, data.examples, options.standardize),
        data.examples.inputs,
    )
    if not options.standardize:
        return scaling, True
    earlier = options.start._scaling if options.start else None
    if earlier:
        scaled = named(earlier.inputs(inputs))
        if all(is_usual(scaled[name]) for name in earlier.tables) and earlier.tables:
            return scaling._replace(tables=earlier.tables), True
    tables = input_scaling(inputs, functools.partial(_numeric_columns, network, data.examples))
    scaling = scaling._replace(tables=tables)
    if earlier is None:
        return scaling, False
    # Scaling anew is worth a fresh start only if it moves the inputs by much.
    first = take(inputs, slice(_FIRST_EXAMPLES))
    old, new = (named(units.inputs(first)) for units in (earlier, scaling))
    if all(
        np.std(old[name] - new[name].astype(float), 0).max() < 0.5
        and np.abs(np.mean(old[name] - new[name], 0)).max() < 1
        for name in tables
    ):
        return scaling._replace(tables=earlier.tables), True
    return scaling, False


def _weighted(examples: Examples, likelihood: Likelihood, precisions: Any) -> Examples:
    """Those that count, with weights of mean 1."""
    if not examples.weights.any():
        raise ValueError("All weights are zero, so nothing is left to fit.")
    weights = examples.weights / examples.weights[examples.weights > 0].mean()
    examples = examples._replace(weights=weights * (1 if precisions is None else precisions))
    if not weights.all():
        examples = take(examples, weights > 0)
    has_noise_to_find = likelihood.is_continuous and likelihood.fits_noise
    return reading.without_copies(examples) if has_noise_to_find else examples


def _numeric_columns(
    network: Network, examples: Examples, tables: dict[str, Any]
) -> dict[str, Any]:
    """The columns that the outputs have a slope in. An index has none, or refuses to be a float."""
    x = examples.resized(_PROBED_ROWS).inputs
    tables = {
        name: pair
        for name, pair in tables.items()
        if _takes(network, Scaling({name: pair}).inputs(x))
    }
    if not tables:
        return {}
    with warnings.catch_warnings(action="ignore"):
        slopes = named(_slopes(network, Scaling(tables).inputs(x))[1])
        found = {name: np.any(np.asarray(slopes[name]) != 0, 0) for name in tables}
        tables = {
            name: (np.where(found[name], origin, 0), np.where(found[name], extent, 1))
            for name, (origin, extent) in tables.items()
        }
        # A model that takes the logarithm of an input, say, needs it in its own units.
        return found if _slopes(network, Scaling(tables).inputs(x))[0] else {}


def _takes(network: Network, x: Tree) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            jax.eval_shape(lambda x: network.evaluate(*network.init(jax.random.key(0), x), x), x)
    except (TypeError, ValueError, IndexError):
        return False
    return True


@retracing_jit
def _slopes(network: Network, x: Tree) -> tuple[jax.Array, Tree]:
    """Whether the outputs are numbers, and the slopes of a sum of them."""

    def wavy(leaf: jax.Array) -> jax.Array:
        return jnp.cos(jnp.arange(leaf.size)).reshape(leaf.shape).astype(leaf.dtype)

    params, state = network.init(jax.random.key(0), x)
    # A layer that starts at 0 would hide every input.
    params = jax.tree.map(lambda leaf: leaf + 0.01 * wavy(leaf), params)

    def total(x: Tree) -> tuple[Any, jax.Array]:
        leaves = jax.tree.leaves(network.evaluate(params, state, x))
        is_number = ~jnp.array([jnp.isnan(leaf).any() for leaf in leaves]).any()
        return sum(jnp.sum(leaf * wavy(leaf)) for leaf in leaves), is_number

    slopes, is_number = jax.grad(total, has_aux=True, allow_int=True)(x)
    return is_number, jax.tree.map(
        lambda g: jnp.zeros(()) if g.dtype == jax.dtypes.float0 else g, slopes
    )
