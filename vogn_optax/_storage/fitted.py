"""The arrays of a fitted model, as an archive."""

from typing import Any

import jax
import jax.numpy as jnp

from vogn_optax._distributions.basis import Basis, Rotation
from vogn_optax._distributions.correlated import as_cold, gaussian
from vogn_optax._storage import folders
from vogn_optax._storage.archive import Archive, save_arguments
from vogn_optax._util.trees import Tree, align, by_path, describe, unflatten_like

_KIND = "fitted model"
_REMEDY = "Pass the model that it was fitted with."


def write(path: folders.PathLike, arrays: dict[str, Tree], settings: dict[str, Any]) -> None:
    """Stores them in a folder that does not exist yet."""
    folders.write_folder(folders.locate(path), save_arguments(_KIND, arrays, settings))


def read(
    path: folders.PathLike, params: Tree, state: Tree
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays and the settings. Trees are dicts and lists, unless they have a template here."""
    folder = folders.locate(path)
    if folders.is_unfinished(folder):
        raise FileNotFoundError(f"{path} holds no finished model. Save it again.")
    kind = "checkpoint" if folders.finished_steps(folder) else Archive(folder).kind
    if kind != _KIND:
        raise ValueError(
            f"{path} holds a {kind}, not a fitted model. Open it with vogn_optax.checkpoint, and "
            "give its posterior to Fitted.from_posterior."
        )
    archive = Archive(folder)
    stored = jax.tree.map(jnp.asarray, archive.read_plain({}))
    for name in stored.keys() & {"params", "scale", "tangent_at"}:
        stored[name] = _arranged(stored[name], params, str(path))
    for name in stored.get("draws", {}).keys() & {"params", "tangent_at"}:
        stored["draws"][name] = _arranged(stored["draws"][name], params, str(path))
    stored["state"] = _arranged(stored.get("state"), state, str(path))
    if "scale" in stored:
        bases = {
            name: Basis(**{side: Rotation(**rotation) for side, rotation in basis.items()})
            for name, basis in stored.get("basis", {}).items()
        }
        q = gaussian(stored["params"], stored["scale"], bases, calibrated="calibrated" in stored)
        stored["posterior"] = as_cold(q) if "cold" in stored else q
    return stored, dict(archive.settings)


def keep_run(directory: folders.PathLike, step: int, run: Tree, settings: dict[str, Any]) -> None:
    """Adds a checkpoint of a fit that is under way."""
    arguments = save_arguments("checkpoint", run, settings)
    folders.write_step(folders.locate(directory), step, 2, arguments)


def last_run(directory: folders.PathLike) -> tuple[int, Archive] | None:
    """The latest step that `keep_run` stored, and its archive."""
    found = folders.finished_steps(folders.locate(directory))
    return (max(found), Archive(found[max(found)])) if found else None


def _arranged(stacked: Tree, template: Tree, name: str) -> Tree:
    if not jax.tree.leaves(template):
        return stacked
    leaves = align(stacked, template, name, _REMEDY)
    for (path, wanted), leaf in zip(by_path(template).items(), leaves, strict=True):
        if leaf.shape[1:] != jnp.shape(wanted):
            raise ValueError(
                f"{name} has shape {leaf.shape[1:]} for the leaf {describe(path)}, whose shape is "
                f"{jnp.shape(wanted)}. {_REMEDY}"
            )
    return unflatten_like(template, leaves)
