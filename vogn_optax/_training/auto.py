"""`auto_vogn`. Its rules lie below the curvature, so only here can it learn to measure a loss."""

from vogn_optax._optimizer import auto
from vogn_optax._training.own_loop import takes_batch_loss

auto_vogn = takes_batch_loss(auto.auto_vogn)
