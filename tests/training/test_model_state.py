"""Constants, counters, sown values, fp8 scales and BatchNorm in odd places."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical, normal
from tests.training.frameworks import KEY, Equinox

TX = vo.vogn(0.0, 8, deterministic=True)
X = normal(0, 8, 4) + 1


def square(model, x):
    return jnp.mean(model(x) ** 2)


def linen_state(model):
    variables = jax.jit(model.init)(KEY, X)
    return vo.linen.TrainState.create(
        apply_fn=model.apply, params=variables.pop("params"), variables=variables, tx=TX
    )


def ordinary_variables(state, x=X):
    variables = {"params": state.params, **state.variables}
    return jax.jit(lambda v: state.apply_fn(v, x, mutable=list(state.variables))[1])(variables)


class Buffers(nn.Module):
    """It has a variable of every awkward kind."""

    @nn.compact
    def __call__(self, x):
        for name, first, change in [
            ("mask", jnp.array([0.1, -jnp.inf, jnp.nan]), lambda v: v),
            ("rotation", jnp.array([1 + 2j]), lambda v: v * 1j),
            ("seed", jax.random.key(3), lambda v: v),
            ("lowest", jnp.array(jnp.inf), lambda v: jnp.minimum(v, 0)),
            ("large", jnp.int32(2**30 + 1), lambda v: v + 1),
            ("unsigned", jnp.uint32(2**32 - 3), lambda v: v - 1),
            ("flag", jnp.array(True), lambda v: ~v),
            ("half", jnp.bfloat16(1), lambda v: v / 2),
        ]:
            variable = self.variable("buffers", name, lambda first=first: first)
            if not self.is_initializing():
                variable.value = change(variable.value)
        return nn.BatchNorm(False)(x)


def test_every_kind_of_buffer_moves_as_in_an_ordinary_step():
    state = linen_state(nn.remat(Buffers)())
    new = vo.linen.make_train_step(square, num_samples=3)(KEY, state, X[:7])[0].variables
    expected = ordinary_variables(state, X[:7])
    assert_close(new["batch_stats"], expected["batch_stats"])
    assert new["buffers"].pop("seed") == expected["buffers"].pop("seed")
    assert_close(*(v["buffers"].pop("rotation").view(np.float32) for v in (new, expected)))
    assert_identical(new["buffers"], expected["buffers"])
    assert_identical(*(jax.tree.map(lambda x: x.dtype.name, v) for v in (new, expected)))


def test_a_loop_of_ones_own_keeps_its_counters_whole():
    params, variables = {"w": jnp.ones(1)}, {"calls": jnp.int32(6), "flag": jnp.array(True)}
    state = vo.linen.TrainState.create(apply_fn=None, params=params, variables=variables, tx=TX)
    averaged = {"calls": jnp.float32(6.9999995), "flag": jnp.float32(0)}
    new = state.apply_gradients(grads=params, curvature=params, variables=averaged).variables
    assert repr(new) == repr({"calls": jnp.int32(7), "flag": jnp.array(False)})


@pytest.mark.parametrize("lift", [lambda module: module, nn.remat])
def test_a_constant_is_not_copied_for_each_example(lift):
    class Lookup(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(x + self.variable("constants", "t", jnp.ones, (2**16, 4)).value[0])

    lowered = vo.linen.make_train_step(square).lower(
        KEY, linen_state(lift(Lookup)()), jnp.ones((64, 4))
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * 2**20


@pytest.mark.parametrize("collection", ["intermediates", "losses"])
def test_a_sown_value_is_this_batchs(collection):
    class Router(nn.Module):
        @nn.compact
        def __call__(self, x):
            y = nn.Dense(2)(x)
            self.sow(collection, "balance", jnp.mean(y**2))
            self.sow(collection, "activations", y)
            return y

    def loss_fn(model, x):
        y, sown = model(x, mutable=collection)
        (balance,) = sown[collection]["balance"]
        return jnp.mean(y**2), balance

    step = vo.linen.make_train_step(loss_fn, has_aux=True)
    state, (loss, balance) = step(KEY, linen_state(Router()), 2 * X)
    assert_close(balance, loss)
    if collection == "losses":
        assert_close(state.variables["losses"]["balance"], (loss,))


def test_fp8_scales_record_the_largest_value_of_the_batch():
    def dot_general():
        return nn.Fp8DirectDotGeneralOp(amax_history_length=2)

    state, name = linen_state(nn.Dense(2, dot_general_cls=dot_general)), "_overwrite_with_gradient"
    step = vo.linen.make_train_step(square)

    @jax.jit
    def ordinary(state):
        def total(scales):
            variables = {"params": state.params, name: scales}
            return len(X) * square(lambda x: state.apply_fn(variables, x), X)

        return jax.grad(total)(state.variables[name])

    for _ in range(2):
        expected, (state, _) = ordinary(state), step(KEY, state, X)
        assert_close(state.variables[name], expected)


def test_nnx_batch_norm_inside_linen():
    state = linen_state(nn.Sequential([nn.Dense(4), nnx.bridge.to_linen(nnx.BatchNorm, 4)]))
    new, loss = vo.linen.make_train_step(square)(KEY, state, X)
    assert_close((loss, new.variables), (1.0, ordinary_variables(state)), 1e-3)


def test_linen_batch_norm_inside_nnx():
    model = nnx.bridge.ToNNX(nn.BatchNorm(False), nnx.Rngs(0)).lazy_init(X)
    assert jax.tree.leaves(vo.nnx.batch_norm_mask(model)) == [True, True]
    step = vo.nnx.make_train_step(lambda m, x: jnp.mean(m(x, mutable=["batch_stats"]) ** 2))
    loss = step(KEY, model, nnx.Optimizer(model, TX, wrt=nnx.Param), X)
    assert_close((loss, model.mean[...]), (1.0, 0.01 * X.mean(0)), 1e-3)


def test_a_trace_that_jit_has_cached_does_not_bring_back_instance_norm():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(False)(x)

    model = nn.jit(Block)()
    variables = model.init(KEY, X)

    def batched(params, x):
        return square(lambda x: model.apply(variables | {"params": params}, x, mutable=True)[0], x)

    forms = [lambda p, x: batched(p, x[None]), vo.linen.per_example(batched)]
    losses = [jax.jit(vo.grad_moments(form))(variables["params"], X).loss for form in forms]
    assert_close(losses, [0.0, 1.0], 1e-3)


def test_state_with_a_row_for_each_example_is_refused():
    def caching(model, x):
        model.cache.set_value(x)
        return square(model, x)

    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    model.cache = nnx.Cache(X)
    with pytest.raises(ValueError, match="cache' changes its shape"):
        vo.nnx.make_train_step(caching)(KEY, model, nnx.Optimizer(model, TX, wrt=nnx.Param), X)


def test_misplaced_equinox_state_and_axis_are_explained():
    trainer = Equinox(TX)
    model, state, opt_state = trainer.model, trainer.state, trainer.opt_state
    step = vo.equinox.make_train_step(lambda m, x, state: (x.sum(), state), TX, has_aux=True)
    with pytest.raises(TypeError, match="by keyword"):
        step(KEY, model, opt_state, X, state)
    with pytest.raises(TypeError, match=r"must return \(loss, aux, state\)"):
        step(KEY, model, opt_state, X, state=state)
    model = eqx.tree_at(lambda m: m.b.axis_name, model, vo.BATCH_AXIS)
    with pytest.raises(ValueError, match="the loss's own vmap"):
        step(KEY, model, opt_state, X, state=state)


def test_frozen_equinox_weights_have_no_state_and_are_not_copied():
    model, wrt = {"frozen": jnp.ones((4, 3)), "head": jnp.ones(3)}, {"frozen": False, "head": True}
    tx = vo.vogn(1e-2, 8)
    step = vo.equinox.make_train_step(
        lambda m, x: jnp.mean(x @ m["frozen"] @ m["head"]), tx, wrt=wrt, donate=True
    )
    new, opt_state, _ = step(KEY, model, tx.init(eqx.filter(model, wrt)), X)
    assert new["frozen"] is model["frozen"] and (new["head"] < 1).all()
    assert max(leaf.size for leaf in jax.tree.leaves(opt_state)) == 3


@pytest.mark.parametrize("donate", [False, True])
def test_frozen_nnx_weights_have_no_state_and_are_not_copied(donate):
    model = nnx.LoRALinear(4, 3, lora_rank=1, rngs=nnx.Rngs(0))
    if donate:
        model.plain = nnx.data(jnp.ones(2))
    frozen, before = model.kernel.get_value(), np.array(model.lora.lora_b[...])
    address = frozen.unsafe_buffer_pointer()
    optimizer = nnx.Optimizer(model, vo.vogn(1e-2, 8), wrt=nnx.LoRAParam)
    vo.nnx.make_train_step(square, donate=donate)(KEY, model, optimizer, X)
    assert model.kernel.get_value().unsafe_buffer_pointer() == address
    assert (model.lora.lora_b[...] != before).all()
    assert not (donate and model.plain.is_deleted())
    assert max(leaf.size for leaf in jax.tree.leaves(optimizer.opt_state)) == 4
