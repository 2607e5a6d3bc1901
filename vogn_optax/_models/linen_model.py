"""The `model` that a linen loss is given: `apply_fn` with its variables and random streams."""

import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import core, errors
from flax.core.scope import in_filter, union_filters

from vogn_optax._util.checks import typed_key
from vogn_optax._util.trees import Tree

# An NNX module behind the bridge takes a constant seed unless it is given the "default" stream.
_USUAL_STREAMS = ("dropout", "default")


class LinenModel:
    """Calls `apply_fn` as a user would, and keeps what the calls write to `variables`."""

    def __init__(
        self, apply_fn: Callable[..., Any], fixed: Tree, variables: Tree, key: jax.Array
    ) -> None:
        self.variables = dict(variables)
        self._apply_fn, self._fixed, self._key = apply_fn, fixed, key
        self._streams, self._calls = set(_USUAL_STREAMS), 0

    def __call__(self, *args: Any, rngs: Any = None, mutable: Any = False, **kwargs: Any) -> Any:
        """The model's output, with the collections beside it if `mutable` asks for any."""
        self._calls += 1
        if kwargs.get("capture_intermediates"):
            mutable = union_filters(mutable, "intermediates")
        writable = True if mutable is True else union_filters(mutable, list(self.variables))
        output, written = self._apply(args, kwargs | {"mutable": writable}, self._own_streams(rngs))
        written = core.unfreeze(written)
        for name in written.keys() & self.variables.keys():
            written[name], self.variables[name] = _separate_sown(
                self.variables[name], written[name]
            )
        if mutable is False:
            return output
        return output, {name: value for name, value in written.items() if in_filter(mutable, name)}

    def _apply(self, args: Any, kwargs: Any, given: dict[str, jax.Array]) -> Any:
        """Runs `apply_fn`, adding each random stream that it turns out to need.

        Offering "params" from the start would hide those needs. Flax falls back on that stream,
        which `nn.scan` and `nn.vmap` may not split, so that all layers would share one mask.
        """
        key = jax.random.fold_in(self._key, self._calls)
        while True:
            streams = {name: _named(key, name) for name in sorted(self._streams)} | given
            try:
                return self._apply_fn(self._fixed | self.variables, *args, rngs=streams, **kwargs)
            except errors.InvalidRngError as error:
                wanted = [*re.findall(r'needs PRNG for "(.+?)"', str(error)), "params"]
                missing = [name for name in wanted if name not in streams]
                if not missing:
                    raise
                self._streams.add(missing[0])

    def _own_streams(self, rngs: Any) -> dict[str, jax.Array]:
        """The user's streams, made to differ between the examples as they do within a batch."""
        if rngs is None:
            return {}
        keys = rngs if isinstance(rngs, Mapping) else {"params": rngs}
        example = jax.random.bits(jax.random.fold_in(self._key, 0), dtype="uint32")
        return {name: jax.random.fold_in(typed_key(key), example) for name, key in keys.items()}


def _named(key: jax.Array, name: str) -> jax.Array:
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


def _separate_sown(old: Any, new: Any) -> tuple[Any, Any]:
    """A collection as the loss should read it, and as the state should keep it.

    `sow` appends to the tuple that `init` has left in the state. The loss reads only what this
    call has sown. The state keeps the latest scalars, since arrays may have a batch axis.
    """
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        pairs = {name: _separate_sown(old.get(name), value) for name, value in new.items()}
        read, kept = ({name: pair[i] for name, pair in pairs.items()} for i in range(2))
        return read, kept
    if type(old) is tuple and type(new) is tuple and len(new) > len(old):
        sown = new[len(old) :]
        is_scalar = all(jnp.ndim(leaf) == 0 for leaf in jax.tree.leaves(sown))
        return sown, sown if is_scalar else old
    return new, new
