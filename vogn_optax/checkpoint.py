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

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from vogn_optax._distributions.diagonal import Gaussian
from vogn_optax._distributions.protocol import gaussian_leaves
from vogn_optax._optimizer.tree import prior_templates
from vogn_optax._storage.archive import Archive, write
from vogn_optax._util.checks import check_count
from vogn_optax._util.trees import Tree, align_shapes, unflatten_like

__all__ = ["load_posterior", "restore", "save", "save_posterior"]

PathLike = str | os.PathLike[str]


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
        directory: The run's own folder.
        step: The number of this checkpoint, above that of every other one there.
        tree: Any tree of arrays, numbers and random keys, such as `(params, opt_state)`.
        settings: JSON values that `restore` must be given again, such as the hyperparameters.
        keep: How many of the newest checkpoints to keep.

    Raises:
        FileExistsError: If the folder holds this step or a later one.
    """
    check_count("step", step, 0)
    check_count("keep", keep, 1)
    earlier = _checkpoints(directory)
    if earlier and max(earlier) >= step:
        raise FileExistsError(
            f"{directory} already holds step {max(earlier)}, so step {step} is not saved. "
            "Resume with restore, or use another folder."
        )
    if earlier:
        _open_checkpoint(earlier[max(earlier)], settings)
    write(_absolute(directory) / f"step_{step}", "checkpoint", tree, dict(settings or {}))
    if jax.process_index() == 0:
        for old in sorted(earlier, reverse=True)[keep - 1 :]:
            earlier[old].rmtree()


def restore(
    directory: PathLike, template: Tree, *, settings: Mapping[str, Any] | None = None
) -> tuple[int, Tree]:
    """The newest checkpoint in `directory`, or `(0, template)` if there is none.

    Args:
        directory: The run's own folder.
        template: A tree like the saved one, such as the state of a new run. The result takes its
            shardings, so the number of devices may differ from the run that saved it.
        settings: If given, they must equal those saved.

    Returns:
        The step and the tree. A prior from `with_prior` comes back even if `template` has none.

    Raises:
        ValueError: If the newest checkpoint is damaged or does not match. It is left as it is.
    """
    found = _checkpoints(directory)
    if not found:
        return 0, template
    archive = _open_checkpoint(found[max(found)], settings)
    _, with_priors = prior_templates(template)
    return max(found), archive.read(template if archive.mismatch(with_priors) else with_priors)


def save_posterior(path: PathLike, q: Gaussian, variables: Tree = None) -> None:
    """Stores a posterior for prediction, without the optimizer.

    Args:
        path: A folder that does not exist yet.
        q: The posterior.
        variables: Whatever else the model needs, such as BatchNorm's running statistics.

    Raises:
        FileExistsError: If `path` exists.
    """
    gaussian_leaves(q)
    write(_absolute(path), "posterior", {"mean": q.mean, "stddev": q.stddev, "other": variables})


def load_posterior(path: PathLike, params: Tree = None) -> tuple[Gaussian, Tree]:
    """What `save_posterior` stored.

    Args:
        path: Its folder.
        params: A tree whose structure the posterior should take, such as an Equinox model's.
            Without it the trees are nested dicts and lists, which is what linen uses.

    Returns:
        The posterior and the variables, which are None if there were none.

    Raises:
        ValueError: If it is damaged, or does not match `params`.
    """
    stored = jax.tree.map(jnp.asarray, Archive(_absolute(path), "posterior").read_plain())
    trees = stored["mean"], stored["stddev"]
    if params is not None:
        remedy = "Pass the parameters of the model that it was fitted for."
        trees = tuple(
            unflatten_like(params, align_shapes(t, params, str(path), remedy)) for t in trees
        )
    return Gaussian(*trees), stored.get("other")


def _absolute(path: PathLike) -> epath.Path:
    return epath.Path(path if "://" in str(path) else os.path.abspath(path))


def _checkpoints(directory: PathLike) -> dict[int, epath.Path]:
    """The finished checkpoints. One that is still being written has another name."""
    folder = _absolute(directory)
    entries = folder.iterdir() if folder.exists() else ()
    return {int(p.name[5:]): p for p in entries if re.fullmatch(r"step_\d+", p.name)}


def _open_checkpoint(folder: epath.Path, settings: Mapping[str, Any] | None) -> Archive:
    archive = Archive(folder, "checkpoint")
    wanted = archive.settings if settings is None else json.loads(json.dumps(dict(settings)))
    for name in {**archive.settings, **wanted}:
        if archive.settings.get(name) != wanted.get(name):
            raise ValueError(
                f"{folder} is from a run with {name}={archive.settings.get(name)!r}, not "
                f"{wanted.get(name)!r}. Use the same settings, or another folder."
            )
    return archive
