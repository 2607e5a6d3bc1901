"""`auto_vogn`."""

from vogn_optax._optimizer.auto import auto_vogn as auto_vogn
