"""One-example losses that between them reach every rule. Each builds (loss, params, batch)."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.oracles import normal

ZOO = {}
SIZE = 7
TOKENS = np.random.default_rng(0).integers(0, 5, (SIZE, 12))


def score(y):
    return jnp.sum(jnp.sin(y + 0.3))


def case(name, model, shapes, example, rule=None):
    """`example` is a shape or a whole batch; `rule` is expected for the first leaf."""

    def build():
        params = [normal(seed, *shape, scale=0.3) for seed, shape in enumerate(shapes)]
        batch = normal(99, SIZE, *example) if isinstance(example, tuple) else example
        return lambda p, x: score(model(x, *p)), params, batch

    ZOO[name] = build, rule


def flax_case(name, module, example):
    def build():
        batch = normal(99, SIZE, *example) if isinstance(example, tuple) else example
        shapes = jax.eval_shape(module.init, jax.random.key(0), batch[:1])
        seeds = iter(range(100))
        params = jax.tree.map(lambda s: normal(next(seeds), *s.shape, scale=0.3), shapes)
        return lambda p, x: score(module.apply(p, x[None])), params, batch

    ZOO[name] = build, None


def convolution(x, w, strides, padding, **options):
    return lax.conv_general_dilated(x[None], w, strides, padding, **options)


def layers(x, w, b, wrap=lambda f: f):
    return lax.scan(wrap(lambda h, wb: (jnp.tanh(h @ wb[0] + wb[1]), None)), x, (w, b))[0]


def recurrent(xs, w, wrap=lambda f: f):
    return lax.scan(wrap(lambda h, x: (jnp.tanh(h @ w + x),) * 2), xs[0], xs)[1]


def nested_recurrent(xs, w):
    return lax.scan(lambda h, x: (recurrent(x + h, w)[-1], None), xs[0, 0], xs)[0]


@jax.custom_vjp
def skewed_matmul(x, w):
    return x @ w


skewed_matmul.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda saved, g: (saved[1] @ g, 3 * jnp.outer(saved[0], g))
)


@jax.custom_vjp
def clip_cotangent(w):
    return w


clip_cotangent.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_vjp
def transposing_cotangent(w):
    return w


transposing_cotangent.defvjp(
    lambda w: (w, None), lambda _, g: (lax.broadcast_in_dim(g, (1, *g.shape), (2, 1))[0],)
)


@jax.custom_jvp
def straight_through(w):
    return jnp.round(4 * w) / 4


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


@jax.custom_vjp
def looping_backward(x, w):
    return convolution(x, w, (1,), "SAME")


def _looping_backward(saved, g):
    def once(carry):
        grads = jax.vjp(lambda x, w: convolution(x, w, (1,), "SAME"), *saved)[1](g)
        return carry[0] + 1, jax.tree.map(jnp.add, carry[1], grads)

    return lax.while_loop(lambda c: c[0] < 2, once, (0, jax.tree.map(jnp.zeros_like, saved)))[1]


looping_backward.defvjp(lambda x, w: (looping_backward(x, w), (x, w)), _looping_backward)


def weight_norm(w):
    return w / jnp.linalg.norm(w, axis=0)


def spectral_norm(w, hold=lambda u: u):
    def iterate(_, u):
        return (v := (w @ u) @ w) / jnp.linalg.norm(v)

    return w / jnp.linalg.norm(w @ hold(lax.fori_loop(0, 3, iterate, jnp.ones_like(w[0]))))


def experts(x, w):
    first = jnp.sum(x[:, 0] > 0, dtype=jnp.int32)
    # The last token may belong to no group.
    return lax.ragged_dot(x, w, jnp.stack([first // 2, first - first // 2, len(x) - first - 1]))


def segments(xs, w):
    return lax.scan(jax.checkpoint(lambda h, x: (recurrent(x + h, w)[-1], None)), xs[0, 0], xs)[0]


W, V, SEQ = (24, 24), (24,), (11, 24)
OUTER, CHUNKS, SCATTER = "outer product", "chunks", "scatter"

case("dense", lambda x, w, b: x @ w + b, [(24, 9), (9,)], V, OUTER)
case("dense_transposed", lambda x, w: w @ x, [(9, 24)], V, OUTER)
case("dense_by_broadcast", lambda x, w: (x[:, None] * w).sum(0), [(24, 9)], V, OUTER)
case("dense_on_sequence", lambda x, w: x @ w, [W], SEQ, CHUNKS)
case("dense_on_pair", lambda x, w: x @ w, [W], (2, 24), OUTER)
case("heads", lambda x, w: jnp.einsum("hd,hde->he", x, w), [(3, 8, 9)], (3, 8), OUTER)
case("einsum", lambda x, w: jnp.einsum("tij,jki->tk", x, w), [(4, 5, 3)], (10, 3, 4), CHUNKS)
case("bilinear", lambda x, w: jnp.einsum("i,ijk,j->k", x, w, x), [(5, 5, 6)], (5,))
case("reshaped", lambda x, w: x @ w.reshape(24, 6)[::-1], [(12, 12)], V, OUTER)
case("scaled", lambda x, w: x @ (-w * jnp.arange(24.0) / 7), [W], V, OUTER)
case("sliced", lambda x, w: jnp.tanh(x @ w[0]) @ w[1], [(3, *W)], V, OUTER)
case("overlapping_slices", lambda x, w: jnp.tanh(x @ w[:24]) @ w[2:], [(26, 24)], V, OUTER)
case("split", lambda x, w: sum(x @ p for p in jnp.split(w, 2, 1)) ** 2, [W], V, OUTER)
case("joined", lambda x, a, b: x @ jnp.concatenate([a, b], 1), [W, W], V, OUTER)
case("reused", lambda x, w: jnp.tanh(jnp.tanh(x @ w) @ w) @ w, [W], V, OUTER)
case("tied_transposed", lambda x, w: jnp.tanh(x @ w) @ w.T, [(24, 13)], V, OUTER)
case("penalty", lambda x, w: score(x @ w) + 0.1 * jnp.sum(w**2), [W], V, OUTER)
case("weight_norm", lambda x, w, g: x @ (g * weight_norm(w)), [W, V], V, OUTER)
case("weight_norm_twice", lambda x, w: (x @ weight_norm(w)) @ weight_norm(w), [W], V, OUTER)
case("weight_norm_sequence", lambda x, w: x @ weight_norm(w), [W], SEQ, CHUNKS)
case("weight_standardised", lambda x, w: x @ jax.nn.standardize(w, 0), [W], V)
case("spectral_norm", lambda x, w: x @ spectral_norm(w), [W], V, OUTER)
case("spectral_norm_held", lambda x, w: x @ spectral_norm(w, lax.stop_gradient), [W], V, OUTER)
case("spectral_norm_sequence", lambda x, w: x @ spectral_norm(w), [W], SEQ, CHUNKS)
case("masked", lambda x, w: x @ jnp.where(w > 0, w, 0), [W], V, OUTER)
case("masked_columns", lambda x, w: x @ jnp.where(jnp.arange(24) > 5, w, 0), [W], V, OUTER)
case("masked_two_ways", lambda x, w: x @ jnp.tril(w) @ jnp.triu(w), [W], V, CHUNKS)
case("overwritten", lambda x, w: x @ w.at[3].set(1), [W], V, OUTER)
case("permuted_cotangent", lambda x, w: x @ transposing_cotangent(w), [W], V, CHUNKS)
case("ragged", experts, [(3, 24, 25)], SEQ, CHUNKS)
case("ragged_short", experts, [(3, 24, 25)], (3, 24), OUTER)
case("indexed_layers", lambda x, w: lax.fori_loop(0, 3, lambda i, h: h @ w[i], x), [(3, *W)], V)
case("unstacked_layers", lambda x, w: functools.reduce(jnp.matmul, w, x), [(3, *W)], V, OUTER)
case("matrix_inverse", lambda x, w: x @ jnp.linalg.inv(w + 9 * jnp.eye(24)), [W], V)
case("lora", lambda x, a, b: x @ normal(5, *W) + x @ a @ b, [(24, 4), (4, 24)], SEQ)
case("lora_merged", lambda x, a, b: x @ (normal(5, *W) + a @ b), [(24, 4), (4, 24)], V, OUTER)
case("dora", lambda x, a, b: x @ weight_norm(normal(5, *W) + a @ b), [(24, 4), (4, 24)], V)
case(
    "hypernetwork",
    lambda x, w: convolution(x, (x[0] @ w).reshape(2, 2, 3), (1,), "SAME"),
    [(40, 12)],
    (2, 40),
)
case("unused_and_scalar", lambda x, u, s: s * x, [W, ()], V, "shared")
case("fourier", lambda x, w: jnp.fft.irfft(jnp.fft.rfft(x) * jnp.fft.rfft(w)), [W], V)
case("embedding", lambda t, e: e[t].cumsum(0), [(9, 6)], TOKENS, SCATTER)
case("embedding_columns", lambda t, e: jnp.take(e, t, axis=1).cumsum(1), [(6, 9)], TOKENS, SCATTER)
case("embedding_negative", lambda t, e: e[t - 2].cumsum(0), [(9, 6)], TOKENS, SCATTER)
case("embedding_clipped", lambda t, e: jnp.take(e, t, 0, mode="clip"), [(3, 6)], TOKENS, SCATTER)
case("embedding_filled", lambda t, e: jnp.take(e, t, 0, fill_value=0), [(3, 6)], TOKENS, SCATTER)
case("embedding_bytes", lambda t, e: e[t], [(300, 2)], TOKENS.astype(np.uint8), SCATTER)
case("embedding_grid", lambda t, e: e[t, t[::-1]], [(5, 6, 3)], TOKENS, SCATTER)
case("embedding_one_row", lambda t, e: e[t[0]] * e[t[1]], [(5, 6)], TOKENS, SCATTER)
case("embedding_twice", lambda t, e: e[t] * e[t[::-1]], [(9, 6)], TOKENS, SCATTER)
case("embedding_positions", lambda x, e: x * e[jnp.arange(11) // 2], [(20, 24)], SEQ, SCATTER)
case("embedding_tied", lambda t, e: jnp.tanh(e[t]) @ e.T, [(40, 30)], TOKENS, CHUNKS)
case("embedding_large", lambda t, e: e[7 * t].cumsum(0), [(40, 12)], TOKENS, SCATTER)
case("embedding_large_columns", lambda t, e: e.T[7 * t].cumsum(0), [(6, 40)], TOKENS, SCATTER)
case("embedding_scalars", lambda t, e: e[7 * t].cumsum(0), [(40,)], TOKENS, SCATTER)
case("embedding_padding", lambda t, e: e.at[0].set(0)[7 * t].cumsum(0), [(40, 6)], TOKENS, SCATTER)
case("embedding_sliced", lambda t, e: e[2:, 1:][7 * t].cumsum(0), [(40, 6)], TOKENS, SCATTER)
case(
    "embedding_joined",
    lambda t, a, b: jnp.vstack([b, a])[7 * t],
    [(40, 6), (9, 6)],
    TOKENS,
    SCATTER,
)
case(
    "embedding_stacked",
    lambda t, e: jax.vmap(lambda e, t: e[7 * t])(e, t[:3]),
    [(3, 40, 6)],
    TOKENS,
    SCATTER,
)
case(
    "embedding_tied_last",
    lambda t, e: e @ jnp.tanh(e[7 * t]).sum(0),
    [(40, 30)],
    TOKENS,
    f"{OUTER} + {SCATTER}",
)
case("embedding_window", lambda t, e: lax.dynamic_slice_in_dim(e, t[0], 2), [(9, 6)], TOKENS)
case("along_axis", lambda t, e: jnp.take_along_axis(e, t.reshape(3, 4), 1), [(3, 5)], TOKENS)
case("scan_layers", layers, [(3, *W), (3, 24)], V, OUTER)
case("scan_layers_sequence", layers, [(3, *W), (3, 24)], SEQ, CHUNKS)
case(
    "scan_layers_remat",
    functools.partial(layers, wrap=jax.checkpoint),
    [(3, *W), (3, 24)],
    V,
    OUTER,
)
STACK = [(3, *W), (3, 24)]
case("scan_layers_twice", lambda x, w, b: layers(layers(x, w, b), w, b), STACK, V, OUTER)
case(
    "scan_layers_twice_sequence", lambda x, w, b: layers(layers(x, w, b), w, b), STACK, SEQ, CHUNKS
)
case(
    "scan_layers_normalised", lambda x, w, b: layers(x, w / jnp.linalg.norm(w), b), STACK, V, OUTER
)
case("scan_layers_clipped", lambda x, w, b: layers(x, clip_cotangent(w), b), STACK, V, CHUNKS)
case(
    "scan_layers_repeated",
    lambda x, w, b: lax.scan(lambda h, _: (layers(h, w, b), None), x, length=2)[0],
    STACK,
    V,
    CHUNKS,
)
case(
    "scan_of_scan_layers",
    lambda x, w, b: lax.scan(lambda h, wb: (layers(h, *wb), None), x, (w, b))[0],
    [(2, 5, *W), (2, 5, 24)],
    V,
    OUTER,
)
case("recurrent", recurrent, [W], SEQ, CHUNKS)
case("recurrent_short", recurrent, [W], (3, 24), OUTER)
case("recurrent_remat", functools.partial(recurrent, wrap=jax.checkpoint), [W], SEQ, CHUNKS)
case("recurrent_segments", segments, [W], (4, 14, 24), "direct")
case(
    "recurrent_weight_norm",
    lambda xs, w: lax.scan(lambda h, x: (jnp.tanh(h @ weight_norm(w) + x),) * 2, xs[0], xs)[1],
    [W],
    SEQ,
    CHUNKS,
)
case(
    "recurrent_one_token",
    lambda t, e: lax.scan(lambda h, i: (jnp.tanh(h + e[7 * i]),) * 2, jnp.zeros(6), t)[1],
    [(40, 6)],
    TOKENS,
    SCATTER,
)
case("recurrent_nested", nested_recurrent, [W], (4, 3, 24), CHUNKS)
case(
    "recurrent_embedding",
    lambda t, e: lax.scan(lambda h, i: (jnp.tanh(h + e[i].sum(0)),) * 2, e[0] * 0, t.reshape(6, 2))[
        1
    ],
    [(30, 6)],
    TOKENS,
)
case(
    "recurrent_convolution",
    lambda x, w: lax.scan(
        lambda h, _: (jnp.tanh(convolution(h, w, (1,), "SAME")[0]), None), x, length=3
    )[0],
    [(9, 9, 3)],
    (9, 10),
    CHUNKS,
)
case(
    "recurrent_weights",
    lambda x, w: lax.scan(lambda m, v: (m + jnp.outer(v, v @ m) / 99, v @ m), w, x)[1],
    [W],
    SEQ,
)
case("remat", lambda x, w: jax.checkpoint(lambda h: jnp.tanh(h @ w))(x), [W], V, OUTER)
case("nested_jit", lambda x, w: jax.jit(lambda a: jax.jit(jnp.matmul)(a, w))(x), [W], V, OUTER)
case(
    "cond",
    lambda x, w: lax.cond(x[0] > 0, lambda: jnp.sqrt(x[0]) * (x @ w), lambda: x),
    [W],
    V,
    OUTER,
)
case(
    "cond_both",
    lambda x, w, v: lax.cond(x[0] > 0, lambda: jnp.tanh(x @ v) @ w, lambda: w @ x),
    [W, W],
    V,
    OUTER,
)
case(
    "cond_shared",
    lambda x, w: lax.cond(w[0, 0] > 0, lambda: x @ w, lambda: 2 * w @ x),
    [W],
    V,
    OUTER,
)
case(
    "cond_with_effect",
    lambda x, w: lax.cond(
        w.sum() < 99,
        lambda: (jax.debug.callback(lambda: None), convolution(x, w, (1,), "SAME"))[1],
        lambda: x[None],
    ),
    [(2, 2, 3)],
    (2, 9),
)
case(
    "switch",
    lambda x, w: lax.switch(
        jnp.argmax(x[0, :3]), [lambda k=k: jnp.cos(k * x @ w) for k in range(3)]
    ),
    [W],
    SEQ,
    CHUNKS,
)
case("custom_vjp", lambda x, w: skewed_matmul(x, w), [W], V, OUTER)
case("custom_vjp_nonlinear", lambda x, w: x @ clip_cotangent(w), [W], V, CHUNKS)
case("custom_vjp_while", lambda x, w: looping_backward(x, w), [(2, 2, 3)], (2, 9))
case("custom_jvp", lambda x, w: jax.nn.relu(x @ straight_through(w)), [W], V, OUTER)
case("input_gradient", lambda x, w: jax.grad(lambda v: score(v @ w))(x), [W], V, OUTER)
case(
    "attention",
    lambda x, w: jax.nn.dot_product_attention(
        *jnp.einsum("td,dshe->sthe", x, w), implementation="xla"
    ),
    [(24, 3, 2, 4)],
    SEQ,
    CHUNKS,
)

flax_case("conv_1d", nn.Conv(4, (3,), strides=2, padding="CAUSAL", kernel_dilation=2), (11, 3))
flax_case("conv_long_kernel", nn.Conv(2, (19,)), (30, 2))
flax_case("conv_2d", nn.Conv(4, (3, 3)), (8, 8, 4))
flax_case(
    "conv_2d_strided", nn.Conv(4, (3, 2), strides=(2, 3), padding=((2, 0), (1, 3))), (9, 8, 3)
)
flax_case("conv_2d_whole", nn.Conv(12, (4, 4), padding="VALID"), (4, 4, 3))
flax_case("conv_3d", nn.Conv(3, (2, 3, 2), padding="CIRCULAR"), (4, 5, 4, 2))
flax_case("conv_groups", nn.Conv(6, (3, 3), feature_group_count=2), (6, 6, 4))
flax_case("conv_depthwise", nn.Conv(4, (3, 3), feature_group_count=4), (6, 6, 4))
flax_case("conv_transposed", nn.ConvTranspose(3, (3, 3), strides=(2, 2)), (4, 5, 2))
flax_case("conv_local", nn.ConvLocal(3, (2,)), (5, 2))
flax_case("layer_norm", nn.Sequential([nn.Dense(8), nn.LayerNorm()]), (5, 6))
flax_case("group_norm", nn.Sequential([nn.Conv(8, (3,)), nn.GroupNorm(2)]), (5, 6))
flax_case("rms_norm", nn.Sequential([nn.Dense(8), nn.RMSNorm()]), (6,))
flax_case("flax_attention", nn.MultiHeadAttention(2), (10, 8))
flax_case("lstm", nn.RNN(nn.LSTMCell(6, param_dtype=float)), (10, 5))
flax_case("fused_lstm", nn.RNN(nn.OptimizedLSTMCell(6, param_dtype=float), reverse=True), (10, 5))
flax_case("gru", nn.RNN(nn.GRUCell(6, param_dtype=float), unroll=2), (10, 5))
