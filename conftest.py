"""Settings shared by the tests and the docstrings' examples."""

import functools
import gc
import importlib.metadata
import os

os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
# The tests compile thousands of tiny programs and run each once.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0 "
    + os.environ.get("XLA_FLAGS", "")
)
# The older code generator compiles faster, above all in one piece while every core is busy.
# A jaxlib that has dropped a flag aborts on it.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] = (
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1 "
        + os.environ["XLA_FLAGS"]
    )

import jax
import jax.numpy as jnp
import optax
import pytest

import vogn_optax as vo

if jax.__version__.startswith("0.10."):
    # It loads MLIR's dialects anew for each program, which takes a tenth of the tests' time.
    from jax._src.interpreters import mlir

    mlir.make_ir_context = functools.cache(mlir.make_ir_context)

# JAX's caches hold many objects, which each full collection would walk.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, vo=vo)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
