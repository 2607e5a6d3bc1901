"""The eight tasks."""

import collections
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import data
from benchmarks.data import Examples
from benchmarks.speed.models import Block
from vogn_optax._command.models import Mlp, ResNet

UCI_SETS = ("concrete", "energy", "yacht")
UCI_SPLITS = 20
_INTENTS, _QUERY_LENGTH, _VOCABULARY = 30, 12, 600


class Regressor(nn.Module):
    """One hidden layer of 50. It gives the means and the learnt noise."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> tuple[jax.Array, jax.Array]:
        means = Mlp(1, (50,))(x, train)[:, 0]
        log_noise = self.param("log_noise", nn.initializers.zeros, ())
        return means, jnp.full_like(means, jnp.exp(log_noise))


class TextClassifier(nn.Module):
    """One transformer block of width 32, averaged over the words."""

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        x, _ = Block(heads=2)(nn.Embed(_VOCABULARY, 32)(tokens))
        is_word = tokens[..., None] > 0
        return nn.Dense(_INTENTS)(nn.LayerNorm()(x).mean(1, where=is_word))


class Parts(NamedTuple):
    """A task's data. Multiplying standardised targets by `unit` restores their units."""

    train: Examples
    validation: Examples
    test: Examples
    unfamiliar: np.ndarray | None = None
    unit: float = 1.0


class Task(NamedTuple):
    """`load(folder, seed)` gives the data. Only the UCI sets have a split for each seed."""

    model: nn.Module
    load: Callable[[Path, int], Parts]
    steps: int
    batch_size: int = 32


def _fashion(size: int, side: int, folder: Path, seed: int) -> Parts:
    sizes = {"train": size, "validation": 1000, "test": 4000}
    parts = (data.images(split, side).take(slice(count)) for split, count in sizes.items())
    return Parts(*parts, data.digits(side)[::2])


def _digits(folder: Path, seed: int) -> Parts:
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    examples = Examples(((x - x.mean()) / x.std()).astype("f4"), y.astype("i4"))
    order = np.random.default_rng(0).permutation(len(y))
    return Parts(*map(examples.take, np.split(order, [500, 1000])))


def _intents(folder: Path, seed: int) -> Parts:
    stored = json.loads((folder / "clinc150.json").read_text(encoding="utf-8"))
    intents = sorted({intent for _, intent in stored["train"]})[::5]
    kept = [
        [pair for pair in stored[part] if pair[1] in intents] for part in ("train", "val", "test")
    ]
    counts = collections.Counter(word for text, _ in kept[0] for word in text.split())
    # 0 is padding, and 1 any word that is too rare.
    numbers = {word: i for i, (word, _) in enumerate(counts.most_common(_VOCABULARY - 2), 2)}

    def tokens(pairs: list[list[str]]) -> np.ndarray:
        rows = [[numbers.get(word, 1) for word in text.split()] for text, _ in pairs]
        return np.array([(row + [0] * _QUERY_LENGTH)[:_QUERY_LENGTH] for row in rows], "i4")

    parts = (Examples(tokens(p), np.array([intents.index(i) for _, i in p], "i4")) for p in kept)
    return Parts(*parts, tokens(stored["oos_test"]))


def _uci(name: str, folder: Path, seed: int) -> Parts:
    with np.load(folder / "uci" / f"{name}.npz") as file:
        x, y, test = file["x"], file["y"], file["test_rows"][seed % UCI_SPLITS]
    rest = np.random.default_rng(seed).permutation(np.setdiff1d(np.arange(len(y)), test))
    validation, train = np.split(rest, [len(rest) // 10])
    examples = Examples(*(((v - v[train].mean(0)) / v[train].std(0)).astype("f4") for v in (x, y)))
    return Parts(*map(examples.take, (train, validation, test)), unit=float(y[train].std()))


TASKS = {
    "Fashion 100, MLP": Task(Mlp(10, (64,)), functools.partial(_fashion, 100, 14), 200),
    "digits 500, MLP": Task(Mlp(10, (64, 64)), _digits, 600),
    "Fashion 4,000, ResNet-8": Task(
        ResNet(10, (8, 8, 16)), functools.partial(_fashion, 4000, 7), 800
    ),
    "Fashion 55,000, MLP": Task(Mlp(10, (32, 32)), functools.partial(_fashion, 55_000, 7), 20_000),
    "CLINC 3,000, transformer": Task(TextClassifier(), _intents, 600),
    **{name: Task(Regressor(), functools.partial(_uci, name), 4000) for name in UCI_SETS},
}
