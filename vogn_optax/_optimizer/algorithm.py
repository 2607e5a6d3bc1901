"""What `vogn` and `auto_vogn` share: their arguments, their first state, and a step's frame."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from vogn_optax._distributions import search
from vogn_optax._distributions.basis import leaf_name
from vogn_optax._distributions.layout import first_bases
from vogn_optax._optimizer import arguments, defaults
from vogn_optax._optimizer.arguments import Mask
from vogn_optax._optimizer.keywords import Measure
from vogn_optax._optimizer.leaves import FirstPrior, Leaf, Run, Settings
from vogn_optax._optimizer.movement import divided, pushed
from vogn_optax._optimizer.observation import (
    Observation,
    are_usable,
    observed,
    refreshed,
    searched,
    with_less_guess,
)
from vogn_optax._optimizer.pipelines import kept_share
from vogn_optax._optimizer.state import (
    ExtendedState,
    State,
    decode,
    encode,
    record_of,
    with_findings,
)
from vogn_optax._util.checks import check_number
from vogn_optax._util.grouping import leafwise
from vogn_optax._util.trees import (
    Tree,
    by_path,
    check_real,
    is_traced,
    present_values,
    unboxed,
    unflatten_like,
    wide_dtype,
    wide_zeros,
)

# step(run, observations, is_usable, kept, measure) gives each leaf's update and the new run.
# `kept` is the share of β₂ that this ĥ deserves.
Step = Callable[
    [Run, list[Observation], jax.Array, chex.Numeric, Measure | None], tuple[list[jax.Array], Run]
]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Algorithm:
    """The arguments of `scale_by_vogn`, checked."""

    data_size: chex.Numeric
    momentum: chex.Numeric
    curvature_rate: chex.Numeric
    prior_precision: Tree
    damping: chex.Numeric
    tempering: optax.ScalarOrSchedule
    augmentation_factor: chex.Numeric
    initial_curvature: Tree
    deterministic: Mask
    rank: int | None
    prior_mean: Tree

    def __post_init__(self) -> None:
        check_number("data_size", self.data_size, positive=True)
        check_number("momentum", self.momentum, below=1)
        check_number("curvature_rate", self.curvature_rate)
        check_number("damping", self.damping)
        check_number("augmentation_factor", self.augmentation_factor, positive=True)
        arguments.check_prior_precision(self.prior_precision)
        arguments.check_tempering(self.tempering, self.curvature_rate)
        arguments.check_initial_curvature(self.initial_curvature)
        # Once the state exists its shapes tell the rank, so only `init` needs to read it.
        if not is_traced(self.rank):
            arguments.static_rank(self.rank)

    def transformation(
        self,
        step: Step,
        *,
        start: Callable[[Run, Tree], Run] | None = None,
        learnt: tuple[str, ...] = (),
    ) -> optax.GradientTransformationExtraArgs:
        """The transformation that decodes its state, takes `step`, and encodes the result.

        Args:
            step: What one update does, but for counting the step and refreshing the bases.
            start: Changes the first run, given the parameters.
            learnt: The fields of `Settings` that `step` sets, and the arguments only start.
        """

        def init(params: Tree) -> State:
            params = present_values(params)
            check_real(params)
            flags = arguments.deterministic_flags(self.deterministic, params)
            sampled = jnp.ones((), bool) if flags is None else ~jnp.array(flags, bool)
            run = with_findings(self._first_run(params, flags), learnt)
            if run.leaves:
                return encode(start(run, params) if start else run, params, sampled)
            # `optax.tree_map_params` passes no leaves, and needs one where the additions stand.
            is_extended = start or self.rank or self.prior_mean is not None
            is_extended = is_extended or not arguments.is_one_number(self.prior_precision)
            record = record_of(encode(run, params, sampled))
            return ExtendedState(record, jnp.zeros(())) if is_extended else record

        def update(
            updates: Tree,
            state: Any,
            params: Tree = None,
            *,
            curvature: Tree = None,
            unclipped: Tree = None,
            measure: Measure | None = None,
            pass_through: bool = False,
            **unused: Any,
        ) -> tuple[Tree, State]:
            if pass_through:
                return updates, state
            tree = record_of(state).curvature
            run = self._with_arguments(with_findings(decode(state), learnt), learnt)
            seen = arguments.observations(updates, run, tree, params, curvature)
            is_usable = are_usable(seen, run.steps)
            steps, run = step(run, seen, is_usable, kept_share(updates, unclipped), measure)
            run = run.counted(is_usable)
            run = refreshed(run, run.steps % search.REFRESH_PERIOD == 0)
            found = dict(zip(run.leaves, steps, strict=True))
            typed = [found[p].astype(jnp.result_type(g)) for p, g in by_path(updates).items()]
            run = self._with_arguments(run, learnt)
            new_state = encode(run, tree, unboxed(record_of(state).sampled))
            return unflatten_like(updates, typed), new_state

        return optax.GradientTransformationExtraArgs(init, update)

    def _first_run(self, params: Tree, flags: list[Any] | None) -> Run:
        curvatures = by_path(arguments.first_curvature(self.initial_curvature, params))
        bases = first_bases(params, flags, arguments.static_rank(self.rank))
        has_own = bool(curvatures) and not arguments.is_one_number(self.prior_precision)
        precisions = arguments.leaf_precisions(self.prior_precision, params) if has_own else {}
        centres = arguments.leaf_centres(self.prior_mean, params) if curvatures else {}
        leaves = {}
        for (path, s), flag in zip(
            curvatures.items(), flags or [False] * len(curvatures), strict=True
        ):
            name, sampled = leaf_name(path), jnp.logical_not(flag)
            basis, first = bases.get(name), FirstPrior(centres.get(name), precisions.get(name))
            own = basis and search.start(basis)
            leaves[path] = Leaf(s, wide_zeros(s), basis, own, sampled, first, None)
        is_guessed = arguments.is_one_number(self.initial_curvature)
        values = self._arguments_at(jnp.zeros((), jnp.int32)) | {
            "guess": self.initial_curvature if is_guessed else 0,
            "guess_share": is_guessed,
        }
        dtype = wide_dtype(*curvatures.values())
        typed = {name: jnp.array(value, dtype) for name, value in values.items()}
        settings = Settings(is_task_size=jnp.zeros((), bool), **typed)
        return Run(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), settings, leaves)

    def _arguments_at(self, count: jax.Array) -> dict[str, Any]:
        is_shared = arguments.is_one_number(self.prior_precision)
        return {
            "data_size": self.data_size,
            "coldness": self.augmentation_factor,
            "tempering": arguments.at_step(self.tempering, count),
            "damping": self.damping,
            "prior_precision": self.prior_precision if is_shared else defaults.PRIOR_PRECISION,
        }

    def _with_arguments(self, run: Run, learnt: tuple[str, ...]) -> Run:
        # They are written anew at each step, because `inject_hyperparams` may change them.
        values, settings = self._arguments_at(run.steps), run.settings
        size = jnp.asarray(self.data_size, settings.data_size.dtype)
        values["data_size"] = jnp.where(settings.is_task_size, settings.data_size, size)
        return run.with_settings(**{k: v for k, v in values.items() if k not in learnt})


def vogn_step(
    run: Run,
    seen: list[Observation],
    is_usable: jax.Array,
    momentum: chex.Numeric,
    curvature_rate: chex.Numeric,
) -> tuple[list[jax.Array], Run]:
    """Each leaf's direction m / (s + δ̃ + γ), and the run with its new m, s and searches."""
    items = zip(run.leaves.values(), seen, strict=True)
    results = _step_leaves(items, run.settings, momentum, curvature_rate, is_usable)
    run = run.with_leaves([leaf for leaf, _ in results])
    return [step for _, step in results], with_less_guess(run, curvature_rate, is_usable)


@leafwise
def _step_leaves(
    leaf: Leaf,
    seen: Observation,
    settings: Settings,
    momentum: chex.Numeric,
    curvature_rate: chex.Numeric,
    is_usable: jax.Array,
) -> tuple[Leaf, jax.Array]:
    leaf = observed(leaf, seen.square, settings, curvature_rate, is_usable)
    leaf = searched(leaf, seen.grad, is_usable)
    pull = leaf.pull(settings, seen.mean)
    leaf = pushed(leaf, jnp.asarray(seen.grad, pull.dtype) + pull, momentum, is_usable)
    return leaf, divided(leaf, leaf.damped_curvature(settings), is_usable)
