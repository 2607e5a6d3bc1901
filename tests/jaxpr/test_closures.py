"""A program answers for what its function reads now, and is compiled only when it must be."""

import contextlib
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vogn_optax._jaxpr.closures import keyed, retracing_jit, trace_key
from vogn_optax._util.jit_arrays import jit_arrays

X = np.ones(3, np.float32)
call = retracing_jit(lambda fn, *args: fn(*args))


@contextlib.contextmanager
def no_compiling():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax._src.compiler.compile_or_get_cached", None)
        yield


def changing_model():
    """A model, and changes to what it reads, each with the sum of the outputs after it."""
    read = types.SimpleNamespace(gain=1.0, host=0 * X, device=jnp.zeros(3), link=jnp.abs)

    def model(x):
        def body(total, _):
            return total + read.gain * read.link(x) + read.host, None

        return jax.nn.relu(jax.lax.scan(body, read.device, length=1)[0])

    return model, [
        (lambda: None, 3),
        (lambda: setattr(read, "gain", 2.0), 6),
        (lambda: read.host.fill(3), 15),
        (lambda: setattr(read, "device", jnp.ones(3)), 18),
        (lambda: setattr(read, "link", jnp.negative), 6),
    ]


def test_every_change_is_noticed():
    model, changes = changing_model()
    jitted = jit_arrays(lambda fn, x: fn(x))
    for change, expected in changes:
        change()
        assert np.sum(call(model, X)) == expected
        assert np.sum(jitted(keyed(trace_key(model, X), model), X)) == expected
        assert np.sum(jax.vmap(lambda x: call(model, x))(X[None])) == expected
        with no_compiling():
            call(model, X)
            jitted(keyed(trace_key(model, X), model), X)


def test_new_values_of_closed_over_arrays_and_new_functions_need_no_compiling():
    def model(frozen):
        @jax.custom_vjp
        def identity(x):
            return x

        identity.defvjp(lambda x: (x, None), lambda _, grad: (grad,))
        policy = jax.checkpoint_policies.save_only_these_names("hidden")
        return jax.checkpoint(lambda x: identity(jax.nn.relu(x * frozen)), policy=policy)

    first, second = jnp.full(3, 2.0), jnp.full(3, 5.0)
    call(model(first), X)
    with no_compiling():
        assert call(model(second), X).tolist() == [5, 5, 5]


def test_functions_that_differ_only_in_their_derivatives_keep_their_own():
    def with_slope(slope):
        fn = jax.custom_jvp(lambda x: x.sum())
        fn.defjvps(lambda tangent, *_: slope * tangent.sum())
        return fn

    for slope in (1.0, 2.0):
        assert jax.grad(call, 1)(with_slope(slope), X).tolist() == [slope] * 3


def test_a_function_may_close_over_the_values_of_an_outer_trace():
    with jax.checking_leaks():
        assert jax.grad(lambda gain: call(lambda x: gain * x.sum(), X))(1.0) == 3


def test_the_order_of_operands_and_the_sign_of_zero_are_part_of_the_key():
    functions = [
        lambda x, y: x - y,
        lambda x, y: y - x,
        lambda x, y: x * 0.0,
        lambda x, y: x * -0.0,
    ]
    assert len({trace_key(fn, X, X) for fn in functions * 2}) == len(functions)


def test_a_change_is_noticed_when_jax_writes_constants_as_literals():
    code = "from tests.jaxpr import test_closures as t; t.test_every_change_is_noticed()"
    env = os.environ | {"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1"}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)
