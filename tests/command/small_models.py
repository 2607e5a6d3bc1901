"""The command with networks of few layers, since a test's time goes into compiling each layer."""

import functools
import sys

import flax.linen as nn

from vogn_optax._command import hosts
from vogn_optax._command.main import main
from vogn_optax._command.models import MODELS, Mlp


class Convolution(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.tanh(nn.Conv(4, (3, 3), use_bias=False)(x))
        return nn.Dense(self.classes, use_bias=False)(x.reshape(len(x), -1))


class Normalised(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(self.classes, use_bias=False)(x.reshape(len(x), -1))
        return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)


SMALL_MODELS = {
    "mlp": functools.partial(Mlp, widths=()),
    "lenet": Convolution,
    "resnet": Normalised,
}


def run(flags):
    MODELS.update(SMALL_MODELS)
    return main(flags)


if __name__ == "__main__":
    hosts.whole_mesh = lambda: None
    sys.exit(run(sys.argv[1:]))
