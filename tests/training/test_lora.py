"""A small language model with LoRA and ignored labels, by hand, in linen and in NNX."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util
from jax.tree_util import Partial
from scipy.special import log_softmax

import vogn_optax as vo
from tests.oracles import assert_close, moments_of, normal
from tests.training.frameworks import KEY, recording

# More than 100 words, so that a label of -100 would index one of them.
WORDS, WIDTH = 120, 16
TABLE, KERNEL = normal(0, WORDS, WIDTH), normal(1, WIDTH, WORDS, scale=0.3)
ADAPTERS = {"a": normal(2, WIDTH, 2, scale=0.3), "b": normal(3, 2, WORDS, scale=0.3)}
TOKENS = np.random.default_rng(0).integers(WORDS, size=(6, 5))
LENGTHS = np.array([5, 3, 0, 1, 4, 3])
LABELS = np.where(np.arange(5) < LENGTHS[:, None], (TABLE @ KERNEL).argmax(1)[TOKENS], -100)
LABELS[:, 0] = np.where(LENGTHS, 7, -100)
TX = recording(vo.vogn(1e-3, 6))


def sequence_losses(logits, labels):
    token_losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.where(labels != -100, token_losses, 0).sum(-1)


def batched_loss(model, batch):
    return sequence_losses(model(batch[0]), batch[1]).mean()


def plain_model(frozen, adapters, tokens):
    return frozen[0][tokens] @ (frozen[1] + adapters["a"] @ adapters["b"])


def by_hand():
    def loss_fn(adapters, example, frozen):
        return sequence_losses(plain_model(frozen, adapters, example[0]), example[1])

    step, frozen = vo.make_train_step(loss_fn, TX, num_samples=0), (TABLE, KERNEL)
    params, opt_state, _ = step(KEY, ADAPTERS, TX.init(ADAPTERS), (TOKENS, LABELS), frozen)
    return params, opt_state, Partial(plain_model, frozen)


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(WORDS, WIDTH, name="embed")(tokens)
        a, b = (self.param(n, nn.initializers.zeros, w.shape) for n, w in ADAPTERS.items())
        return nn.Dense(WORDS, use_bias=False, name="head")(x) + x @ a @ b


def with_linen():
    def apply_fn(variables, *inputs, **options):
        trained, frozen = (traverse_util.flatten_dict(variables[n]) for n in ("params", "frozen"))
        params = traverse_util.unflatten_dict(frozen | trained)
        return LinenModel().apply({"params": params}, *inputs, **options)

    variables = {"frozen": {"embed": {"embedding": TABLE}, "head": {"kernel": KERNEL}}}
    state = vo.linen.TrainState.create(
        apply_fn=apply_fn, params=ADAPTERS, variables=variables, tx=TX
    )
    state, _ = vo.linen.make_train_step(batched_loss, num_samples=0)(KEY, state, (TOKENS, LABELS))
    assert state.variables["frozen"]["head"]["kernel"] is KERNEL
    return state.params, state.opt_state, vo.linen.apply_fn(state)


def with_nnx():
    rngs, zeros = nnx.Rngs(0), nnx.initializers.zeros
    embed = nnx.Embed(WORDS, WIDTH, embedding_init=zeros, rngs=rngs)
    base = nnx.Linear(WIDTH, WORDS, use_bias=False, kernel_init=zeros, rngs=rngs)
    head = nnx.LoRA(WIDTH, 2, WORDS, base_module=base, a_initializer=zeros, rngs=rngs)
    variables = embed.embedding, base.kernel, head.lora_a, head.lora_b
    for variable, value in zip(variables, (TABLE, KERNEL, *ADAPTERS.values()), strict=True):
        variable.set_value(value)
    model = nnx.Sequential(embed, head)
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.LoRAParam)
    vo.nnx.make_train_step(batched_loss, num_samples=0)(KEY, model, optimizer, (TOKENS, LABELS))
    assert base.kernel.get_value() is KERNEL
    params, opt_state = nnx.state(model, nnx.LoRAParam), nnx.as_pure(optimizer.opt_state)
    return params, opt_state, vo.nnx.apply_fn(model, wrt=nnx.LoRAParam)


def true_moments():
    """In closed form, from sequences that are cut to their lengths."""
    a, b, grads = *map(np.float64, ADAPTERS.values()), []
    for tokens, labels, length in zip(TOKENS, LABELS, LENGTHS, strict=True):
        x = np.float64(TABLE)[tokens[:length]]
        errors = np.exp(log_softmax(x @ (np.float64(KERNEL) + a @ b), 1))
        errors -= np.eye(WORDS)[labels[:length]]
        grads.append((x.T @ errors @ b.T, (x @ a).T @ errors))
    return moments_of([np.stack(leaf) for leaf in zip(*grads, strict=True)])


@pytest.mark.parametrize("train", [by_hand, with_linen, with_nnx])
def test_from_a_step_to_a_stored_posterior_and_its_score(train, tmp_path):
    params, opt_state, apply_fn = train()
    assert_close(opt_state[0][:2], true_moments(), 1e-4)

    size = optax.tree.size(ADAPTERS)
    assert optax.tree.size(opt_state[1]) < 2 * size + 20
    vo.checkpoint.save_posterior(tmp_path / "q", vo.posterior(opt_state, params))
    assert optax.tree.size(vo.checkpoint.load_posterior(tmp_path / "q")) == 2 * size
    q, _ = vo.checkpoint.load_posterior(tmp_path / "q", params)

    # Each draw is the model with other adapters and the same frozen weights.
    drawn = vo.predict(lambda params: jax.tree.leaves(params), 2)(KEY, q)
    logits = np.stack(
        [
            plain_model((TABLE, KERNEL), {"a": a, "b": b}, TOKENS)
            for a, b in zip(*drawn, strict=True)
        ]
    )
    log_probs, mask = vo.predict(apply_fn, 2, average="softmax")(KEY, q, TOKENS), LABELS != -100
    chosen = np.exp(log_softmax(logits, -1)).mean(0)[(*mask.nonzero(), LABELS[mask])]
    assert_close(vo.metrics.nll(log_probs, LABELS, mask=mask), -np.log(chosen).mean())
