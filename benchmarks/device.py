"""Checks ĥ and times whole steps against Adam, on whatever device JAX finds.

    python -m benchmarks.device           # ResNet-18, GPT-2 small, and LoRA on GPT-2 small
    python -m benchmarks.device --tiny    # the same code at a size that a CPU runs

It needs JAX, Flax and optax, and no network. It exits with status 1 if a check fails.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import vogn_optax as vo
from benchmarks.speed.models import Transformer

RANK, LORA_RANK, STEPS = 16, 8, 25
# In float32 at the highest matmul precision, as a share of each leaf's largest entry.
TOLERANCE = 1e-3


class ResNet(nn.Module):
    """ResNet-18 with the default sizes."""

    widths: tuple[int, ...] = (64, 128, 256, 512)
    blocks: int = 2

    @nn.compact
    def __call__(self, x: jax.Array, train: bool, axis_name: str | None) -> jax.Array:
        def layer(x: jax.Array, width: int, size: int, stride: int) -> jax.Array:
            x = nn.Conv(width, (size, size), stride, use_bias=False)(x)
            return nn.BatchNorm(not train, axis_name=axis_name)(x)

        x = nn.max_pool(nn.relu(layer(x, self.widths[0], 7, 2)), (3, 3), (2, 2), "SAME")
        for width in self.widths:
            for _ in range(self.blocks):
                stride = 1 if width == x.shape[-1] else 2
                y = layer(nn.relu(layer(x, width, 3, stride)), width, 3, 1)
                x = nn.relu(y + (x if stride == 1 else layer(x, width, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


class Problem(NamedTuple):
    """`logits(params, frozen, inputs, train, axis_name)`, and everything that it needs."""

    logits: Callable[..., jax.Array]
    params: Any
    frozen: Any
    batch: tuple[jax.Array, jax.Array]

    def batch_loss(self, params: Any, batch: Any, frozen: Any, *mode: Any) -> jax.Array:
        logits = self.logits(params, frozen, batch[0], *mode)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).sum() / len(logits)

    def example_loss(self, train: bool) -> Callable[..., jax.Array]:
        def loss_fn(params: Any, example: Any, frozen: Any) -> jax.Array:
            batch = jax.tree.map(lambda x: x[None], example)
            return self.batch_loss(params, batch, frozen, train, vo.BATCH_AXIS)

        return loss_fn


def resnet(is_tiny: bool) -> Problem:
    model, shape = (
        (ResNet((8, 16), 1), (4, 16, 16, 3)) if is_tiny else (ResNet(), (64, 224, 224, 3))
    )
    rng = np.random.default_rng(0)
    batch = jnp.asarray(rng.standard_normal(shape, np.float32)), jnp.arange(shape[0])
    frozen = jax.jit(model.init, static_argnums=(2, 3))(jax.random.key(0), batch[0], False, None)

    def logits(params: Any, frozen: Any, x: jax.Array, *mode: Any) -> jax.Array:
        return model.apply({"params": params, **frozen}, x, *mode, mutable=["batch_stats"])[0]

    return Problem(logits, frozen.pop("params"), frozen, batch)


def gpt2(is_tiny: bool) -> Problem:
    sizes, shape = ((96, 32, 1, 2), (4, 12)) if is_tiny else ((50257, 768, 12, 12), (4, 1024))
    model = Transformer(*sizes)
    batch = tuple(map(jnp.asarray, np.random.default_rng(0).integers(0, sizes[0], (2, *shape))))
    params = jax.jit(model.init, static_argnums=2)(jax.random.key(0), batch[0], False)
    return Problem(lambda params, _, x, *mode: model.apply(params, x, False), params, None, batch)


def lora(is_tiny: bool) -> Problem:
    """GPT-2, frozen, with a low-rank update beside each dense layer of its MLPs."""
    base, rng = gpt2(is_tiny), np.random.default_rng(1)
    params = {
        f"{block}.{name}": [
            jnp.asarray(rng.standard_normal(shape, np.float32) / 30)
            for shape in ((len(layer["kernel"]), LORA_RANK), (LORA_RANK, len(layer["bias"])))
        ]
        for block, layers in base.params["params"].items()
        if block.startswith("Block")
        for name, layer in layers.items()
        if name.startswith("Dense")
    }

    def logits(params: Any, frozen: Any, x: jax.Array, *mode: Any) -> jax.Array:
        def adapt(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            result, factors = call(*args, **kwargs), params.get(".".join(context.module.path))
            is_adapted = factors and context.method_name == "__call__"
            return result + args[0] @ factors[0] @ factors[1] if is_adapted else result

        with nn.intercept_methods(adapt):
            return base.logits(frozen, None, x)

    return Problem(logits, params, base.params, base.batch)


PROBLEMS = {"ResNet-18": resnet, "GPT-2 small": gpt2, "LoRA": lora}


def curvature_errors(problem: Problem) -> dict[str, float]:
    """For each matmul precision, the worst error of ĥ, plain or rotated, against a Python loop."""
    params, loss_fn = problem.params, problem.example_loss(train=False)
    rng = np.random.default_rng(2)
    bases = {
        name: basis._make(
            side.spanning(jnp.asarray(rng.standard_normal(side.vectors.shape, np.float32)))
            if side.rank
            else side
            for side in basis
        )
        for name, basis in vo.posterior(vo.vogn(1, 1, rank=4).init(params), params).basis.items()
    }

    @jax.jit
    def squares(example: Any) -> Any:
        def rotate(path: Any, grad: jax.Array) -> jax.Array:
            basis = bases.get("/" + jax.tree_util.keystr(path, simple=True, separator="/"))
            return basis.rotate(grad) if basis else grad

        grad = jax.grad(loss_fn)(params, example, problem.frozen)
        return jax.tree.map(jnp.square, [grad, jax.tree.map_with_path(rotate, grad)])

    @jax.jit
    def curvatures(params: Any, batch: Any, bases: Any) -> Any:
        plain, rotated = (
            vo.grad_moments(loss_fn)(params, batch, problem.frozen, basis=b) for b in (None, bases)
        )
        return [plain.curvature, rotated.curvature.squares]

    with jax.default_matmul_precision("highest"):
        each = [jax.tree.leaves(squares(example)) for example in zip(*problem.batch, strict=True)]
    exact = [np.mean(leaves, 0) for leaves in zip(*each, strict=True)]
    # A leaf whose true gradient is 0, such as an attention key's bias, holds only rounding.
    floor = 1e-6 * max(leaf.max() for leaf in exact)
    errors = {}
    for precision in ("highest", "default"):
        with jax.default_matmul_precision(precision):
            found = jax.tree.leaves(curvatures(params, problem.batch, bases))
        pairs = zip(found, exact, strict=True)
        errors[precision] = float(
            np.max([np.abs(a - b).max() / (b.max() + floor) for a, b in pairs])
        )
    return errors


def adam_step(problem: Problem, tx: optax.GradientTransformation) -> Callable[..., Any]:
    def step(key: jax.Array, params: Any, opt_state: Any, batch: Any, frozen: Any) -> Any:
        loss, grad = jax.value_and_grad(problem.batch_loss)(params, batch, frozen, True, None)
        updates, opt_state = tx.update(grad, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return step


def measure(problem: Problem, rank: int | None) -> tuple[float, float, float]:
    """A step's seconds, bytes and seconds to compile: VOGN's at this rank, or Adam's for None."""
    if rank is None:
        tx = optax.adam(1e-4)
        step = adam_step(problem, tx)
    else:
        tx = vo.vogn(1e-4, 10**6, rank=rank)
        step = vo.make_train_step(problem.example_loss(train=True), tx)
    key, state = jax.random.key(0), jax.jit(lambda p: (p, tx.init(p)))(problem.params)
    operands = problem.batch, problem.frozen
    start = time.perf_counter()
    compiled = jax.jit(step).lower(key, *state, *operands).compile()
    compile_seconds = time.perf_counter() - start
    # The mean over 25 steps counts in one refresh of the basis. The first steps warm up.
    seconds = []
    for _ in range(3 + STEPS):
        start = time.perf_counter()
        state = jax.block_until_ready(compiled(key, *state, *operands))[:2]
        seconds.append(time.perf_counter() - start)
    memory = compiled.memory_analysis()
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return statistics.mean(seconds[3:]), size, compile_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="time small models")
    parser.add_argument("--models", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    options = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, float32. Ratios are to Adam.\n")
    print("| model | ĥ error: highest, default | Adam, ms | rank | time | memory | compile |")
    print("|---|---|---|---|---|---|---|")
    failures = []
    for name in options.models:
        errors = curvature_errors(PROBLEMS[name](True))
        failures += [] if errors["highest"] <= TOLERANCE else [name]
        problem = PROBLEMS[name](options.tiny)
        adam = measure(problem, None)
        label = name + " (tiny)" * options.tiny
        start = (
            f"| {label} | {errors['highest']:.0e}, {errors['default']:.0e} | {adam[0] * 1e3:.1f}"
        )
        for rank in (0, RANK):
            ratios = (f"{a / b:.2f}" for a, b in zip(measure(problem, rank), adam, strict=True))
            print(f"{start} | {rank} | {' | '.join(ratios)} |", flush=True)
    if failures:
        sys.exit(f"ĥ is off by more than {TOLERANCE:g} for {', '.join(failures)}.")


if __name__ == "__main__":
    main()
