"""Checkpoints and stored posteriors."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical, normal
from vogn_optax._storage import archive as _archive

STORED = Path(__file__).parents[1] / "data" / "format_1"
PARAMS = {"layers": [{"w": jnp.arange(8.0)}], "half": jnp.ones(2, jnp.bfloat16)}
TX = vo.vogn(
    0.1,
    10,
    prior_precision=6,
    damping=0,
    initial_curvature=1,
    deterministic={"layers": False, "half": True},
)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_stored_samples_of_format_1_open():
    step, (params, opt_state) = vo.checkpoint.restore(
        STORED / "run", (PARAMS, TX.init(PARAMS)), settings={"seed": 1}
    )
    q, variables = vo.checkpoint.load_posterior(STORED / "posterior")
    stddev = {"layers": [{"w": np.full(8, 0.25)}], "half": np.zeros(2)}
    assert step == 3
    for found in (vo.posterior(opt_state, params), q):
        assert_close(found, vo.Gaussian(PARAMS, stddev))
    assert_identical(variables, {"batch_stats": {"mean": np.ones(2)}})


def test_every_kind_of_leaf_comes_back(tmp_path):
    def tree(n):
        return {
            "key": jax.random.key(n),
            "int": n,
            "float": n / 3,
            "numpy": np.full(2, n, np.int64),
            "empty": jnp.ones((0, 2)),
            "flag": jnp.array(n > 0),
            "none": None,
        }

    assert vo.checkpoint.restore(tmp_path / "new", 5) == (0, 5)
    vo.checkpoint.save(tmp_path, 0, tree(7))
    _, restored = vo.checkpoint.restore(tmp_path, tree(0))
    assert jax.tree.map(type, restored) == jax.tree.map(type, tree(7))
    assert all(np.all(restored[name] == value) for name, value in tree(7).items())


def test_only_the_newest_stay_and_a_half_written_one_is_ignored(tmp_path):
    for step in (1, 2, 10):
        vo.checkpoint.save(tmp_path, step, jnp.float32(step))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_10", "step_2"]
    shutil.copytree(tmp_path / "step_2", tmp_path / "step_11.orbax-checkpoint-tmp")
    assert vo.checkpoint.restore(tmp_path, jnp.float32(0)) == (10, 10)
    vo.checkpoint.save(tmp_path, 11, jnp.float32(11))
    assert vo.checkpoint.restore(tmp_path, jnp.float32(0)) == (11, 11)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
def test_another_number_of_devices(tmp_path):
    def on(count, value):
        return jax.device_put(
            value, NamedSharding(Mesh(jax.devices()[:count], "d"), PartitionSpec("d"))
        )

    value = normal(0, 16, 3)
    vo.checkpoint.save(tmp_path, 1, on(8, value))
    for template in (on(2, 0 * value), 0 * value):
        _, restored = vo.checkpoint.restore(tmp_path, template)
        assert (restored.sharding, restored.committed) == (template.sharding, template.committed)
        assert_identical(restored, value)
    assert _archive._device_checksum(on(8, value)) == _archive._checksum(value)


def test_nnx_state_and_posterior(tmp_path):
    def build(seed):
        model = nnx.Sequential(
            nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
        )
        return model, nnx.Optimizer(model, vo.vogn(0.1, 10 + seed), wrt=nnx.Param)

    def posterior(model, optimizer):
        return vo.posterior(optimizer.opt_state, nnx.state(model, nnx.Param))

    saved, fresh = build(1), build(2)
    vo.checkpoint.save(tmp_path, 1, nnx.state(saved))
    vo.checkpoint.save_posterior(tmp_path / "q", posterior(*saved))
    nnx.update(fresh, vo.checkpoint.restore(tmp_path, nnx.state(fresh))[1])
    assert_identical(posterior(*fresh), posterior(*saved))
    assert_identical(
        vo.checkpoint.load_posterior(tmp_path / "q", nnx.state(fresh[0], nnx.Param))[0],
        posterior(*saved),
    )


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "manifest"])
def test_damage_is_reported_and_left_alone(tmp_path, damage):
    value = normal(0, 5000)
    vo.checkpoint.save(tmp_path, 1, value)
    path, data = max(contents(tmp_path).items(), key=lambda item: len(item[1]))
    if damage == "flip":
        path.write_bytes(data[:9000] + bytes([data[9000] ^ 1]) + data[9001:])
    elif damage == "truncate":
        path.write_bytes(data[:9000])
    else:
        (path if damage == "delete" else tmp_path / "step_1" / "_CHECKPOINT_METADATA").unlink()
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="step_1 is damaged"):
        vo.checkpoint.restore(tmp_path, value)
    with pytest.raises(FileExistsError, match="already holds step 1"):
        vo.checkpoint.save(tmp_path, 1, value)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("params", "settings", "message"),
    [
        (
            PARAMS | {"layers": [{"w": jnp.ones(9)}]},
            None,
            r"'0/layers/0/w' is float32\[8\], not float32\[9\]",
        ),
        (PARAMS | {"half": jnp.ones(2)}, None, "is bfloat16"),
        (PARAMS | {"layers": [{"v": jnp.ones(8)}]}, None, "lacks the leaf '0/layers/0/v'"),
        (PARAMS | {"layers": []}, None, "does not match"),
        (PARAMS, {"seed": 2}, "seed=1, not 2"),
    ],
)
def test_a_mismatch_is_named(params, settings, message):
    with pytest.raises(ValueError, match=message):
        vo.checkpoint.restore(STORED / "run", (params, TX.init(PARAMS)), settings=settings)


def test_wrong_kinds_newer_versions_and_existing_paths(tmp_path):
    with pytest.raises(ValueError, match="holds a checkpoint, not a posterior"):
        vo.checkpoint.load_posterior(STORED / "run" / "step_3")
    with pytest.raises(ValueError, match="leaf 'other'"):
        vo.checkpoint.load_posterior(STORED / "posterior", {"other": jnp.ones(2)})
    copy = shutil.copytree(STORED / "posterior", tmp_path / "q")
    with pytest.raises(FileExistsError, match="never overwritten"):
        vo.checkpoint.save_posterior(copy, vo.Gaussian(PARAMS, PARAMS))
    metadata = json.loads((copy / "_CHECKPOINT_METADATA").read_text())
    manifest = json.loads(metadata["custom_metadata"]["vogn_optax"]) | {"version": 2}
    metadata["custom_metadata"]["vogn_optax"] = json.dumps(manifest)
    (copy / "_CHECKPOINT_METADATA").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        vo.checkpoint.load_posterior(copy)
