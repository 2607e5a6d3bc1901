"""Bayesian neural networks in JAX: VOGN as an optax transformation."""

import importlib as _importlib
import typing as _typing

from vogn_optax import likelihoods, metrics
from vogn_optax._curvature.api import Moments, grad_moments, per_example_grads
from vogn_optax._curvature.examples import BATCH_AXIS
from vogn_optax._curvature.explain import explain
from vogn_optax._distributions.diagonal import Gaussian
from vogn_optax._distributions.merging import merge
from vogn_optax._distributions.operations import elbo, kl_divergence, sample
from vogn_optax._fit.api import fit, load
from vogn_optax._optimizer.accumulation import accumulate
from vogn_optax._optimizer.continual import next_prior, with_prior
from vogn_optax._optimizer.diagnostics import diagnostics
from vogn_optax._optimizer.posterior import posterior, prior
from vogn_optax._optimizer.transform import scale_by_vogn, vogn
from vogn_optax._prediction.calibrate import calibrate
from vogn_optax._prediction.fitted import Fitted
from vogn_optax._prediction.predict import predict
from vogn_optax._prediction.softening import Softening, fit_softening, soften
from vogn_optax._training.auto import auto_vogn
from vogn_optax._training.check_loss import check_loss
from vogn_optax._training.influence import influence
from vogn_optax._training.laplace.api import laplace
from vogn_optax._training.monte_carlo import monte_carlo
from vogn_optax._training.step import make_train_step
from vogn_optax._training.tracking import track_posterior
from vogn_optax._util import trace_mode as _trace_mode  # noqa: F401

__all__ = [
    "BATCH_AXIS",
    "Fitted",
    "Gaussian",
    "Moments",
    "Softening",
    "accumulate",
    "auto_vogn",
    "calibrate",
    "check_loss",
    "diagnostics",
    "elbo",
    "explain",
    "fit",
    "fit_softening",
    "grad_moments",
    "influence",
    "kl_divergence",
    "laplace",
    "likelihoods",
    "load",
    "make_train_step",
    "merge",
    "metrics",
    "monte_carlo",
    "next_prior",
    "per_example_grads",
    "posterior",
    "predict",
    "prior",
    "sample",
    "scale_by_vogn",
    "soften",
    "track_posterior",
    "vogn",
    "with_prior",
]

if _typing.TYPE_CHECKING:
    from vogn_optax import checkpoint as checkpoint
    from vogn_optax import equinox as equinox
    from vogn_optax import linen as linen
    from vogn_optax import nnx as nnx
else:

    def __getattr__(name: str) -> object:
        # These import Flax, Equinox or Orbax, which take seconds, so they load on first use.
        if name in ("checkpoint", "equinox", "linen", "nnx"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
