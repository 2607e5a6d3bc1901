"""Time, memory and compile time of whole steps, over Adam's. Nothing is stored.

Beside the models' names, `--only` takes "kernels" and "estimate" for the last two tables.
"""

import functools
import math
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from unittest import mock

import jax

from benchmarks import clock, costs, minilm, tables
from benchmarks.costs import Workload
from benchmarks.models import LeNet, Lstm, Mlp, ResNet, Transformer
from benchmarks.runner import selected

_UNPUBLISHED = functools.partial(minilm.start, is_published=False)
TIMED = {
    "small MLP": Workload(Mlp(10), (128, 196)),
    "wide MLP": Workload(Mlp(10, (1024, 1024)), (256, 784)),
    "LeNet-5": Workload(LeNet(10, fused=False), (128, 28, 28, 1)),
    "LSTM": Workload(Lstm(), (64, 64, 64)),
    "transformer": Workload(Transformer(2048, 128, 4, 4), (32, 128)),
    "scanned transformer": Workload(Transformer(2048, 128, 4, 4, scan=True), (32, 128)),
    "ResNet-20": Workload(ResNet(10, (16, 16, 16, 32, 32, 32, 64, 64, 64)), (64, 32, 32, 3)),
    "full fine-tuning": Workload(minilm.Classifier(150, 0), (32, 16, 384), _UNPUBLISHED),
}
COMPILED_ONLY = {
    "48 equal layers": Workload(Mlp(10, 48 * (64,)), (128, 64)),
    "GPT-2 small": Workload(Transformer(50257, 768, 12, 12), (8, 1024)),
}
_TWO_LAYERS = Workload(Transformer(512, 64, 2, 4), (8, 32))
METHODS = ["tracked", "auto", "vogn", "muon"]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--methods", nargs="+", choices=costs.METHODS, default=METHODS, help="beside Adam")
    add("--seconds", type=float, default=10, help="to time each model at least; 0 only compiles")
    add("--cpu-time", action="store_true", help="for a busy machine, in place of the wall clock")


def report(runner: None, options: Namespace) -> Iterator[str]:
    jax.config.update("jax_enable_compilation_cache", False)
    # The first compilation of a process also starts the compiler.
    costs.measure(Workload(Mlp(2, ()), (2, 2)), ["adam", *options.methods], 0, True)
    columns = ["Adam, ms", "method", "time", "memory", "compiling", "state, copies of the weights"]
    yield tables.header(["model, batch", *columns])
    for name in selected(TIMED | COMPILED_ONLY, options.only):
        workload, seconds = (TIMED | COMPILED_ONLY)[name], options.seconds * (name in TIMED)
        methods = [method for method in options.methods if seconds or method != "muon"]
        found = costs.measure(workload, ["adam", *methods], seconds, options.cpu_time)
        adam, weights = found.pop("adam"), costs.size(jax.eval_shape(workload.operands)[0])
        for method, cost in found.items():
            ratios = [own / other for own, other in zip(cost[:3], adam, strict=False)]
            numbers = [1e3 * adam.seconds, *ratios, cost.state_bytes / weights]
            cells = ["" if math.isnan(number) else f"{number:.2f}" for number in numbers]
            yield tables.line([f"{name}, {workload.shape[0]}", cells[0], method, *cells[1:]])
    if selected(["kernels"], options.only):
        counts = {method: kernels(method) for method in ["adam", *options.methods]}
        rows = [[name, str(n), f"{n / counts['adam']:.2f}"] for name, n in counts.items()]
        yield "\n" + tables.table(["method", "kernels in a usual step", "over Adam's"], rows)
    if selected(["estimate"], options.only):
        rows = [
            [name, f"{estimate_ratio(TIMED[name]):.2f}"] for name in ("wide MLP", "LeNet-5", "LSTM")
        ]
        yield tables.table(
            ["model", "a Gauss-Newton estimate over one that squares gradients"], rows
        )


def kernels(method: str) -> int:
    """The kernels that the CPU's compiler makes of an accelerator's plan, in the cheapest step."""
    with mock.patch.object(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x)):
        jax.clear_caches()
        return count_kernels(costs.measure(_TWO_LAYERS, [method], 0, True)[method].hlo())


def count_kernels(hlo: str) -> int:
    """A conditional counts as its smallest branch, and a loop as all its known trips."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))
    free = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}

    def of_line(line: str) -> int:
        operation = re.search(r" ([a-z][\w-]*)\(", line)[1]
        called = [name for name in re.findall(r"%([\w.-]+)", line)[1:] if name in bodies]
        if operation == "conditional":
            return min(map(of_body, called))
        if operation in ("while", "call"):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            return (int(trips[1]) if trips else 1) * sum(map(of_body, called))
        return operation not in free

    def of_body(name: str) -> int:
        return sum(map(of_line, bodies[name].splitlines()))

    return of_body(re.search(r"^ENTRY %?([\w.-]+)", hlo, re.M)[1])


def estimate_ratio(workload: Workload) -> float:
    """Times a step in which `track_posterior` estimates the curvature, and refreshes no basis."""
    params, variables, batch = workload.operands()
    calls = []
    for name in ("squared", "gauss-newton"):
        method = costs.build(name, workload)
        state = costs.late(method, method.compiled("init", params, variables, None), batch, 1)
        calls.append(functools.partial(method.advance, jax.random.PRNGKey(0), state, batch))
    return clock.ratios(calls)[1]
