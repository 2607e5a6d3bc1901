"""NNX's newer ways: hijax variables, and layers that take their mode from `set_view`."""

import jax
import optax
import pytest
from flax import errors, nnx

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical, normal
from vogn_optax._models.flax_modes import evaluation_mode

KEY, BATCH = jax.random.key(0), (normal(0, 6, 2), normal(1, 6, 2))
OPTIMIZERS = {
    "vogn": lambda mask: vo.vogn(0.01, 50, deterministic=mask),
    "auto": lambda mask: vo.accumulate(vo.auto_vogn(50, 10, rank=1, deterministic=mask), 2),
    "tracked": lambda mask: vo.track_posterior(optax.adam(0.1), 50, rank=0),
}


def loss_fn(model, batch):
    return vo.likelihoods.Normal(1.0).nll(model(batch[0]), batch[1]).mean()


def build(name="vogn"):
    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
    model = nnx.Sequential(*layers)
    return model, nnx.Optimizer(
        model, OPTIMIZERS[name](vo.nnx.batch_norm_mask(model)), wrt=nnx.Param
    )


def numbers(*nodes):
    return jax.tree.leaves(nnx.as_pure(nnx.state(nodes, nnx.Not(nnx.RngKey))))


def posterior(model, optimizer):
    return vo.posterior(optimizer.opt_state, nnx.state(model, nnx.Param))


def test_hijax_variables_train_predict_and_resume_as_ordinary_ones(tmp_path):
    def run(folder):
        pair, fresh, step = build(), build(), vo.nnx.make_train_step(loss_fn)
        step(KEY, *pair, BATCH)
        q = posterior(*pair)
        vo.checkpoint.save(folder, 1, nnx.state(pair))
        nnx.update(fresh, vo.checkpoint.restore(folder, nnx.state(fresh))[1])
        assert_identical(numbers(*fresh), numbers(*pair))
        prior = vo.next_prior(pair[1].opt_state, nnx.state(pair[0], nnx.Param))
        pair[1].opt_state = vo.with_prior(pair[1].opt_state, prior)
        step(KEY, *pair, BATCH)
        # The earlier posterior must not have moved with the model.
        vo.checkpoint.save_posterior(folder / "q", q)
        q, _ = vo.checkpoint.load_posterior(folder / "q", nnx.state(pair[0], nnx.Param))
        outputs = [vo.nnx.predict(KEY, *pair, BATCH[0], q=x, num_samples=2) for x in (q, None)]
        return numbers(*pair), outputs

    expected = run(tmp_path / "ordinary")
    with nnx.var_defaults(hijax=True):
        assert_close(run(tmp_path / "hijax"), expected)


def flax_lets_jit_change_a_variable():
    """Later versions of Flax refuse it, whatever the optimizer."""
    try:
        jax.jit(lambda v: v.set_value(v[...] + 1))(nnx.Variable(normal(0, 2), hijax=True))
    except errors.ImmutableVariableError:
        return False
    return True


@pytest.mark.parametrize("name", ["auto", "tracked"])
def test_hijax_variables_change_in_place_under_a_plain_jit(name):
    step, ordinary = vo.nnx.make_train_step(loss_fn), build(name)
    with nnx.var_defaults(hijax=True):
        pair = build(name)

    def step_and_read(model, optimizer):
        step(KEY, model, optimizer, BATCH)
        return jax.tree.leaves(posterior(model, optimizer))

    if flax_lets_jit_change_a_variable():
        step_and_read = jax.jit(step_and_read)
    for _ in range(2):
        step(KEY, *ordinary, BATCH)
        found = step_and_read(*pair)
    assert_close(found, jax.tree.leaves(posterior(*ordinary)))
    assert_close(numbers(*pair), numbers(*ordinary))


def test_check_loss_and_laplace_take_hijax_variables():
    def run():
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        vo.nnx.check_loss(loss_fn, model, BATCH)
        apply_fn = vo.nnx.apply_fn(model)
        q = vo.laplace(
            lambda p, example: loss_fn(lambda x: apply_fn(p, x), example),
            nnx.state(model, nnx.Param),
            [BATCH],
            rank=0,
            prior_precision=1,
            progress=False,
        )
        model.kernel[...] += 1
        return jax.tree.leaves(q)

    expected = run()
    with nnx.var_defaults(hijax=True):
        assert_close(run(), expected)


class Shift(nnx.Module):
    amount = 1.0

    def __call__(self, x):
        return x + self.amount


class NamedFlag(Shift):
    def set_view(self, use_running_average=None):
        self.amount = 0.0 if use_running_average else 1.0


class AnyFlag(Shift):
    def set_view(self, **flags):
        self.amount = 0.0 if flags.get("deterministic") else 1.0


class OtherFlag(Shift):
    def set_view(self, decode):
        raise AssertionError


def test_prediction_sets_the_view_of_each_layer_and_leaves_the_model_alone():
    def layers():
        return nnx.Sequential(NamedFlag(), nnx.Sequential(AnyFlag(), OtherFlag()))

    model = layers()
    assert vo.nnx.apply_fn(model)(nnx.state(model, nnx.Param), 0.0) == 1
    assert model(0.0) == 3
    wrapped = nnx.bridge.ToLinen(layers, skip_rng=True)
    assert wrapped.apply({}, 0.0) == 3
    with evaluation_mode():
        assert wrapped.apply({}, 0.0) == 1
