"""The keywords that `fit` and the adapters' `fit` share."""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from vogn_optax._distributions.likelihood import Likelihood, check_likelihood
from vogn_optax._prediction.fitted import Fitted
from vogn_optax._util.checks import check_count
from vogn_optax._util.devices import data_axes


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitOptions:
    """Those keywords, checked. `fit` says what they mean."""

    likelihood: Likelihood
    weights: Any
    mask: Any
    validation: Any
    standardize: bool
    start: Fitted | None
    optimizer: Any
    num_members: int | None
    num_samples: int | None
    train_samples: int | None
    num_steps: int | None
    batch_size: int | None
    data_size: int | None
    checkpoint: Any
    mesh: Mesh | None
    progress: bool

    def __post_init__(self) -> None:
        check_likelihood(self.likelihood)
        draws = "num_samples", "train_samples"
        for name in (*draws, "num_members", "num_steps", "batch_size", "data_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0 if name in draws else 1)
        if not isinstance(self.start, Fitted | None):
            raise TypeError(f"start must come from fit or load, got {type(self.start).__name__}.")
        data_axes(self.mesh, None)

    @property
    def asks_for_training(self) -> bool:
        """Whether a keyword is given that only an optimizer can honour."""
        return self.optimizer is not None or self.train_samples is not None or self.num_samples == 0

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "FitOptions":
        """The options among a function's `locals()`."""
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})
