"""The likelihoods that come with the package."""

from vogn_optax._distributions.likelihoods.classes import (
    NOT_LOGITS,
    Bernoulli,
    Categorical,
    class_logits,
    sums_to_one,
)
from vogn_optax._distributions.likelihoods.mixture import NormalMixture
from vogn_optax._distributions.likelihoods.outputs import Noisy, is_pair
from vogn_optax._distributions.likelihoods.positive import Gamma, Poisson
from vogn_optax._distributions.likelihoods.real import Normal, StudentT

__all__ = [
    "NOT_LOGITS",
    "Bernoulli",
    "Categorical",
    "Gamma",
    "Noisy",
    "Normal",
    "NormalMixture",
    "Poisson",
    "StudentT",
    "class_logits",
    "is_pair",
    "sums_to_one",
]
