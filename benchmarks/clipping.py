"""Time and memory of `grad_moments` with `clip_norm`, over those without it.

    python -m benchmarks.clipping            # every model
    python -m benchmarks.clipping MLP        # those whose names contain a word

Time is the process's CPU time, as the median ratio over rounds in which the programs take turns.
Memory is the compiled program's arguments, outputs and temporaries.
"""

import sys
from typing import Any

import jax
import optax

import vogn_optax as vo
from benchmarks import tables
from benchmarks.cliffs import time_ratios
from benchmarks.speed.models import TIMED, Workload


def measure(workload: Workload) -> list[str]:
    def loss_fn(params: Any, batch: Any, statistics: Any) -> jax.Array:
        variables = {"params": params, **statistics}
        logits, _ = workload.model.apply(variables, batch[0], True, mutable=list(statistics))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).sum()

    batch = workload.batch()
    statistics = jax.jit(lambda x: workload.model.init(jax.random.key(0), x, False))(batch[0][:1])
    operands = statistics.pop("params"), batch, statistics
    programs, sizes = [], []
    for clip_norm in (None, 1.0):
        moments_fn = vo.grad_moments(vo.linen.per_example(loss_fn), clip_norm=clip_norm)
        compiled = jax.jit(moments_fn).lower(*operands).compile()
        memory = compiled.memory_analysis()
        sizes.append(
            memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        )
        programs.append((lambda compiled=compiled: compiled(*operands), ()))
    return [time_ratios(programs)[1], f"{sizes[1] / sizes[0]:.1f}"]


def main() -> None:
    print(tables.header(["model", "time", "memory"]))
    for name, workload in TIMED.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            print(tables.line([name, *measure(workload)]), flush=True)


if __name__ == "__main__":
    main()
