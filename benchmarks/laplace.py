"""`laplace` against laplace-torch, on the same weights that Adam has trained.

    python -m benchmarks.laplace      # needs the extras "benchmarks" and "torch"

Times are CPU times of the whole process. The seconds include compilation, and the milliseconds
for each batch come after it.
"""

import collections
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from laplace import Laplace
from laplace.curvature import CurvlinopsEF

import vogn_optax as vo
from benchmarks import data
from benchmarks.data import Examples
from benchmarks.scores import fit_temperature, score
from benchmarks.tables import spread, table

WIDTHS, SEEDS = (196, 50, 50, 10), range(3)
TRAIN, VALIDATION, TEST, UNFAMILIAR = 20_000, 2000, 2000, 1000
BATCH, EPOCHS, L2, SAMPLES = 128, 12, 3e-4, 32

Layers = list[tuple[jax.Array, jax.Array]]
Times = dict[str, float]


def network(layers: Layers, x: jax.Array) -> jax.Array:
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def loss_fn(layers: Layers, example: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(network(layers, example[0]), example[1])


def timed(fn: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    return jax.block_until_ready(fn()), time.process_time() - start


def train(seed: int, batches: list[Examples]) -> tuple[Layers, Times]:
    """The trained weights, and the times of three epochs."""
    rng = np.random.default_rng(seed)
    shapes = itertools.pairwise(WIDTHS)
    layers = [(jnp.asarray(rng.normal(0, m**-0.5, (m, n))), jnp.zeros(n)) for m, n in shapes]
    rate = optax.cosine_decay_schedule(3e-3, EPOCHS * len(batches))
    tx = optax.chain(optax.add_decayed_weights(L2), optax.adam(rate))

    @jax.jit
    def step(layers: Layers, state: Any, batch: Examples) -> Any:
        grad = jax.grad(lambda layers: loss_fn(layers, batch).mean())(layers)
        updates, state = tx.update(grad, state, layers)
        return optax.apply_updates(layers, updates), state

    def run(carry: Any, epochs: int) -> Any:
        for _ in range(epochs):
            for index in rng.permutation(len(batches)):
                carry = step(*carry, batches[index])
        return carry

    start = layers, tx.init(layers)
    carry, seconds = timed(lambda: run(start, 3))
    carry, rest = timed(lambda: run(carry, EPOCHS - 3))
    return carry[0], {"seconds": seconds, "batch": 1000 * rest / (EPOCHS - 3) / len(batches)}


def ours(layers: Layers, batches: list[Examples], validation: Examples, x: Any, **options: Any):
    """The calibrated logits for `x`, and the times of the fit."""
    key, clock = jax.random.key(0), []

    def stream() -> Iterator[Examples]:
        for batch in batches:
            clock.append(time.process_time())
            yield batch

    jax.clear_caches()
    q, seconds = timed(lambda: vo.laplace(loss_fn, layers, stream(), progress=False, **options))
    q, temperature = vo.calibrate(key, q, network, *validation, linearize=True)
    logits = vo.predict(network, SAMPLES, linearize=True)(key, q, x) / temperature
    return logits, {"seconds": seconds, "batch": 1000 * np.median(np.diff(clock))}


def fit_theirs(layers: Layers, batches: list[Examples], **options: Any) -> Any:
    modules = []
    for kernel, bias in jax.device_get(layers):
        linear = torch.nn.Linear(*kernel.shape)
        linear.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.tensor(bias)})
        modules += [linear, torch.nn.ReLU()]
    x, y = (torch.tensor(np.concatenate(part)) for part in zip(*batches, strict=True))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y.long()), BATCH)
    fitted = Laplace(torch.nn.Sequential(*modules[:-1]), "classification", **options)
    fitted.fit(loader)
    return fitted


def theirs(layers: Layers, batches: list[Examples], validation: Examples, x: Any, subset: str):
    """The same for laplace-torch's K-FAC, with a width and a temperature fitted as for ours."""

    def fit() -> Any:
        fitted = fit_theirs(layers, batches, subset_of_weights=subset, hessian_structure="kron")
        fitted.optimize_prior_precision(pred_type="glm", method="marglik")
        return fitted

    fitted, seconds = timed(fit)
    inputs = torch.tensor(np.concatenate([validation.x, x]))
    parts = [fitted._glm_predictive_distribution(part) for part in inputs.split(50)]
    mean, covariance = (torch.cat(part).double().numpy() for part in zip(*parts, strict=True))
    noise = np.random.default_rng(0).standard_normal((SAMPLES // 2, *mean.shape))
    offsets = np.einsum("nij,snj->sni", np.linalg.cholesky(covariance), noise)
    offsets, size = np.concatenate([offsets, -offsets]), len(validation.y)

    def calibrated(width: float) -> np.ndarray:
        logits = mean + width * offsets
        return logits / fit_temperature(logits[:, :size], validation.y)

    trials = map(calibrated, 2.0 ** np.arange(-6, 2.5, 0.5))
    best = min(trials, key=lambda z: score(z[:, :size], validation.y)["nll"])
    return best[:, size:], {"seconds": seconds, "batch": 1000 * seconds / len(batches)}


def diagonal_gap(layers: Layers, batches: list[Examples]) -> float:
    """The greatest relative difference in σ, where both libraries compute the same thing."""
    options = {"subset_of_weights": "all", "hessian_structure": "diag", "backend": CurvlinopsEF}
    expected = fit_theirs(layers, batches, prior_precision=1.0, **options).posterior_scale
    q = vo.laplace(loss_fn, layers, batches, rank=0, prior_precision=1.0, progress=False)
    stddevs = np.concatenate([np.ravel(leaf.T) for leaf in jax.tree.leaves(q.stddev)])
    return float(np.abs(stddevs / expected.detach().numpy() - 1).max())


def flat(split: str, size: int) -> Examples:
    x, y = data.images(split, 14).take(slice(size))
    return Examples(x.reshape(size, -1), y)


def main() -> None:
    examples, validation = flat("train", TRAIN), flat("validation", VALIDATION)
    batches = [examples.take(slice(i, i + BATCH)) for i in range(0, TRAIN - BATCH + 1, BATCH)]
    x, y = flat("test", TEST)
    x = np.concatenate([x, data.digits(14)[::2][:UNFAMILIAR].reshape(UNFAMILIAR, -1)])
    runs = collections.defaultdict(list)
    for seed in SEEDS:
        layers, times = train(seed, batches)
        temperature = fit_temperature(np.array(network(layers, validation.x))[None], validation.y)
        given = layers, batches, validation, x
        results = {
            "Adam + L2 + temperature": (network(layers, x)[None] / temperature, times),
            "`laplace`": ours(*given),
            "`laplace`, rank 64": ours(*given, rank=64),
            "`laplace`, rank 0": ours(*given, rank=0),
            "`laplace`, last layer": ours(*given, deterministic=[True, True, False]),
            "laplace-torch, K-FAC": theirs(*given, "all"),
            "laplace-torch, K-FAC of the last layer": theirs(*given, "last_layer"),
        }
        for name, (logits, times) in results.items():
            runs[name].append(score(logits, y) | times)
    digits = {"nll": 3, "auroc": 3, "seconds": 1, "batch": 1}
    rows = [
        [name, *(spread([run[key] for run in own], n) for key, n in digits.items())]
        for name, own in runs.items()
    ]
    print(table(["method", "NLL", "AUROC", "seconds", "ms a batch"], rows))
    print(
        f"\nThe diagonal σ of the two libraries differ by {diagonal_gap(layers, batches[:8]):.0e}."
    )


if __name__ == "__main__":
    main()
