"""The networks. Each takes a batch, and takes dropout as an argument so its rate can be traced."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

_PIXEL_MEAN, _PIXEL_STDDEV = 0.286, 0.353


class Dropout(NamedTuple):
    key: jax.Array
    rate: jax.Array


def drop(x: jax.Array, dropout: Dropout | None, layer: int) -> jax.Array:
    if dropout is None:
        return x
    keep = jax.random.bernoulli(jax.random.fold_in(dropout.key, layer), 1 - dropout.rate, x.shape)
    return x * keep / (1 - dropout.rate)


class MLP(nn.Module):
    hidden: tuple[int, ...]
    outputs: int = 10

    @nn.compact
    def __call__(self, x: jax.Array, dropout: Dropout | None = None) -> jax.Array:
        x = x.reshape(len(x), -1)
        for layer, width in enumerate(self.hidden):
            x = drop(nn.relu(nn.Dense(width)(x)), dropout, layer)
        return nn.Dense(self.outputs)(x)


def standardise(images: jax.Array) -> jax.Array:
    return (images - _PIXEL_MEAN) / _PIXEL_STDDEV


class ImageMLP(MLP):
    def __call__(self, x: jax.Array, dropout: Dropout | None = None) -> jax.Array:
        return super().__call__(standardise(x), dropout)


class ConvPool(nn.Module):
    """A 5×5 convolution and 2×2 max pooling, in a form that a CPU trains about twice as fast.

    Each 2×2 block of pixels becomes one pixel, and the four pooled positions become channels.
    """

    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        n, height, width, channels = x.shape
        shape = (5, 5, channels, self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, shape[-1:])
        pads = [((i, 1 - i), (j, 1 - j), (0, 0), (0, 0)) for i in (0, 1) for j in (0, 1)]
        kernel = jnp.concatenate([jnp.pad(kernel, pad) for pad in pads], axis=-1)
        kernel = kernel.reshape(3, 2, 3, 2, channels, -1).swapaxes(1, 2)
        kernel = kernel.reshape(3, 3, 4 * channels, -1)
        x = x.reshape(n, height // 2, 2, width // 2, 2, channels).swapaxes(2, 3)
        x = x.reshape(n, height // 2, width // 2, -1)
        rows, columns = height // 2 - 2, width // 2 - 2
        if channels == 1:
            windows = [x[:, i : i + rows, j : j + columns] for i in range(3) for j in range(3)]
            y = jnp.concatenate(windows, axis=-1).reshape(-1, 36) @ kernel.reshape(36, -1)
        else:
            layout = ("NHWC", "HWIO", "NHWC")
            y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layout)
        return y.reshape(n, rows, columns, 4, self.features).max(axis=3) + bias


class LeNet5(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, dropout: Dropout | None = None) -> jax.Array:
        x = standardise(x)
        for features in (6, 16):
            x = nn.relu(ConvPool(features)(x))
        return MLP((120, 84))(x, dropout)


class ResNet8(nn.Module):
    """A strided stem and three residual blocks. It trains when `batch_stats` is mutable."""

    widths: tuple[int, ...] = (8, 16, 32)
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: jax.Array, dropout: Dropout | None = None) -> jax.Array:
        conv = functools.partial(nn.Conv, use_bias=False)
        norm = functools.partial(
            nn.BatchNorm,
            use_running_average=not self.is_mutable_collection("batch_stats"),
            momentum=0.95,
            axis_name=self.axis_name,
        )
        x = nn.relu(norm()(conv(self.widths[0], (3, 3), 2)(x)))
        for block, width in enumerate(self.widths):
            stride = 2 if block else 1
            y = nn.relu(norm()(conv(width, (3, 3), stride)(x)))
            y = norm()(conv(width, (3, 3))(y))
            x = nn.relu(y + (conv(width, (1, 1))(x[:, ::2, ::2]) if block else x))
        return nn.Dense(10)(drop(jnp.mean(x, axis=(1, 2)), dropout, 0))


class Regressor(nn.Module):
    """One hidden layer of 50 units. Its two outputs are the mean and the log of the noise level."""

    @nn.compact
    def __call__(self, x: jax.Array, dropout: Dropout | None = None) -> jax.Array:
        mean = MLP((50,), 1)(x, dropout)
        log_noise = self.param("log_noise", nn.initializers.zeros, ())
        return jnp.concatenate([mean, jnp.broadcast_to(log_noise, mean.shape)], axis=-1)
