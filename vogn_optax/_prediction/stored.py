"""What a saved fitted model holds, in today's format and in the earlier ones."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vogn_optax._data.scaling import Scaling
from vogn_optax._distributions.correlated import is_calibrated, is_cold
from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._prediction.draws import Draws, draws_from
from vogn_optax._prediction.fingerprint import fingerprint, is_same_function
from vogn_optax._prediction.softening import Softening
from vogn_optax._storage.fitted import read, write
from vogn_optax._util.trees import Tree, take

# Where the settings hold ours beside the user's. Up to format 3 that was "fitted".
_OWN = "vogn_optax.fitted"


def write_fitted(path: Any, parts: dict[str, Any]) -> None:
    """Stores the fields of a `Fitted`. The draws are stored too, since JAX's streams may change."""
    draws, q, probe, columns = (parts[name] for name in ("draws", "posteriors", "probe", "columns"))
    arrays = {"draws": draws._replace(state=None)._asdict(), "state": draws.state}
    arrays["chains"] = parts["chains"]
    if parts["softening"] is not None:
        arrays["softening"] = jax.tree.map(np.asarray, parts["softening"]._asdict())
    if q is not None:
        arrays |= {"params": q.mean, "scale": q.scale, "basis": q.basis}
        arrays |= {"calibrated": np.True_} if is_calibrated(q) else {}
        arrays |= {"cold": np.True_} if is_cold(q) else {}
    own = {"likelihood": parts["likelihood"].to_dict(), "columns": columns}
    own["scaling"] = parts["scaling"].to_dict()
    arrays |= {"scaling": np.True_} if parts["scaling"].changes_units else {}
    if probe is not None and _is_plain(probe):
        arrays["probe"], own["fingerprint"] = probe, _fingerprint(parts["evaluate"], draws, probe)
    write(path, arrays, {**parts["settings"], _OWN: own})


def read_fields(path: Any, evaluate: Callable[..., Tree], params: Tree, state: Tree) -> list[Any]:
    """The fields of a `Fitted`, with its trees arranged like `params` and `state`, if given."""
    stored, settings = read(path, params, state)
    own = settings.pop(_OWN, None) or _from_format_3(stored, settings.pop("fitted"))
    draws = Draws(**stored["draws"] | {"state": stored["state"]})
    if "fingerprint" in own:
        found = _fingerprint(evaluate, draws, stored["probe"])
        if not is_same_function(own["fingerprint"], found):
            raise ValueError(
                f"{path} was fitted with another function: its weights give other outputs in this "
                "one. Pass the model that it was fitted with, with the same settings."
            )
    return [
        Likelihood.from_dict(own["likelihood"]),
        evaluate,
        Scaling.from_dict(own["scaling"]),
        draws,
        Softening(**stored["softening"]) if "softening" in stored else None,
        stored.get("posterior"),
        stored.get("chains"),
        own["columns"] and tuple(own["columns"]),
        settings,
        stored.get("probe"),
    ]


def _fingerprint(evaluate: Callable[..., Tree], draws: Draws, probe: Tree) -> list[Any]:
    params = draws.params if draws.tangent_at is None else draws.tangent_at
    return fingerprint(evaluate, take(params, 0), take(draws.state, 0), probe)


def _is_plain(tree: Tree) -> bool:
    """Whether an archive gives `tree` back in containers that a model can read as it does those."""
    keys = (key for path, _ in jax.tree.leaves_with_path(tree) for key in path)
    return all(hasattr(key, "idx") or isinstance(getattr(key, "key", None), str) for key in keys)


def _from_format_3(stored: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Adds the draws to `stored`. Formats 2 and 3 kept a key instead, if the members had a q."""
    if own["key"]:
        with jax.threefry_partitionable(True):
            key = jax.random.wrap_key_data(stored["key"], impl=own["key"])
            members = stored["posterior"], stored["state"], stored["level"]
            stored["draws"] = draws_from(key, *members, own["num_samples"])._asdict()
    else:
        stored["draws"] = {name: stored.get(name) for name in Draws._fields}
    if "width" in stored:
        stored["softening"] = {"width": stored["width"]}
    old = stored.get("scaling", {})
    tables = {"inputs": (old["origin"], old["extent"])} if "origin" in old else {}
    return own | {"scaling": Scaling(tables, old.get("shift"), old.get("unit")).to_dict()}
