"""`influence` by the linear datamodeling score (Park et al. 2023), and its cost.

That score is the rank correlation, for each query, between the summed influence of a random half
of the data and the margin of a network that was trained on that half.
"""

import functools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats

import vogn_optax as vo
from benchmarks import clock, data, models, signatures, tables, training
from benchmarks.runner import Runner, Scores, Settings, selected
from vogn_optax.likelihoods import Categorical

SIZE, QUERIES, HALVES, STEPS = 4000, 100, 40, 300
DAMPINGS = (0.01, 0.1, 1.0)
NETWORKS = {"MLP": models.Mlp(10), "LeNet-5": models.LeNet(10)}


def muon(data_size: int, num_steps: int) -> optax.GradientTransformation:
    """The README's optimizer, with a cosine schedule."""
    return optax.contrib.muon(optax.cosine_decay_schedule(0.02, num_steps), weight_decay=0.1)


def trained(network: Any, train: data.Examples, seed: int, steps: int) -> Any:
    """The tracked posterior as it comes, and the network's function."""
    options = {"num_members": 1, "num_samples": 1, "batch_size": 128, "progress": False}
    options |= {"optimizer": muon, "num_steps": steps, "validation": False}
    fitted = vo.linen.fit(jax.random.key(seed), network, train, likelihood=Categorical(), **options)
    return fitted.posteriors[0], lambda params, x: network.apply({"params": params}, x, False)


def _loss(apply_fn: Any, params: Any, example: Any) -> jax.Array:
    logits = apply_fn(params, example[0][None])[0]
    return optax.softmax_cross_entropy_with_integer_labels(logits, example[1])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(network: Any, tx: Any, params: Any, opt_state: Any, batch: data.Examples) -> Any:
    def loss(params: Any) -> jax.Array:
        logits = network.apply(params, batch.x, False)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.y).mean()

    updates, opt_state = tx.update(jax.grad(loss)(params), opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def _trained(network: Any, tx: Any, steps: int, seed: int, train: data.Examples) -> Any:
    params = training.initial_variables(network, seed, train.x[:1])
    opt_state = tx.init(params)
    for rows in np.random.default_rng(seed).integers(len(train.y), size=(steps, 128)):
        params, opt_state = _step(network, tx, params, opt_state, train.take(rows))
    return params


def _margins(network: Any, train: Any, queries: Any, halves: np.ndarray) -> np.ndarray:
    tx, found = muon(SIZE, STEPS), []
    for index, rows in enumerate(halves):
        params = _trained(network, tx, STEPS, index, train.take(rows))
        logits, is_right = network.apply(params, queries.x, False), np.eye(10)[queries.y] > 0
        found.append(logits[is_right] - jax.nn.logsumexp(logits, 1, where=~is_right))
    return np.array(found)


def ekfac(loss: Any, params: Any, train: Any, queries: Any, sampled: Any) -> list[np.ndarray]:
    """Scores at each damping, with every layer's whole eigenbasis and its exact eigenvalues."""
    each = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))
    leaves = [jax.tree.leaves(each(params, tuple(part))) for part in (sampled, train, queries)]
    scores = np.zeros((len(DAMPINGS), QUERIES, SIZE))
    for stacks in zip(*leaves, strict=True):
        stacks = [x.reshape(len(x), -1, x.shape[-1]) for x in stacks]
        sums = (jnp.einsum(f"nij,n{side}", *stacks[:1] * 2) for side in ("kj->ik", "ik->jk"))
        left, right = (np.linalg.eigh(factor)[1] for factor in sums)
        fisher, examples, asked = ((left.T @ x @ right).reshape(len(x), -1) for x in stacks)
        values = jnp.mean(fisher**2, 0)
        for index, damping in enumerate(DAMPINGS):
            scores[index] += asked / (values + damping * values.mean()) @ examples.T
    return list(scores)


def measure(
    options: Namespace, problem: str, method: str, _: Settings, seeds: Sequence[int], split: str
) -> Scores:
    """The scores of one network, and the time of 100 queries on 50,000 examples."""
    parts, network = data.fashion(options.data), NETWORKS[problem]
    train, queries = parts.train.take(slice(SIZE)), parts.test.take(slice(QUERIES))
    rng = np.random.default_rng(seeds[0])
    halves = np.array([rng.permutation(SIZE)[: SIZE // 2] for _ in range(HALVES)])
    margins = _margins(network, train, queries, halves)

    def score(scores: np.ndarray) -> float:
        pairs = zip(scores[:, halves].sum(2), margins.T, strict=True)
        return float(np.mean([stats.spearmanr(*pair).statistic for pair in pairs]))

    q, apply_fn = trained(network, train, seeds[0], 2 * STEPS)
    loss = functools.partial(_loss, apply_fn)

    def ours(size: int, **options: Any) -> np.ndarray:
        batches = [parts.train.take(slice(i, i + 1000)) for i in range(0, size, 1000)]
        return vo.influence(loss, q, queries, batches, progress=False, **options)

    logits = apply_fn(q.mean, train.x)
    sampled = train.x, jax.random.categorical(jax.random.key(0), logits)
    rival = ekfac(loss, q.mean, train, queries, sampled)
    errors = np.maximum(-np.expm1(jax.nn.log_softmax(logits)[np.arange(SIZE), train.y]), 1e-7)
    epoch = functools.partial(_trained, network, optax.adam(1e-3), 390, 0, train)
    return {
        "influence": score(ours(SIZE)),
        "EK-FAC": max(map(score, rival)),
        "influence, roots": score(ours(SIZE, root_errors=True)),
        "EK-FAC, roots": max(score(x / errors**0.5) for x in rival),
        "training accuracy": float(np.mean(logits.argmax(1) == train.y)),
        "epochs of Adam": float(clock.ratios([epoch, lambda: ours(50_000, top_k=10)], 1)[1]),
    }


@functools.cache
def signature(problem: str = "", method: str = "", split: str = "") -> list[float]:
    """Some scores of a small network."""
    method, state, _ = signatures.train("tracked muon")
    q, queries = method.compiled("posterior", state), signatures.EXAMPLES.take(slice(2))
    loss = functools.partial(_loss, functools.partial(method.apply, state.variables))
    scores = vo.influence(loss, q, queries, [queries], progress=False).ravel()
    return (scores / scores[0]).tolist()


def report(runner: Runner, options: Namespace) -> Iterator[str]:
    """One seed."""
    runs = {name: runner.each(name, "muon", {}, [1]) for name in selected(NETWORKS, options.only)}
    rows = [[name, *(f"{x:.2f}" for x in own[0].values())] for name, own in runs.items() if own]
    yield tables.table(["network", *next((own[0] for own in runs.values() if own), ())], rows)
