"""How each method is trained: its optimizer, and the settings that a checkpoint must match."""

import argparse
from typing import Any

import jax
import optax

import vogn_optax as vo
from vogn_optax._command import migration
from vogn_optax._command import options as flags
from vogn_optax._command.errors import from_input

_SHARED_SETTINGS = ("model", "augment", "seed", "epochs", "batch_size")
_VOGN_OVERRIDES = ("augmentation_factor", *flags.VOGN_OPTIONS)
_OWN_SETTINGS = {
    "vogn": ("no_calibration", "rank", "learning_rate", "num_samples", *_VOGN_OVERRIDES),
    "adam": ("no_calibration", "adam_learning_rate", "adam_l2"),
}


class Recipe:
    """`auto_vogn` beside Adam + L2, each calibrated on validation images."""

    def __init__(self, options: argparse.Namespace, *, is_migrated: bool = False):
        self.options, self.is_migrated = argparse.Namespace(**vars(options)), is_migrated
        for name, default in self._defaults(is_bundled=options.data is None).items():
            if getattr(options, name) is None:
                setattr(self.options, name, default)

    @property
    def calibrates(self) -> bool:
        return not self.options.no_calibration

    def settings(self, method: str) -> dict[str, Any]:
        """The flags that decide how `method` trains."""
        names = (*_SHARED_SETTINGS, *_OWN_SETTINGS[method])
        return {name: getattr(self.options, name) for name in names}

    def optimizer(self, method: str, size: int, steps: int, variables: Any) -> Any:
        """The optimizer for `steps` steps over `size` images. Neither method decays BatchNorm."""
        is_batch_norm = vo.linen.batch_norm_mask(variables)
        if method == "adam":
            return self._adam(steps, jax.tree.map(lambda flag: not flag, is_batch_norm))
        given = {name: getattr(self.options, name) for name in _VOGN_OVERRIDES}
        overrides = {name: value for name, value in given.items() if value is not None}
        if any(jax.tree.leaves(is_batch_norm)):
            overrides["deterministic"] = is_batch_norm
        with from_input():
            return self._vogn(size, steps, overrides)

    def _defaults(self, is_bundled: bool) -> dict[str, Any]:
        return {
            "epochs": flags.BUNDLED_EPOCHS if is_bundled else flags.EPOCHS,
            "adam_learning_rate": (
                flags.BUNDLED_ADAM_LEARNING_RATE if is_bundled else flags.ADAM_LEARNING_RATE
            ),
            "adam_l2": flags.ADAM_L2,
        }

    def _vogn(self, size: int, steps: int, overrides: dict[str, Any]) -> Any:
        peak = self.options.learning_rate
        schedule = peak and optax.warmup_cosine_decay_schedule(peak / 20, peak, steps // 20, steps)
        return vo.auto_vogn(
            size, steps, learning_rate=schedule, rank=self.options.rank, **overrides
        )

    def _adam(self, steps: int, is_decayed: Any) -> Any:
        return optax.chain(
            optax.add_decayed_weights(self.options.adam_l2, is_decayed),
            optax.adam(optax.cosine_decay_schedule(self.options.adam_learning_rate, steps)),
        )


def choose(options: argparse.Namespace) -> Recipe:
    """The recipe for these flags, and for the run that `--checkpoint` may hold."""
    with from_input():
        stored = options.checkpoint and vo.checkpoint.load_settings(options.checkpoint / "vogn")
        if stored is None or not migration.is_needed(stored):
            return Recipe(options)
        stored |= vo.checkpoint.load_settings(options.checkpoint / "adam") or {}
    return Recipe(migration.options(options, stored), is_migrated=True)
