"""The shape of the package: what it exports, what it loads, and which way imports run."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import vogn_optax as vo

ROOT = Path(vo.__file__).parent
# A module may import from its own layer and from those below.
LAYERS = [
    "__main__ command _command",
    "__init__",
    "sklearn",
    "_tables",
    "linen nnx equinox checkpoint likelihoods metrics _state _gaussian",
    "_fit",
    "_training",
    "_models",
    "_prediction",
    "_storage",
    "_data",
    "_curvature",
    "_optimizer",
    "_distributions",
    "_jaxpr",
    "_util",
]


def imports():
    """Each module's dotted name, with everything that it imports."""
    found = {}
    for path in ROOT.rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
        found[".".join(path.relative_to(ROOT.parent).with_suffix("").parts)] = names
    return found


def own_imports():
    modules = imports()

    def module_of(name):
        parent = name.rpartition(".")[0]
        candidates = name, f"{name}.__init__", parent, f"{parent}.__init__"
        return next(candidate for candidate in candidates if candidate in modules)

    return {
        module: {module_of(n) for n in names if n.startswith("vogn_optax")}
        for module, names in modules.items()
    }


def test_imports_run_one_way():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
    graph = own_imports()
    graphlib.TopologicalSorter(graph).prepare()
    for module, targets in graph.items():
        for target in targets:
            assert depth[module.split(".")[1]] <= depth[target.split(".")[1]], (module, target)


def test_the_command_uses_only_the_public_api():
    for module, targets in own_imports().items():
        if "._command." in module:
            assert {target.split(".")[1] for target in targets} <= {"_command", "__init__"}


def test_unstable_jax_is_confined():
    users = {
        module
        for module, names in imports().items()
        if any(n.startswith(("jax._src", "jax.extend")) for n in names)
    }
    assert users == {"vogn_optax._jaxpr.placeholders", "vogn_optax._jaxpr.walk"}


def test_importing_loads_no_heavy_library():
    heavy = {"equinox", "flax", "matplotlib", "orbax"}
    code = f"import sys, vogn_optax; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_linen_loads_without_nnx_and_inside_a_step_without_a_second_trace():
    step = "jax.jit(lambda: print(vogn_optax.linen.__name__, 'flax.nnx' in sys.modules))"
    code = f"import sys, jax, vogn_optax; step = {step}; step(); step()"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "vogn_optax.linen False\n"


def test_the_public_names():
    assert {name for name in vars(vo) if name[0] != "_"} - {
        "linen",
        "nnx",
        "equinox",
        "checkpoint",
        "command",
        "sklearn",
    } == set(vo.__all__)
    assert " ".join(sorted(vo.__all__)) == (
        "BATCH_AXIS Fitted Gaussian Moments Softening accumulate auto_vogn calibrate check_loss "
        "diagnostics elbo explain fit fit_softening grad_moments influence kl_divergence laplace "
        "likelihoods load make_train_step merge metrics monte_carlo next_prior per_example_grads "
        "posterior predict prior sample scale_by_vogn soften track_posterior vogn with_prior"
    )
