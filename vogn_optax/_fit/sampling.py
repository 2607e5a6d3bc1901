"""How a small network is fitted: by Markov chains, and where they fall short by a tangent model."""

import jax
import jax.numpy as jnp
import numpy as np

from vogn_optax._data.examples import Examples
from vogn_optax._distributions.likelihoods import Normal, is_pair
from vogn_optax._fit.chains import Dynamics, run_chains
from vogn_optax._fit.checkpoints import Checkpoints
from vogn_optax._fit.options import FitOptions
from vogn_optax._fit.prior import read_prior
from vogn_optax._fit.problem import Outline, Problem
from vogn_optax._fit.tangent import tangent_draws
from vogn_optax._jaxpr.linearity import is_linear_model
from vogn_optax._prediction.draws import Draws, outputs_of
from vogn_optax._prediction.softening import Softening
from vogn_optax._util.jit_arrays import jit_arrays
from vogn_optax._util.trees import Tree, take

_NUM_CHAINS, _NUM_DRAWS = 8, 128
# A long chain's steps, times the operations of one example's forward pass.
_LONG_RUN = 1e8
# A tangent model is for so many weights. It is always solved for very few examples, and for up to
# so many if the chains end at a noise of less than this share of the targets' spread.
_TANGENT_WEIGHTS, _VERY_FEW, _TANGENT_ROWS, _SMALL_NOISE = 30_000, 128, 512, 0.03
# A regression's draws count for at least this share of the noise's variance, at a typical input.
_DOUBT, _GREATEST_GAIN = 0.2, 1e4


def sample_network(
    key: jax.Array,
    problem: Problem,
    model: Outline,
    examples: Examples,
    options: FitOptions,
    checkpoints: Checkpoints,
) -> tuple[Draws, Softening | None, Tree]:
    """The draws, what the rows that each chain left out say of their width, and the chains."""
    likelihood, size = problem.likelihood, examples.size
    prior = read_prior(problem.network, examples.resized(1).inputs)
    shares = 1 if options.mesh is None else options.mesh.size
    members = -(-(options.num_members or _NUM_CHAINS) // shares) * shares
    count = options.num_samples or _NUM_DRAWS
    has_tangent = (
        isinstance(likelihood, Normal)
        and model.size <= _TANGENT_WEIGHTS
        and examples.targets.size == size
        and not is_pair(model.outputs)
        and bool(prior.is_random)
    )
    is_exact = has_tangent and size <= _VERY_FEW
    longest = int(np.clip(_LONG_RUN / model.cost, 8000, 32_000))
    if likelihood.has_classes:
        steps, batch_size, dynamics = int(np.clip(size, 2000, longest)), 64, Dynamics(0.95)
    elif is_exact:
        steps, batch_size, dynamics = 2000, 128, Dynamics(0.98)
    else:
        # A chain takes long to resolve a small noise. Unless the data count for more at first, it
        # settles where it takes their fine structure for noise.
        steps, batch_size, dynamics = longest, 128, Dynamics(0.99, first_weight=4.0)
    chains = None if options.start is None else options.start._chains
    if is_exact and np.ptp(examples.targets[examples.mask]) == 0:
        # From targets that are all alike, a chain would learn features that are flat.
        steps, chains = 1, None
    draws, width, chains = run_chains(
        key,
        problem,
        prior,
        examples,
        num_members=members,
        num_kept=2 if is_exact else -(-count // members),
        num_steps=options.num_steps or (steps if chains is None else steps // 4),
        batch_size=options.batch_size or batch_size,
        dynamics=dynamics,
        chains=chains,
        checkpoints=checkpoints,
        progress=options.progress,
    )
    if is_exact or (
        has_tangent and likelihood.fits_noise and np.median(draws.level) < _SMALL_NOISE
    ):
        rows = np.random.default_rng(0).permutation(size)
        solved, rest = np.sort(rows[:_TANGENT_ROWS]), rows[_TANGENT_ROWS:]
        exact = tangent_draws(key, problem, prior, take(examples, solved), chains, count)
        # If there are more examples, they judge between the two.
        judges = take(examples, rest).resized(_TANGENT_ROWS) if len(rest) else None
        if judges is None or _score(problem._replace(mesh=None), exact, judges) > _score(
            problem._replace(mesh=None), draws, judges
        ):
            draws = exact
    softening = None if width is None else Softening(width=width)
    # A linear model's posterior is right as it is, and a tangent model has its own amplitude.
    is_widened = (
        likelihood.is_continuous and options.validation is None and draws.tangent_at is None
    )
    if is_widened and not _is_linear(problem, model, examples.resized(1).inputs):
        rows = np.random.default_rng(0).permutation(size)
        softening = _widening(
            problem._replace(mesh=None), draws, take(examples, rows).resized(_TANGENT_ROWS).inputs
        )
    return draws, softening, chains


def _is_linear(problem: Problem, model: Outline, x: Tree) -> bool:
    jaxpr = jax.make_jaxpr(lambda p, x: problem.network.evaluate(p, None, x))(model.params, x)
    return is_linear_model(jaxpr, len(jax.tree.leaves(model.params)))


@jit_arrays
def _widening(problem: Problem, draws: Draws, x: Tree) -> Softening:
    """Keeps the draws' variance at a share of the predictive one, on the training inputs `x`.

    With more data a network grows sure of how it goes on beyond them, though it is no more right.
    """
    outputs = outputs_of(problem.network.evaluate, problem.likelihood, problem.scaling, draws, x)
    variance = problem.likelihood.relative_variance(outputs)
    gain = jnp.clip(_DOUBT / jnp.median(variance) - 1, 0, _GREATEST_GAIN)
    return Softening(jnp.sqrt(jnp.mean(1 / (1 + gain * variance))), gain)


@jit_arrays
def _score(problem: Problem, draws: Draws, batch: Examples) -> jax.Array:
    likelihood = problem.likelihood
    outputs = outputs_of(problem.network.evaluate, likelihood, problem.scaling, draws, batch.inputs)
    each = jax.vmap(likelihood.log_prob, (0, None, None))
    log_probs = each(likelihood.smoothed(outputs), batch.targets, batch.mask)
    return jax.nn.logsumexp(log_probs, 0, 1 / len(log_probs)).ravel() @ batch.weights
