"""CLINC150 as the last layer of the encoder sees it, and the classifier that is trained on it."""

import functools
import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.data import Examples
from benchmarks.pretrained import encoder
from benchmarks.pretrained.encoder import Tree

INTENTS, TOKENS, LORA_RANK = 150, 16, 8
# Of each intent's 100, 20 and 30 queries.
_QUERIES = {"train": 30, "val": 10, "test": 30}
_ENCODING_BATCH = 250


class Classifier(nn.Module):
    """The last layer, a mean over the tokens, and a new head. Padding is a row of zeros."""

    rank: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        is_token = jnp.any(x != 0, -1)
        x = encoder.Layer(self.rank, name="layer")(x, is_token)
        return nn.Dense(INTENTS, name="head")(x.mean(1, where=is_token[..., None]))


def start(model: Classifier, seed: int, x: np.ndarray, published: Tree) -> tuple[Tree, Tree]:
    """The weights to train, and the frozen ones of the layer."""
    fresh = jax.jit(model.init, static_argnums=2)(jax.random.key(seed), x[:1], False)["params"]
    adapters = {name: leaf for name, leaf in fresh["layer"].items() if name not in published}
    trained, frozen = (adapters, published) if model.rank else (published, {})
    return jax.device_put(({"layer": trained, "head": fresh["head"]}, frozen))


@functools.cache
def load(file: Path, cache: Path, part: str) -> Examples:
    """A part of CLINC150 after the frozen layers. Out-of-scope queries have the label -1."""
    stored = json.loads(file.read_text(encoding="utf-8"))
    numbers = {name: i for i, name in enumerate(sorted({name for _, name in stored["train"]}))}
    labels = np.array([numbers.get(name, -1) for _, name in stored[part]], "i4")
    rows = np.arange(len(labels))
    if part in _QUERIES:
        rng = np.random.default_rng(0)
        chosen = (rng.permutation(rows[labels == i])[: _QUERIES[part]] for i in range(INTENTS))
        rows = np.concatenate(list(chosen))
    path = cache / f"{part}.npy"
    if not path.exists():
        tokens = encoder.tokenize([stored[part][row][0] for row in rows], TOKENS)
        batches = np.array_split(tokens, -(-len(rows) // _ENCODING_BATCH))
        cache.mkdir(parents=True, exist_ok=True)
        np.save(
            path, np.concatenate([encoder.hidden_states(b, encoder.LAYERS - 1) for b in batches])
        )
    return Examples(np.load(path), labels[rows])
