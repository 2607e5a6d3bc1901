"""The models that are timed: ordinary Flax modules, written with no thought of VOGN."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from vogn_optax._command.models import LeNet, Mlp


class ResNet20(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def layer(x: jax.Array, width: int, size: int, stride: int) -> jax.Array:
            x = nn.Conv(width, (size, size), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train)(x)

        x = nn.relu(layer(x, 16, 3, 1))
        for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
            stride = 1 if width == x.shape[-1] else 2
            y = layer(nn.relu(layer(x, width, 3, stride)), width, 3, 1)
            x = nn.relu(y + (x if stride == 1 else layer(x, width, 1, stride)))
        return nn.Dense(10)(x.mean((1, 2)))


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        mask = jnp.tril(jnp.ones((x.shape[-2],) * 2, bool))
        x = x + nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)))
        return x + nn.Dense(x.shape[-1])(hidden), None


class Transformer(nn.Module):
    vocabulary: int
    width: int
    layers: int
    heads: int
    scan: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width)
        shape = (tokens.shape[-1], self.width)
        x = embed(tokens) + self.param("positions", nn.initializers.normal(0.02), shape)
        if self.scan:
            stack = nn.scan(
                nn.remat(Block, prevent_cse=False),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=self.layers,
            )
            x, _ = stack(self.heads)(x, None)
        else:
            for _ in range(self.layers):
                x, _ = Block(self.heads)(x)
        return embed.attend(nn.LayerNorm()(x))


class Lstm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.Dense(10)(nn.RNN(nn.OptimizedLSTMCell(256))(x)[:, -1])


class Workload(NamedTuple):
    """A model and the shape of its batch of inputs."""

    model: nn.Module
    shape: tuple[int, ...]

    def batch(self) -> tuple[jax.Array, jax.Array]:
        x_key, y_key = jax.random.split(jax.random.key(1))
        if isinstance(self.model, Transformer):
            size = self.model.vocabulary
            return tuple(jax.random.randint(key, self.shape, 0, size) for key in (x_key, y_key))
        return jax.random.normal(x_key, self.shape), jax.random.randint(
            y_key, self.shape[:1], 0, 10
        )


TIMED = {
    "MLP 784-1024-1024-10": Workload(Mlp(10, (1024, 1024)), (256, 784)),
    "LeNet-5": Workload(LeNet(10), (128, 28, 28, 1)),
    "ResNet-20": Workload(ResNet20(), (64, 32, 32, 3)),
    "transformer": Workload(Transformer(2048, 128, 4, 4), (32, 128)),
    "transformer, scanned": Workload(Transformer(2048, 128, 4, 4, scan=True), (32, 128)),
    "LSTM": Workload(Lstm(), (64, 64, 64)),
}
COMPILED_ONLY = {"GPT-2 small": Workload(Transformer(50257, 768, 12, 12), (8, 1024))}
