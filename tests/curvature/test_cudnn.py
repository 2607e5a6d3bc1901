"""cuDNN's attention: JAX's own primitives, which a CPU runs here by plain arithmetic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

import vogn_optax as vo
from tests.oracles import assert_close, loop_grads, moments_of, normal

EXAMPLES, ROWS, TOKENS, HEADS = 3, 2, 4, 2


def attention(query, key, value, bias, lengths, scale):
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", query, key) + (bias if bias.size else 0)
    if lengths.size:
        scores = jnp.where(
            np.arange(TOKENS)[None, None, None] < lengths.reshape(-1, 1, 1, 1), scores, -99
        )
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value), scores.max(-1)


def checked(operands):
    """In float32. As for the real kernels, only the bias may have one row for all."""
    rows = len(operands[0])
    assert all(len(x) in (0, rows) or (i, len(x)) == (3, 1) for i, x in enumerate(operands))
    return [x.astype(jnp.float32) for x in operands[:4]], operands[5]


def forward(*operands, scale, is_training, **_):
    floats, lengths = checked(operands)
    outputs, statistics = attention(*floats, lengths, scale)
    return [outputs.astype(operands[0].dtype), statistics][: 1 + is_training]


def backward(*operands, scale, variadic_args, **_):
    floats, lengths = checked(operands)
    _, pull = jax.vjp(lambda *xs: attention(*xs, lengths, scale)[0], *floats)
    grads = pull(operands[-1].astype(jnp.float32))[: 3 + variadic_args[1]]
    return [grad.astype(operands[0].dtype) for grad in grads]


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 99_999)
    for name, kernel in (("fwd", forward), ("bwd", backward)):
        primitive = getattr(cudnn, f"_dot_product_attention_{name}_p_wrapper")
        mlir.register_lowering(primitive, mlir.lower_fun(kernel), platform="cpu")


def loss_fn(implementation, params, example):
    def attend(query, key, bias=None, **options):
        if implementation == "cudnn":
            query, key, bias = jax.tree.map(lambda x: x.astype(jnp.float16), (query, key, bias))
        return jax.nn.dot_product_attention(
            query, key, key, bias, implementation=implementation, **options
        ).astype(jnp.float32)

    tokens, mask, lengths = example
    frozen = attend(tokens, tokens, mask=mask)
    x = attend(frozen @ params["w"], tokens, params["bias"])
    x, _ = jax.lax.scan(lambda x, bias: (attend(x, tokens, bias, mask=mask), 0), x, params["rows"])
    return jnp.sin(3 * attend(params["query"], x, key_value_seq_lengths=lengths)).sum()


@pytest.mark.parametrize("method", ["auto", "vmap"])
def test_learnt_biases_and_queries_with_masks_and_lengths(method):
    shape = (ROWS, TOKENS, HEADS, 8)
    params = {
        "w": normal(0, 8, 8),
        "bias": normal(1, 1, HEADS, TOKENS, TOKENS),
        "rows": normal(2, 2, ROWS, 1, TOKENS, TOKENS),
        "query": normal(3, *shape),
    }
    masks = (normal(4, EXAMPLES, ROWS, 1, TOKENS, TOKENS) > 0) | np.eye(TOKENS, dtype=bool)[
        None, None, None
    ]
    batch = normal(5, EXAMPLES, *shape), masks, np.int32([[4, 2], [3, 4], [2, 3]])
    expected = moments_of(loop_grads(functools.partial(loss_fn, "xla"), params, batch))
    moments = vo.grad_moments(functools.partial(loss_fn, "cudnn"), method=method, loss_scale=1)
    found = jax.jit(moments)(params, batch)
    assert_close((found.grad, found.curvature), expected, 0.02)
