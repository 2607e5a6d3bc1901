"""Named places in a trace, which whoever runs the trace later fills with values."""

from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching

_PLACEHOLDER = core.Primitive("placeholder")
_PLACEHOLDER.def_abstract_eval(lambda like, name: like)
batching.defvectorized(_PLACEHOLDER)


def placeholder(like: jax.Array, name: str) -> jax.Array:
    """An array of the type of `like`, mapped by each `vmap` that maps `like`."""
    return _PLACEHOLDER.bind(like, name=name)


def placeholder_name(eqn: Any) -> str | None:
    """None for any other equation."""
    return eqn.params["name"] if eqn.primitive is _PLACEHOLDER else None
