"""One tree in one Orbax folder, with a manifest that says what it is and proves that it is whole.

The arrays are stored under their numbers. The manifest, in Orbax's custom metadata, holds the
format's name and version, and each leaf's path, shape, dtype and checksum.
"""

import json
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax import lax

from vogn_optax._util.trees import (
    Tree,
    by_path,
    describe,
    leaves_with_keys,
    plain_path,
    unflatten_like,
)

VERSION = 1


def write(folder: epath.Path, kind: str, tree: Tree, settings: Any = None) -> None:
    """Stores `tree`. Orbax renames the folder into place last, so it is whole or absent."""
    if folder.exists():
        raise FileExistsError(f"{folder} exists and is never overwritten. Choose another path.")
    arrays = [_storable(path, leaf) for path, leaf in by_path(tree).items()]
    routes = [_route(path) for path, _ in leaves_with_keys(tree)]
    manifest = {
        "format": kind,
        "version": VERSION,
        "settings": settings,
        "leaves": [
            {
                "path": route,
                "shape": array.shape,
                "dtype": array.dtype.name,
                "sum": _checksum(array),
            }
            for route, array in zip(routes, arrays, strict=True)
        ],
    }
    # Orbax takes no empty arrays; the manifest says all there is to say of them.
    stored = {str(index): array for index, array in enumerate(arrays) if array.size}
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        metadata = {"vogn_optax": json.dumps(manifest)}
        checkpointer.save(folder, args=ocp.args.PyTreeSave(stored), custom_metadata=metadata)


class Archive:
    """A stored tree. Opening it reads and checks the manifest."""

    def __init__(self, folder: epath.Path, kind: str):
        self._folder = folder
        if not folder.exists():
            raise FileNotFoundError(f"{folder} does not exist.")
        try:
            metadata = json.loads((folder / "_CHECKPOINT_METADATA").read_text())
            manifest = json.loads(metadata["custom_metadata"]["vogn_optax"])
            found, version, self.settings = (manifest[k] for k in ("format", "version", "settings"))
            self._leaves = manifest["leaves"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged("it has no readable vogn_optax manifest") from error
        if found != kind:
            raise ValueError(f"{folder} holds a {found}, not a {kind}. Use the matching loader.")
        if version != VERSION:
            raise ValueError(
                f"{folder} has format version {version}, and this release reads version "
                f"{VERSION}. Upgrade vogn_optax."
            )

    def mismatch(self, template: Tree) -> str | None:
        """The first way in which `template` differs from what is stored, if any."""
        stored = {_names(leaf["path"]): leaf for leaf in self._leaves}
        wanted = by_path(template)
        for path, leaf in wanted.items():
            if path not in stored:
                return f"it lacks the leaf {describe(path)}"
            kind = jax.eval_shape(_key_data, leaf) if _is_key(leaf) else leaf
            shape, dtype = tuple(stored[path]["shape"]), stored[path]["dtype"]
            # A Python number, such as a step count, takes whichever dtype was stored.
            if shape != np.shape(kind) or dtype != np.dtype(getattr(kind, "dtype", dtype)).name:
                return (
                    f"its leaf {describe(path)} is {dtype}{list(shape)}, not "
                    f"{getattr(kind, 'dtype', type(kind).__name__)}{list(np.shape(kind))}"
                )
        extra = [path for path in stored if path not in wanted]
        return f"it has another leaf, {describe(extra[0])}" if extra else None

    def read(self, template: Tree) -> Tree:
        """The tree, with the structure and shardings of `template`."""
        if problem := self.mismatch(template):
            raise ValueError(
                f"{self._folder} does not match: {problem}. Build the same model and optimizer as "
                "the run that saved it, or use another folder."
            )
        wanted = by_path(template)
        arrays = self._arrays([_placement(wanted[_names(leaf["path"])]) for leaf in self._leaves])
        found = {_names(leaf["path"]): a for leaf, a in zip(self._leaves, arrays, strict=True)}
        return unflatten_like(
            template, [_revived(found[path], leaf) for path, leaf in wanted.items()]
        )

    def read_plain(self) -> Tree:
        """The tree as nested dicts and lists of NumPy arrays."""
        arrays = self._arrays([None] * len(self._leaves))
        return _nest([(leaf["path"], a) for leaf, a in zip(self._leaves, arrays, strict=True)])

    def _arrays(self, shardings: list[Any]) -> list[Any]:
        options = {
            str(index): ocp.ArrayRestoreArgs(sharding=sharding)
            if sharding
            else ocp.RestoreArgs(restore_type=np.ndarray)
            for index, sharding in enumerate(shardings)
            if math.prod(self._leaves[index]["shape"])
        }
        try:
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
                request = ocp.args.PyTreeRestore(restore_args=options)
                stored = checkpointer.restore(self._folder, args=request)
        except Exception as error:  # Orbax and TensorStore raise many kinds, bare Exception too.
            raise self._damaged("Orbax cannot read it") from error
        arrays = []
        for index, leaf in enumerate(self._leaves):
            is_empty = str(index) not in options
            array = np.zeros(leaf["shape"], leaf["dtype"]) if is_empty else stored[str(index)]
            if _checksum(array) != leaf["sum"]:
                raise self._damaged(f"the leaf {describe(_names(leaf['path']))} fails its checksum")
            arrays.append(array)
        return arrays

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(
            f"{self._folder} is damaged or was not saved by vogn_optax: {cause}. It is untouched; "
            "move it away to fall back to an earlier checkpoint."
        )


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_data(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _storable(path: tuple[str, ...], leaf: Any) -> Any:
    leaf = _key_data(leaf)
    if isinstance(leaf, jax.Array):
        is_local = leaf.is_fully_addressable and jax.process_count() > 1
        return np.asarray(leaf) if is_local else leaf
    array = np.asarray(leaf)
    if array.dtype.kind in "OUS":
        raise TypeError(
            f"Only arrays and numbers can be saved, but the leaf {describe(path)} is "
            f"{type(leaf).__name__}. Leave it out."
        )
    return array


def _placement(leaf: Any) -> jax.sharding.Sharding | None:
    """Where to restore a leaf. None leaves JAX free to move it, as it is for a new array."""
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


def _revived(array: Any, template: Any) -> Any:
    if _is_key(template):
        return jax.random.wrap_key_data(array, dtype=template.dtype)
    if isinstance(template, jax.Array | jax.ShapeDtypeStruct):
        return jnp.asarray(array)
    return array if hasattr(template, "dtype") else array.item()


def _checksum(array: Any) -> int:
    """Σ (2i + 1)·byteᵢ mod 2³², which any sharding computes alike and any changed byte alters."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return int(_device_checksum(array))
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    total, block = 0, 1 << 22
    for start in range(0, len(data), block):
        part = data[start : start + block]
        factors = np.arange(len(part), dtype=np.uint32) * 2 + (2 * start + 1) % 2**32
        total += int(np.sum(factors * part, dtype=np.uint32))
    return total % 2**32


@jax.jit
def _device_checksum(array: jax.Array) -> jax.Array:
    data = array if array.dtype == bool else lax.bitcast_convert_type(array, jnp.uint8)
    index = sum(
        lax.broadcasted_iota(jnp.uint32, data.shape, axis)
        * np.uint32(math.prod(data.shape[axis + 1 :]) % 2**32)
        for axis in range(data.ndim)
    )
    return jnp.sum((2 * index + 1) * data.astype(jnp.uint32), dtype=jnp.uint32)


def _route(path: jax.tree_util.KeyPath) -> list[Any]:
    """A path for JSON: a sequence's index is a list of one, and a dict keeps its int keys."""
    route: list[Any] = []
    for key, name in zip(path, plain_path(path), strict=False):
        if isinstance(key, jax.tree_util.SequenceKey):
            route.append([key.idx])
        else:
            route.append(key.key if isinstance(getattr(key, "key", None), int) else name)
    return route


def _names(route: list[Any]) -> tuple[str, ...]:
    return tuple(str(step[0] if isinstance(step, list) else step) for step in route)


def _nest(items: list[tuple[list[Any], Any]]) -> Tree:
    if not items[0][0]:
        return items[0][1]
    is_sequence = isinstance(items[0][0][0], list)
    children: dict[Any, list[Any]] = {}
    for (step, *rest), array in items:
        children.setdefault(step[0] if is_sequence else step, []).append((rest, array))
    nested = {key: _nest(child) for key, child in children.items()}
    return [nested.get(index) for index in range(max(nested) + 1)] if is_sequence else nested
