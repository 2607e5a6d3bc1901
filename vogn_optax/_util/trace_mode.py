"""A value that is part of the key of every cache of traces.

Without it `nn.jit`, or `jax.jit` inside a loss, would reuse a trace in which BatchNorm averaged
over other axes, or in which dropout was still on.

Making it empties those caches, so the package does that on import. Were it made when `vo.linen` is
first used, which is often inside a step, that step would be compiled a second time.
"""

import jax

TRACE_MODE = jax.make_user_context(())
