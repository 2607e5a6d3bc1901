"""The address under which pickles of format 1 look for the optimizer's state."""

from vogn_optax._optimizer.record import VognState as VognState
