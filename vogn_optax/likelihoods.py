"""What a model's outputs say about the targets.

A likelihood gives a loss its `nll`, and tells `fit`, `calibrate`, `predict` and the metrics how to
read the outputs. All of them have the methods of `Likelihood`.

Examples:
    >>> likelihood = vo.likelihoods.Categorical()
    >>> def loss_fn(w, example):
    ...     tokens, labels = example
    ...     return likelihood.nll(tokens @ w, labels).sum()
    >>> example = jnp.ones((3, 4)), jnp.array([1, 0, -100])
    >>> round(float(loss_fn(jnp.zeros((4, 2)), example)), 2)
    1.39
"""

from vogn_optax._distributions.likelihood import Likelihood
from vogn_optax._distributions.likelihoods import (
    Bernoulli,
    Categorical,
    Gamma,
    Normal,
    NormalMixture,
    Poisson,
    StudentT,
)

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gamma",
    "Likelihood",
    "Normal",
    "NormalMixture",
    "Poisson",
    "StudentT",
]
