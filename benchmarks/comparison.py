"""What the studies of quality share: trained networks and logits on disk, and their scores."""

import functools
import hashlib
import pickle
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

import vogn_optax as vo
from benchmarks import scores, signatures, tables, training
from benchmarks.methods import Posterior
from benchmarks.runner import Runner, Scores, Settings, same_signature
from benchmarks.training import KINDS, LABELS, Fit, Task

_DIGITS = {"accuracy": 1, "nll": 3, "ece": 3, "plain nll": 3}
# The test inputs that stand for the familiar, and the training inputs that can be neighbours.
FAMILIAR, _KNOWN = 2000, 10_000
# The isotropic control's σ, over the root mean square of each leaf's weights.
_NOISE_LEVELS, _NOISE_DRAWS = (0.02, 0.1), 8


class Network(NamedTuple):
    """One trained network. Whatever it computes is kept in the cache while its signature holds."""

    options: Namespace
    name: str
    task: Task
    method: str
    settings: Settings
    seed: int

    def cached(self, what: str, compute: Callable[[], Any]) -> Any:
        identity = repr((self.name, self.method, sorted(self.settings.items()), self.seed, what))
        path = self.options.cache / hashlib.sha256(identity.encode()).hexdigest()[:24]
        signature = _of_training(self.task, self.method)
        if path.exists():
            stored, value = pickle.loads(path.read_bytes())
            if same_signature(stored, signature):
                return value
        value = jax.device_get(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".draft").write_bytes(pickle.dumps((signature, value)))
        path.with_suffix(".draft").replace(path)
        return value

    @property
    def data(self) -> Any:
        return self.task.load(self.options)

    def trained(self, watch: Callable[[Fit], Any] | None = None) -> tuple[list, float, list]:
        """The state's leaves, the seconds, and what `watch` gave after each epoch."""

        def compute() -> Any:
            seen, run = [], (self.task, self.method, self.settings, self.seed, self.data.train)
            fit = training.train(*run, each_epoch=lambda fit: watch and seen.append(watch(fit)))
            return jax.tree.leaves(fit.state), fit.seconds, seen

        return self.cached("state", compute)

    def fit(self) -> Fit:
        leaves, seconds, _ = self.trained()
        start = training.begin(self.task, self.method, self.settings, self.seed, self.data.train)
        state = jax.tree.unflatten(jax.tree.structure(start.state), jax.device_put(leaves))
        return Fit(start.method, state, seconds)

    def inputs(self, part: str) -> np.ndarray:
        if part == "unfamiliar":
            return np.concatenate(list(self.data.unfamiliar.values()))
        return getattr(self.data, part).x

    def outputs(self, part: str) -> np.ndarray:
        x, samples = self.inputs(part), self.task.samples
        return self.cached(f"{part} {len(x)}", lambda: training.predict(self.fit(), x, samples))

    def at_mean(self, part: str) -> np.ndarray:
        return self.cached(f"mean {part}", lambda: _under(self.fit(), self.inputs(part)))


def signature(tasks: dict[str, Task], problem: str, method: str, split: str) -> list[float]:
    numbers = _of_training(tasks[problem], method)
    return numbers + (signatures.of_novelty() if split in ("novelty", "controls") else [])


def _of_training(task: Task, method: str) -> list[float]:
    is_told = task.is_pretrained and method == "auto"
    return signatures.of_method(method, is_told) + signatures.of_task(task)


def measure(
    tasks: dict[str, Task],
    options: Namespace,
    problem: str,
    method: str,
    settings: Settings,
    seeds: Sequence[int],
    split: str,
) -> Scores:
    """The scores of one network, or of several seeds as the members of one ensemble.

    Beside "validation" and "test", the split may be "mean" for the test scores of the mean weights.
    For "novelty" and "controls" the scores are each kind of doubt's AUROC on each unfamiliar set.
    """
    members = [Network(options, problem, tasks[problem], method, settings, s) for s in seeds]
    data = members[0].data

    def joined(part: str) -> np.ndarray:
        read = Network.at_mean if split == "mean" else Network.outputs
        return np.concatenate([read(member, part) for member in members])

    if split == "controls":
        return aurocs(_controls(members[0]), data)
    if split == "novelty":
        logits = np.concatenate([joined("test")[:, :FAMILIAR], joined("unfamiliar")], 1)
        return aurocs(scores.doubts(logits), data)
    # One temperature for a whole ensemble, since one for each member leaves it underconfident.
    temperature = scores.fit_temperature(joined("validation"), data.validation.y)
    part = "validation" if split == "validation" else "test"
    found = scores.score(joined(part), getattr(data, part).y, temperature, data.unit)
    return found | {"seconds": round(sum(member.trained()[1] for member in members), 2)}


def aurocs(doubts: dict[str, np.ndarray], data: Any) -> Scores:
    """Each doubt is that of the familiar inputs, and then of each unfamiliar set."""
    ends = np.cumsum([FAMILIAR, *map(len, data.unfamiliar.values())])[:-1]
    parts = {name: np.split(doubt, ends) for name, doubt in doubts.items()}
    return {name: [scores.auroc(own[0], p) for p in own[1:]] for name, own in parts.items()}


def _controls(network: Network) -> dict[str, np.ndarray]:
    """Doubts that need no posterior: nearest features, and `novelty` under isotropic noise."""
    fit, data = network.fit(), network.data
    x = np.concatenate([data.test.x[:FAMILIAR], network.inputs("unfamiliar")])
    known, features = (
        network.cached(f"features {len(x)}", lambda x=x: _under(fit, x, features=True)[0])
        for x in (data.train.x[:_KNOWN], x)
    )
    found = {"nearest features": scores.neighbour_distance(known, features)}

    def noisy(level: float) -> np.ndarray:
        rng = np.random.default_rng(0)

        def draw(w: np.ndarray) -> np.ndarray:
            return w + level * np.sqrt(np.mean(w**2)) * rng.standard_normal(w.shape, "f4")

        draws = (jax.tree.map(draw, jax.device_get(fit.state.params)) for _ in range(_NOISE_DRAWS))
        return np.concatenate([_under(fit, x, params) for params in draws])

    for level in _NOISE_LEVELS:
        logits = network.cached(f"noise {level} {len(x)}", functools.partial(noisy, level))
        found[f"isotropic noise of {level}"] = np.asarray(vo.metrics.novelty(logits))
    return found


def _under(fit: Fit, x: np.ndarray, params: Any = None, features: bool = False) -> np.ndarray:
    """The outputs, or the last dense layer's inputs, under one set of weights."""
    variables = {"params": params or fit.state.params, **fit.state.variables}
    apply = functools.partial(_with_features, fit.method.model, variables)
    return training.in_batches(lambda x: np.asarray(apply(x)[features])[None], x)


@functools.partial(jax.jit, static_argnums=0)
def _with_features(model: nn.Module, variables: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    seen = []

    def note(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
            seen.append(args[0])
        return call(*args, **kwargs)

    with nn.intercept_methods(note):
        return model.apply(variables, x, False), seen[-1]


class Row(NamedTuple):
    """A row of a table. Each of `groups` is the seeds of one model: a network, or an ensemble."""

    label: str
    method: str
    settings: Settings
    groups: list[Sequence[int]]
    split: str = "test"

    def runs(self, runner: Runner, problem: str) -> list[Scores]:
        found = (runner.scores(problem, *self[1:3], seeds, self.split) for seeds in self.groups)
        return [scores for scores in found if scores]


def row(method: str, settings: Settings, seeds: Sequence[int], split: str = "test") -> Row:
    suffix = ", at the mean" if split == "mean" else ""
    return Row(LABELS[method] + suffix, method, settings, [[seed] for seed in seeds], split)


def ensemble(method: str, settings: Settings, seeds: Sequence[int], split: str = "test") -> Row:
    return Row(f"{len(seeds)} × {LABELS[method]}", method, settings, [seeds], split)


def quality_table(runner: Runner, problem: str, rows: Iterable[Row]) -> Iterator[str]:
    names = ["runs", "accuracy, %", "NLL", "ECE", "NLL, no temperature", "settings"]
    yield tables.header([problem, *names])
    for own in rows:
        if not (runs := own.runs(runner, problem)):
            continue
        cells = (
            tables.spread([r[name] for r in runs if name in r], n) for name, n in _DIGITS.items()
        )
        yield tables.line([own.label, str(len(runs)), *cells, tables.settings_cell(own.settings)])
    yield ""


def novelty_table(
    runner: Runner, problem: str, rows: Iterable[Row], sets: list[str]
) -> Iterator[str]:
    """The package's methods are read by `novelty`, and every other by the best of its scores."""
    yield tables.header(
        [problem, "runs", "score", *sets, *["mean"] * (len(sets) > 1), "by entropy"]
    )
    for own in rows:
        if not (runs := own.runs(runner, problem)):
            continue
        found = {name: np.mean([run[name] for run in runs], 0) for name in runs[0]}
        ranked = sorted(found, key=lambda name: -found[name].mean())
        shown = ["novelty"] if issubclass(KINDS[own.method], Posterior) else ranked[:1]
        if own.split == "controls":
            shown = ["nearest features", next(name for name in ranked if "noise" in name)]
        entropy = f"{found['entropy'].mean():.3f}" if "entropy" in found else ""
        for name in shown:
            values = [*found[name], *[found[name].mean()] * (len(sets) > 1)]
            label = "control" if own.split == "controls" else own.label
            yield tables.line(
                [label, str(len(runs)), name, *(f"{value:.3f}" for value in values), entropy]
            )
    yield ""
