"""The address under which pickles of format 1 look for a posterior."""

from vogn_optax._distributions.diagonal import Gaussian as Gaussian
