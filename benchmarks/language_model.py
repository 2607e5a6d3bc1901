"""A short LoRA fit of distilgpt2 to CLINC150's queries, by AdamW and by `auto_vogn`.

    python -m benchmarks.language_model clinc150.json      # needs the extra "pretrained"

Each method runs in a process of its own, whose peak resident memory covers loading, compiling,
training, calibrating, predicting and scoring. The second table is the compiler's analysis of
programs for long sequences, which are not run.
"""

import argparse
import functools
import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

import vogn_optax as vo
from benchmarks import gpt2, tables
from benchmarks.gpt2 import IGNORED, Tree

LORA_RANK, TOKENS, BATCH, STEPS, SAMPLES = 8, 16, 8, 50, 4
QUERIES = {"train": BATCH * STEPS, "val": 2 * BATCH, "test": 8 * BATCH}
LONG_BATCH = (8, 1024)
ADAMW_RATE = 3e-3


def loss_fn(adapters: Tree, example: Any, frozen: Tree) -> jax.Array:
    """The NLL of one sequence, or of each in a batch."""
    tokens, labels = example
    logits = gpt2.logits(frozen, adapters, tokens)
    token_losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.where(labels != IGNORED, token_losses, 0).sum(-1)


class AdamW:
    def __init__(self) -> None:
        rate = optax.warmup_cosine_decay_schedule(0, ADAMW_RATE, STEPS // 10, STEPS)
        self.tx, self.step = optax.adamw(rate), jax.jit(self._step)

    def _step(self, key: Any, adapters: Tree, opt_state: Tree, batch: Any, frozen: Tree) -> Any:
        loss, grad = jax.value_and_grad(lambda a: loss_fn(a, batch, frozen).mean())(adapters)
        updates, opt_state = self.tx.update(grad, opt_state, adapters)
        return optax.apply_updates(adapters, updates), opt_state, loss

    def fitted(self, adapters: Tree, opt_state: Tree, frozen: Tree, validation: Any) -> Tree:
        return adapters

    def log_probs(self, adapters: Tree, frozen: Tree, tokens: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(gpt2.logits(frozen, adapters, tokens))


class AutoVogn:
    def __init__(self, **overrides: float) -> None:
        first = gpt2.new_adapters(0, LORA_RANK)
        self.tx = vo.auto_vogn(QUERIES["train"], STEPS, prior_mean=first, **overrides)
        self.step = vo.make_train_step(loss_fn, self.tx)

    def fitted(self, adapters: Tree, opt_state: Tree, frozen: Tree, validation: Any) -> Tree:
        q = jax.jit(vo.posterior)(opt_state, adapters)
        if validation is None:
            return q, 1.0
        model, mask = Partial(gpt2.logits, frozen), validation[1] != IGNORED
        options = {"num_samples": SAMPLES, "batch_size": BATCH, "mask": mask}
        return vo.calibrate(jax.random.key(0), q, model, *validation, **options)

    def log_probs(self, fitted: Tree, frozen: Tree, tokens: jax.Array) -> jax.Array:
        q, temperature = fitted

        def model(adapters: Tree, tokens: jax.Array) -> jax.Array:
            return gpt2.logits(frozen, adapters, tokens) / temperature

        # Each draw's logits join the average a batch at a time. Long sequences go one by one.
        size = max(BATCH * TOKENS // tokens.shape[1], 1)
        predict = vo.predict(model, SAMPLES, batch_size=size, average="softmax")
        return predict(jax.random.key(0), q, tokens)


METHODS = {
    "AdamW": AdamW,
    "`auto_vogn`": AutoVogn,
    "`auto_vogn`, `prior_precision=30`": functools.partial(AutoVogn, prior_precision=30.0),
}


def scorer(method: Any) -> Callable[..., jax.Array]:
    """The compiled function that gives a batch's NLL and accuracy for each token."""

    def scores(fitted: Tree, frozen: Tree, batch: Any) -> jax.Array:
        log_probs, labels = method.log_probs(fitted, frozen, batch[0]), batch[1]
        metrics = vo.metrics.nll, vo.metrics.accuracy
        return jnp.stack([metric(log_probs, labels, mask=labels != IGNORED) for metric in metrics])

    return jax.jit(scores)


def load(file: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    texts = [text for text, _ in json.loads(file.read_text(encoding="utf-8"))[part]]
    rows = np.random.default_rng(0).permutation(len(texts))[: QUERIES[part]]
    return gpt2.tokenize([texts[row] for row in rows], TOKENS)


def batches(examples: Any) -> list[Any]:
    return list(zip(*(np.split(x, len(x) // BATCH) for x in examples), strict=True))


def mean_scores(score: Callable[[Any], jax.Array], examples: Any) -> list[str]:
    counts = [np.sum(labels != IGNORED) for _, labels in batches(examples)]
    nll, accuracy = np.average([score(batch) for batch in batches(examples)], 0, counts)
    return [f"{nll:.2f}", f"{100 * accuracy:.1f}"]


def run(name: str, file: Path) -> list[str]:
    """One row of the first table. The name "published" stands for the model as it comes."""
    train, validation, test = (load(file, part) for part in QUERIES)
    frozen, adapters = gpt2.published_weights(), gpt2.new_adapters(0, LORA_RANK)
    if name not in METHODS:
        return [*mean_scores(functools.partial(scorer(AdamW()), adapters, frozen), test), "", ""]
    method, seconds = METHODS[name](), []
    opt_state = jax.jit(method.tx.init)(adapters)
    for key, batch in zip(jax.random.split(jax.random.key(0), STEPS), batches(train), strict=True):
        start = time.process_time()
        result = method.step(key, adapters, opt_state, batch, frozen)
        adapters, opt_state, _ = jax.block_until_ready(result)
        seconds.append(time.process_time() - start)
    fitted = method.fitted(adapters, opt_state, frozen, validation)
    scores = mean_scores(functools.partial(scorer(method), fitted, frozen), test)
    # Linux counts in KiB, and macOS in bytes.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = peak / 2 ** (20 if sys.platform == "darwin" else 10)
    return [*scores, f"{statistics.median(seconds):.2f}", f"{mebibytes:.0f}"]


def analyse(method: Any, frozen: Tree, shape: tuple[int, int]) -> list[str]:
    """The MiB of a step, and of predicting and scoring, on a batch of this shape."""
    adapters, batch = gpt2.new_adapters(0, LORA_RANK), (jnp.zeros(shape, jnp.int32),) * 2
    opt_state = jax.eval_shape(method.tx.init, adapters)
    fitted = jax.eval_shape(method.fitted, adapters, opt_state, frozen, None)
    programs = [
        method.step.lower(jax.random.key(0), adapters, opt_state, batch, frozen),
        scorer(method).lower(fitted, frozen, batch),
    ]
    return [
        f"{(m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes) / 2**20:.0f}"
        for m in (program.compile().memory_analysis() for program in programs)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="CLINC150 as JSON: lists of (query, intent)")
    file = parser.parse_args().file
    print(tables.header(["method", "NLL", "accuracy", "seconds a step", "peak MiB"]))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in ("published", *METHODS):
            print(tables.line([name, *pool.submit(run, name, file).result()]), flush=True)
    frozen = gpt2.published_weights()
    rows = [[name, *analyse(method(), frozen, LONG_BATCH)] for name, method in METHODS.items()]
    print("\n" + tables.table(["method", "a step, MiB", "predicting and scoring, MiB"], rows))


if __name__ == "__main__":
    main()
