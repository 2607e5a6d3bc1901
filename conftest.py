"""Settings shared by the tests and the docstrings' examples."""

import importlib.metadata
import os

os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
# The tests compile thousands of tiny programs and run each once.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0 "
    + os.environ.get("XLA_FLAGS", "")
)
# The older code generator compiles faster. A jaxlib that has dropped the flag aborts on it.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false " + os.environ["XLA_FLAGS"]

import jax
import jax.numpy as jnp
import optax
import pytest

import vogn_optax as vo


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, vo=vo)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
