"""The command's flags."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from etils import epath

EPOCHS, BUNDLED_EPOCHS = 20, 40
# The bundled data's rate and the L2 had the best validation NLL of twelve trials. Other data get a
# rate that was nearly as good there, and is less likely to kill a network's units.
ADAM_LEARNING_RATE, BUNDLED_ADAM_LEARNING_RATE, ADAM_L2 = 3e-3, 1e-2, 1e-3
# VOGN's flags that are passed on only when given, so that the library's defaults apply.
VOGN_OPTIONS = {
    "momentum": "β₁",
    "curvature_rate": "β₂, the weight of the newest curvature",
    "prior_precision": "δ",
    "damping": "γ",
    "tempering": "τ",
    "initial_curvature": "s₀",
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The flags, or an exit with a usage message. `recipes.choose` fills in those left as None."""
    parser = argparse.ArgumentParser(
        prog="vogn-optax",
        description="Trains one network with VOGN and with Adam + L2, calibrates both on "
        "validation images, and compares accuracy, calibration and doubt about unfamiliar inputs.",
        allow_abbrev=False,
    )
    count, rate = _number(int, 1, 2**31), _number(float, 1e-30, math.inf)

    def group(title: str) -> Callable[..., Any]:
        return parser.add_argument_group(title).add_argument

    add = group("data and model")
    add(
        "--data",
        type=_local_path,
        metavar="PATH",
        help="a folder of IDX files, or an .npz (default: a bundled part of Fashion-MNIST)",
    )
    add(
        "--unfamiliar",
        type=_local_path,
        metavar="PATH",
        help="images of another kind, like --data (default: bundled digits, or clothes for digits)",
    )
    add("--channels", choices=["first", "last"], help="default: judged by the images' shape")
    add("--model", choices=["mlp", "lenet", "resnet"], default="mlp", help="default: %(default)s")
    add("--augment", action="store_true", help="random crops and horizontal flips")

    add = group("training")
    add("--seed", type=_number(int, 0, 2**31), default=0, metavar="N", help="default: %(default)s")
    add(
        "--epochs",
        type=count,
        metavar="N",
        help=f"default: {BUNDLED_EPOCHS} on the bundled data, else {EPOCHS}",
    )
    add(
        "--batch-size",
        type=count,
        default=128,
        metavar="N",
        help="over all devices (default: %(default)s)",
    )
    add(
        "--no-calibration",
        action="store_true",
        help="hold out no validation images, and fit no temperature or width",
    )

    add = group("Adam")
    add(
        "--adam-learning-rate",
        type=rate,
        metavar="X",
        help=f"default: {BUNDLED_ADAM_LEARNING_RATE} on bundled data, else {ADAM_LEARNING_RATE}",
    )
    add(
        "--adam-l2",
        type=_number(float, 0, math.inf),
        metavar="X",
        help=f"adds X/2 times the squared weights to the mean loss (default: {ADAM_L2})",
    )

    add = group("VOGN (each overrides a choice of auto_vogn)")
    add(
        "--rank",
        type=_number(int, 0, 2**31),
        metavar="R",
        help="correlated directions on each axis of a layer; 0 is a diagonal posterior",
    )
    add("--learning-rate", type=rate, metavar="X", help="α at the schedule's peak")
    add(
        "--augmentation-factor",
        type=rate,
        metavar="X",
        help="ρ; without --augment, above 1 is a cold posterior",
    )
    for name, meaning in VOGN_OPTIONS.items():
        add(f"--{name.replace('_', '-')}", type=float, metavar="X", help=meaning)

    add = group("weight samples")
    add(
        "--num-samples",
        type=_number(int, 0, 2**31),
        default=1,
        metavar="K",
        help="weight samples on each device in a step; 0 is OGN (default: %(default)s)",
    )
    add(
        "--test-samples",
        type=count,
        default=32,
        metavar="N",
        help="weight samples for prediction (default: %(default)s)",
    )

    add = group("output")
    add("--json", action="store_true", help="print only the results, as JSON")
    add("--out", type=_local_path, metavar="DIR", help="write plots here (needs matplotlib)")
    add(
        "--checkpoint",
        type=_path_or_url,
        metavar="DIR",
        help="save twenty times in this folder or gs:// URL, and resume from it",
    )

    add = group("several hosts")
    add("--distributed", action="store_true", help="let JAX detect a TPU pod, Slurm or Open MPI")
    add(
        "--coordinator",
        type=_address,
        metavar="HOST:PORT",
        help="process 0's address, for a launch by hand",
    )
    add("--num-processes", type=count, metavar="N")
    add("--process-id", type=_number(int, 0, 2**31), metavar="I")

    options = parser.parse_args(argv)
    by_hand = [options.coordinator, options.num_processes, options.process_id]
    if 0 < by_hand.count(None) < 3:
        parser.error("--coordinator, --num-processes and --process-id go together")
    if options.coordinator and options.process_id >= options.num_processes:
        parser.error("--process-id must be below --num-processes")
    return options


def _number(kind: type, low: float, high: float) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        value = kind(text)
        if not low <= value < high:
            bound = f"from {low} to {high - 1}"
            if kind is float:
                bound = "a finite number " + ("above 0" if low else "from 0")
            raise argparse.ArgumentTypeError(f"must be {bound}, got {text}")
        return value

    convert.__name__ = kind.__name__
    return convert


def _local_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be a local path, got the URL {text}")
    return Path(text)


def _path_or_url(text: str) -> epath.Path:
    if "://" in text and not text.startswith(("gs://", "s3://")):
        raise argparse.ArgumentTypeError(f"must be a folder or a gs:// or s3:// URL, got {text}")
    return epath.Path(text)


def _address(text: str) -> str:
    match = re.fullmatch(r"[^/\s]+:(\d+)", text)
    if not (match and 0 < int(match[1]) < 2**16):
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, such as node1:7311, got {text}")
    return text
