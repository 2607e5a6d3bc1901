"""The entry point."""

import argparse
import importlib.util
import json
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax

import vogn_optax as vo
from vogn_optax._command import data, hosts, recipes, report
from vogn_optax._command.errors import InputError, from_input, hide_orbax_tracebacks
from vogn_optax._command.options import parse
from vogn_optax._command.training import Run


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    options = parse(argv)
    if options.checkpoint:
        hide_orbax_tracebacks()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run(options)
    except (InputError, OSError) as error:
        print("vogn-optax:", re.sub(r"^\[Errno \d+\] ", "", str(error)), file=sys.stderr)
        return 1
    except MemoryError:
        print("vogn-optax: out of memory; use fewer or smaller images", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _run(options: argparse.Namespace) -> None:
    # Whatever can fail does so before the training.
    if options.out and not importlib.util.find_spec("matplotlib"):
        raise InputError("--out needs matplotlib: pip install matplotlib")
    hosts.join(options)
    is_first = jax.process_index() == 0
    recipe = recipes.choose(options)
    dataset = data.load(
        options.data,
        options.unfamiliar,
        channels=options.channels,
        with_validation=recipe.calibrates,
    )
    runs = {method: Run(method, dataset, recipe) for method in report.TITLES}
    stores_posterior = options.checkpoint and _needs_posterior(recipe, runs["vogn"])
    for folder in filter(None, (options.out, options.checkpoint)):
        folder.mkdir(parents=True, exist_ok=True)
    if is_first:
        print(report.summary(recipe, dataset), file=sys.stderr)
    results = {}
    for method, run in runs.items():
        if is_first:
            print(f"Training with {report.TITLES[method]}", file=sys.stderr)
        classifier = run.train()
        if dataset.validation:
            classifier = classifier.calibrated(dataset.validation)
        if method == "vogn" and stores_posterior:
            classifier.save(options.checkpoint / "posterior")
        results[method] = report.evaluate(method, classifier, dataset, run.seconds)
    if not is_first:
        return
    scores = {method: result.scores for method, result in results.items()}
    print(json.dumps(scores) if options.json else report.table(results))
    if options.out:
        from vogn_optax._command.plots import write_plots

        write_plots(results, options.out)
        print(
            f"Wrote reliability.png, entropy.png and novelty.png in {options.out}", file=sys.stderr
        )


def _needs_posterior(recipe: recipes.Recipe, run: Run) -> bool:
    """Whether the checkpoint folder has yet to get this run's posterior."""
    path = recipe.options.checkpoint / "posterior"
    with from_input():
        is_stored = vo.checkpoint.load_settings(path) is not None
    if is_stored and not run.is_finished:
        raise InputError(f"{path} is from a finished run and this one is not; move it away")
    return not is_stored


def _show_warning(message: Warning | str, *place: Any, **more: Any) -> None:
    print(f"vogn-optax: warning: {message}", file=sys.stderr)
