"""Runs on CPU what an accelerator would run: its plan, and its rounding in matrix products."""

import contextlib
from unittest import mock

import jax
from jax import lax

from vogn_optax._curvature import examples
from vogn_optax._curvature.rewrite import tiles

PLANS = ("cpu", "accelerator")
# The bits of mantissa that a matrix product keeps of its operands, by default.
MANTISSA_BITS = {"bfloat16": 7, "tensorfloat32": 10}


@contextlib.contextmanager
def plan_for(plan):
    """Whatever is traced inside takes that platform's branch, as on a host with one device."""

    def choose(*operands, cpu, default):
        return (cpu if plan == "cpu" else default)(*operands)

    with (
        mock.patch.object(lax, "platform_dependent", choose),
        mock.patch.object(examples, "may_be_partitioned", lambda _: False),
    ):
        yield


def small_tiles():
    """On CPU, tiles of three rows: a small leaf has several, and mostly one that overlaps."""
    return mock.patch.multiple(tiles, _CPU_ENTRIES=1, _LEAST_SIDE=3, _FEW_TILES=1)


@contextlib.contextmanager
def rounded_products(name):
    """Products that do not ask for the highest precision round their operands first."""
    bind = lax.dot_general_p.bind

    def rounded(*operands, precision, **params):
        if lax.Precision.HIGHEST not in (precision or ()):
            operands = [lax.reduce_precision(x, 8, MANTISSA_BITS[name]) for x in operands]
        return bind(*operands, precision=precision, **params)

    # The setting keeps these traces out of the caches that other tests use.
    with jax.default_matmul_precision(name), mock.patch.object(lax.dot_general_p, "bind", rounded):
        yield
