"""Checks and prepares what a caller passes to the moments."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._distributions.basis import Bases, Basis
from vogn_optax._distributions.protocol import leaf_bases
from vogn_optax._util.checks import is_known_false, typed_key
from vogn_optax._util.containers import as_arrays
from vogn_optax._util.trees import Path, Tree, by_path, check_real, describe, wide_dtype


class Loss(NamedTuple):
    """A one-example loss, and how to call it."""

    fn: Callable[..., Any]
    has_aux: bool
    has_rng: bool

    def checked(
        self, params: Tree, example: Tree, key: jax.Array | None, args: tuple[Any, ...]
    ) -> tuple[Any, Tree]:
        """One example's loss and aux; aux may be None."""
        result = self.fn(params, example, *args, **({"key": key} if self.has_rng else {}))
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("With has_aux=True, loss_fn must return a pair (loss, aux).")
        loss, aux = result if self.has_aux else (result, None)
        _check_loss(loss)
        return loss, aux

    def gradient(
        self, params: Tree, args: tuple[Any, ...], scale: jax.Array | None = None
    ) -> Callable[[Tree], Any]:
        """The function from (example, key) to (gradient, (loss, aux)). `scale` is on the first."""

        def value(params: Tree, example: Tree, key: jax.Array | None) -> tuple[Any, Any]:
            loss, aux = self.checked(params, example, key, args)
            return loss if scale is None else scale * jnp.asarray(loss, scale.dtype), (loss, aux)

        return lambda keyed: jax.grad(value, has_aux=True)(params, *keyed)

    def keyed_examples(self, params: Tree, batch: Tree, key: Any) -> tuple[Tree, jax.Array | None]:
        """The checked batch, beside a key for each example if the loss takes one."""
        check_real(params)
        batch = as_arrays(batch)
        size = batch_size(batch)
        if self.has_rng and key is None:
            raise ValueError("With has_rng=True the loss needs randomness: pass key=.")
        keys = example_keys(typed_key(key), size) if self.has_rng else None
        return jax.tree.map(jnp.asarray, batch), keys


def batch_size(batch: Tree) -> int:
    """The length that all the leaves of `batch` share."""
    for path, leaf in by_path(batch).items():
        _check_numeric(path, leaf)
    shapes = {path: np.shape(leaf) for path, leaf in by_path(batch).items()}
    if not shapes:
        raise ValueError("batch holds no arrays. Pass a tree of arrays with a leading batch axis.")
    first_path, first = next(iter(shapes.items()))
    for path, shape in shapes.items():
        if (
            not shape
            and path
            and path[-1] == "0"
            and (*path[:-1], "1") in shapes
            and not shapes[*path[:-1], "1"]
        ):
            raise ValueError(
                f"The batch has a Python list of numbers {describe(path[:-1])}, which JAX reads as "
                "many scalars. Convert it to one array with np.asarray."
            )
        if not shape:
            raise ValueError(
                f"The batch leaf {describe(path)} is a scalar. Give it a leading batch axis, or "
                "pass what all examples share as an extra argument after batch."
            )
        if shape[0] != first[0]:
            raise ValueError(
                f"The batch leaf {describe(path)} has {shape[0]} examples but "
                f"{describe(first_path)} has {first[0]}. All leaves must share their first axis."
            )
    if first[0] == 0:
        raise ValueError("batch is empty. Skip it, or pad it and pass weights of 0.")
    return first[0]


def checked_weights(weights: Any, size: int, params: Tree) -> jax.Array | None:
    """The weights as floats. Traced weights that are invalid turn into NaN."""
    if weights is None:
        return None
    weights = jnp.asarray(weights, wide_dtype(*jax.tree.leaves(params)))
    if weights.shape != (size,):
        raise ValueError(
            f"weights must hold one number for each example, shape ({size},), got {weights.shape}."
        )
    is_valid = jnp.all(jnp.isfinite(weights) & (weights >= 0))
    if is_known_false(is_valid):
        raise ValueError("weights must be finite and 0 or more. Use 0 to mark padding.")
    return jnp.where(is_valid, weights, np.nan)


def checked_bases(bases: Bases | None, params: Tree) -> list[Basis | None]:
    """For each leaf of `params` its basis, or None."""
    if bases is not None and not (
        isinstance(bases, dict) and all(isinstance(basis, Basis) for basis in bases.values())
    ):
        raise TypeError(
            f"basis must be the `basis` attribute of a posterior, got {type(bases).__name__}. "
            "Pass basis=posterior(opt_state, params).basis."
        )
    found = leaf_bases(bases or {}, params, "The posterior")
    for (path, leaf), basis in zip(by_path(params).items(), found, strict=True):
        if basis and math.prod(basis.matrix_shape) != np.size(leaf):
            raise ValueError(
                f"The basis of the leaf {describe(path)} is for {math.prod(basis.matrix_shape)} "
                f"weights, but the leaf has {np.size(leaf)}. Use a correlated posterior with the "
                "parameters that it was fitted to, and keep each leaf whole inside shard_map."
            )
    return found


def without_padding(examples: Tree, weights: jax.Array) -> Tree:
    """Overwrites padded examples with a real one, because 0 × NaN is NaN."""
    real = jnp.argmax(weights)

    def replace(leaf: jax.Array) -> jax.Array:
        keep = jax.lax.expand_dims(weights != 0, range(1, leaf.ndim))
        return jnp.where(keep, leaf, leaf[real][None])

    return jax.tree.map(replace, examples)


def check_averageable(aux: Tree) -> None:
    """Raises unless `aux` holds real numbers."""
    for path, leaf in by_path(aux).items():
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) or jnp.issubdtype(
            leaf.dtype, jnp.complexfloating
        ):
            raise TypeError(
                f"aux is averaged over examples, but its leaf {describe(path)} is {leaf.dtype}. "
                "Return real numbers only."
            )


def example_keys(key: jax.Array, size: int) -> jax.Array:
    """A key for each example, whose numbers do not depend on the other examples.

    Under `vmap` the "rbg" generators draw for the whole batch from its first key, so an example's
    numbers would change with the micro-batch that it is in.
    """
    if "rbg" in str(jax.random.key_impl(key)):
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    return jax.random.split(key, size)


def _check_numeric(path: Path, leaf: Any) -> None:
    kind = getattr(getattr(leaf, "dtype", None), "kind", None)
    if isinstance(leaf, str | bytes) or kind in ("U", "S", "T", "O"):
        contents = "Python objects" if kind == "O" else "text"
        raise TypeError(
            f"The batch leaf {describe(path)} holds {contents}, which JAX cannot compute with. "
            "Drop it from the batch if the model does not read it, or else encode it as numbers."
        )


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, jax.Array | np.ndarray | np.generic | float):
        raise TypeError(
            f"loss_fn must return a scalar, got {type(loss).__name__}. "
            "To return (loss, aux), pass has_aux=True."
        )
    if jnp.shape(loss) != () or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise TypeError(
            f"loss_fn must return one example's loss as a real scalar, got "
            f"{jnp.result_type(loss)}{list(jnp.shape(loss))}. It receives one example, without "
            "the batch axis: sum over that example's outputs."
        )
