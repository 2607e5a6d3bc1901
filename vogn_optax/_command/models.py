"""The command's networks: plain Flax modules that know nothing of VOGN."""

import flax.linen as nn
import jax


class Mlp(nn.Module):
    """Two hidden layers of 128, unless `widths` says otherwise."""

    classes: int
    widths: tuple[int, ...] = (128, 128)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.classes)(x)


class LeNet(nn.Module):
    """LeNet-5, padded so that it takes images of any size."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for features in (6, 16):
            x = nn.max_pool(nn.relu(nn.Conv(features, (5, 5))(x)), (2, 2), (2, 2), "SAME")
        x = x.reshape(len(x), -1)
        for features in (120, 84):
            x = nn.relu(nn.Dense(features)(x))
        return nn.Dense(self.classes)(x)


class ResNet(nn.Module):
    """ResNet-8 with BatchNorm: three blocks, whose numbers of channels are `widths`."""

    classes: int
    widths: tuple[int, int, int] = (16, 32, 64)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def layer(x: jax.Array, width: int, size: int, stride: int) -> jax.Array:
            x = nn.Conv(width, (size, size), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)

        x = nn.relu(layer(x, self.widths[0], 3, 1))
        for width, stride in zip(self.widths, (1, 2, 2), strict=True):
            y = layer(nn.relu(layer(x, width, 3, stride)), width, 3, 1)
            x = nn.relu(y + (x if stride == 1 else layer(x, width, 1, stride)))
        return nn.Dense(self.classes)(x.mean((1, 2)))


MODELS = {"mlp": Mlp, "lenet": LeNet, "resnet": ResNet}
