"""Checkpoints and stored posteriors, with Orbax. On several hosts, every process makes each call.

Examples:
    >>> import tempfile
    >>> params = {"w": jnp.ones(3)}
    >>> opt_state = vo.vogn(1e-3, data_size=100).init(params)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     vo.checkpoint.save(folder, 7, (params, opt_state))
    ...     step, (params, opt_state) = vo.checkpoint.restore(folder, (params, opt_state))
    ...     vo.checkpoint.save_posterior(f"{folder}/q", vo.posterior(opt_state, params))
    ...     q, variables = vo.checkpoint.load_posterior(f"{folder}/q")
    >>> step, q.stddev["w"].shape
    (7, (3,))
"""

from collections.abc import Mapping
from typing import Any

import jax

from vogn_optax._distributions.basis import Basis, Rotation
from vogn_optax._distributions.correlated import as_cold, gaussian, is_calibrated, is_cold
from vogn_optax._distributions.protocol import Distribution, gaussian_leaves
from vogn_optax._optimizer.tree import prior_templates
from vogn_optax._storage import folders
from vogn_optax._storage.archive import METADATA_FILE, Archive, as_json, save_arguments
from vogn_optax._storage.folders import PathLike
from vogn_optax._storage.leaves import without_template
from vogn_optax._util.checks import check_count
from vogn_optax._util.trees import Tree, align_shapes, unflatten_like

__all__ = ["load_posterior", "load_settings", "restore", "save", "save_posterior"]


def save(
    directory: PathLike,
    step: int,
    tree: Tree,
    *,
    settings: Mapping[str, Any] | None = None,
    keep: int = 2,
) -> None:
    """Adds a checkpoint to `directory`. A kill at any moment leaves the earlier one usable.

    Args:
        directory: The run's own folder, or its URL in an object store.
        step: The number of this checkpoint, above that of every other one there.
        tree: Any tree of arrays, numbers and random keys, such as `(params, opt_state)`.
        settings: JSON values that `restore` must be given again, such as the hyperparameters.
        keep: How many of the newest checkpoints to keep.

    Raises:
        FileExistsError: If the folder holds this step or a later one.
        OSError: If the disk is full or refuses the write. The earlier checkpoints stay.
    """
    check_count("step", step, 0)
    check_count("keep", keep, 1)
    folder = folders.locate(directory)
    if earlier := folders.finished_steps(folder):
        if max(earlier) >= step:
            raise FileExistsError(
                f"{directory} already holds step {max(earlier)}, so step {step} is not saved. "
                "Resume with restore, or use another folder."
            )
        _check_checkpoint(Archive(earlier[max(earlier)]), settings)
    folders.write_step(folder, int(step), keep, save_arguments("checkpoint", tree, settings))


def restore(
    directory: PathLike, template: Tree, *, settings: Mapping[str, Any] | None = None
) -> tuple[int, Tree]:
    """The newest checkpoint in `directory`, or `(0, template)` if there is none.

    Args:
        directory: The run's own folder, or its URL in an object store.
        template: A tree like the saved one, such as the state of a new run or its
            `jax.eval_shape`. The result takes its shardings, so the number of devices may differ
            from the run that saved it.
        settings: If given, they must equal those saved.

    Returns:
        The step and the tree. A prior from `with_prior` comes back even if `template` has none.

    Raises:
        ValueError: If the newest checkpoint is damaged or does not match. It is left as it is.
    """
    folder = folders.locate(directory)
    found = folders.finished_steps(folder)
    if not found:
        # Starting afresh here would hide from the user that the path is one level off.
        if (folder / METADATA_FILE).exists():
            raise ValueError(
                f"{directory} is a single {Archive(folder).kind}. Give restore the folder that "
                "holds the step_N folders, and give a posterior to load_posterior."
            )
        return 0, template
    archive = Archive(found[max(found)])
    _check_checkpoint(archive, settings)
    return max(found), archive.read(prior_templates(template))


def save_posterior(
    path: PathLike,
    q: Distribution,
    variables: Tree = None,
    *,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Stores a posterior for prediction, without the optimizer.

    Args:
        path: A folder that does not exist yet, or its URL in an object store.
        q: The posterior, diagonal or correlated.
        variables: Whatever else the model needs, such as BatchNorm's running statistics.
        settings: JSON values for `load_settings`, such as the model's sizes or a temperature.

    Raises:
        FileExistsError: If `path` exists.
        OSError: If the disk is full or refuses the write.
    """
    gaussian_leaves(q)
    tree = {"mean": q.mean, "scale": q.scale, "basis": q.basis, "other": variables}
    if is_calibrated(q):
        tree["calibrated"] = True
    if is_cold(q):
        tree["cold"] = True
    folders.write_folder(folders.locate(path), save_arguments("posterior", tree, settings))


def load_posterior(path: PathLike, params: Tree = None) -> tuple[Distribution, Tree]:
    """What `save_posterior` stored, or the posterior of a saved `Fitted` that has just one.

    Args:
        path: Its folder.
        params: A tree whose structure the posterior should take, such as an Equinox model's.
            Without it the trees are nested dicts and lists, which is what linen uses.

    Returns:
        The posterior and the variables, which are None if there were none.

    Raises:
        ValueError: If it is damaged, or does not match `params`.
    """
    folder = folders.locate(path)
    if folders.finished_steps(folder):
        raise ValueError(
            f"{path} holds checkpoints, not a posterior. Open the newest with restore, and pass "
            "its state and parameters to posterior."
        )
    if folders.is_unfinished(folder):
        raise FileNotFoundError(f"{path} holds no finished posterior. Save it again.")
    archive = Archive(folder)
    if archive.kind == "checkpoint":
        raise ValueError(
            f"{path} holds a checkpoint, not a posterior. Give the folder above it to restore."
        )
    stored = archive.read_plain({"mean": params, "scale": params})
    if archive.kind != "posterior":
        stored = _only_member(stored, path)
    stored = jax.tree.map(without_template, stored)
    mean, scale = stored["mean"], stored["scale"]
    if params is not None:
        remedy = "Pass the parameters of the model that it was fitted for."
        mean, scale = (
            unflatten_like(params, align_shapes(tree, params, str(path), remedy))
            for tree in (mean, scale)
        )
    bases = {
        name: Basis(**{side: Rotation(**rotation) for side, rotation in basis.items()})
        for name, basis in stored.get("basis", {}).items()
    }
    q = gaussian(mean, scale, bases, calibrated="calibrated" in stored)
    return as_cold(q) if "cold" in stored else q, stored.get("other")


def load_settings(path: PathLike) -> dict[str, Any] | None:
    """The `settings` of a stored posterior, or of the newest checkpoint in a run's folder.

    It reads no arrays, so it can tell which model to build before there is a template.

    Args:
        path: The folder that `save` or `save_posterior` was given.

    Returns:
        The settings, which are empty if none were given, or None if nothing is stored there.

    Raises:
        ValueError: If what is stored is damaged.
    """
    folder = folders.locate(path)
    if found := folders.finished_steps(folder):
        return Archive(found[max(found)]).settings
    is_stored = (folder / METADATA_FILE).exists() and not folders.is_unfinished(folder)
    return Archive(folder).settings if is_stored else None


def _only_member(stored: dict[str, Any], path: PathLike) -> dict[str, Any]:
    """A fitted model's arrays, as `save_posterior` would store its member."""
    if "scale" not in stored or len(jax.tree.leaves(stored["scale"])[0]) > 1 or "scaling" in stored:
        raise ValueError(
            f"{path} holds a fitted model that is more than one posterior: it has several members, "
            "or scales its data. Open it with vogn_optax.load, or with its adapter's load."
        )
    names = {"params": "mean", "scale": "scale", "basis": "basis", "state": "other"}
    stacked = {new: stored[old] for old, new in names.items() if old in stored}
    return stored | jax.tree.map(lambda leaf: leaf[0], stacked)


def _check_checkpoint(archive: Archive, settings: Mapping[str, Any] | None) -> None:
    if archive.kind != "checkpoint":
        raise ValueError(
            f"{archive.folder} holds a {archive.kind}, not a checkpoint. Open it with "
            "load_posterior, and keep checkpoints in a folder of their own."
        )
    wanted = archive.settings if settings is None else as_json(settings)
    for name in {**archive.settings, **wanted}:
        if archive.settings.get(name) != wanted.get(name):
            raise ValueError(
                f"{archive.folder} is from a run with {name}={archive.settings.get(name)!r}, not "
                f"{wanted.get(name)!r}. Use the same settings, or another folder."
            )
