"""Writes an archive of samples. It is run once, with the release that has their format.

tests/data/format_1.zip came from commit bf52f51, format_2_more.zip from 8edfe77, and
format_3_more.zip from 82f52cd:

    git worktree add ../released 8edfe77
    PYTHONPATH=$PWD/../released python tests/storage/write_samples.py 2_more
"""

import contextlib
import io
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from flax import serialization

import vogn_optax as vo
from vogn_optax import command
from vogn_optax._command import main as entry_point

COMMAND_FLAGS = {
    "2_more": "--epochs 3 --batch-size 4 --rank 2",
    "3_more": "--epochs 3 --batch-size 4 --rank 2 --model resnet --test-samples 4",
}


def write_run(folder, run, sample_runs):
    state = run.train(run.start(), 0, run.stored_steps)
    opt_state, params, variables = run.parts(state)
    vo.checkpoint.save(folder / "run", run.stored_steps, state, settings={"seed": 1})
    q = vo.posterior(opt_state, params)
    vo.checkpoint.save_posterior(folder / "posterior", q, variables)
    (folder / "posterior.pickle").write_bytes(pickle.dumps(jax.device_get(q)))
    for suffix, contents in sample_runs.to_files(state).items():
        (folder / f"state.{suffix}").write_bytes(contents)
    later = run.train(state, run.stored_steps, sample_runs.FURTHER_STEPS)
    np.savez(folder / "numbers.npz", stored=run.numbers(state), later=run.numbers(later))


def write_posteriors(folder, sample_runs):
    """Those that come from no optimizer's state: from `laplace`, `merge` and `calibrate`."""
    params, (x, y) = {"w": sample_runs.wave(1, 2, 2)}, sample_runs.batch(0)
    likelihood = vo.likelihoods.Normal(0.5)
    for rank in (0, 2):
        q = vo.laplace(
            lambda p, pair: likelihood.nll(pair[0] @ p["w"], pair[1]).sum(),
            params,
            [(x, y)],
            rank=rank,
            prior_precision=2.0,
        )
        prior = vo.Gaussian(*(jax.tree.map(fn, params) for fn in (np.zeros_like, np.ones_like)))
        # calibrate leaves a posterior as it is, unless its draws are plainly too wide.
        wide = q._replace(**{"scale" if rank else "stddev": {"w": 100 * q.scale["w"]}})
        data = np.tile(x, (8, 1)), np.tile(x @ params["w"], (8, 1)) + 0.3
        calibrated, _ = vo.calibrate(
            sample_runs.KEY, wide, lambda p, x: x @ p["w"], *data, likelihood=likelihood
        )
        found = {"laplace": q, "merged": vo.merge([q, q], prior), "calibrated": calibrated}
        for name, posterior in jax.device_get(found).items():
            path = folder / f"{name}_rank_{rank}"
            vo.checkpoint.save_posterior(path, posterior)
            path.with_suffix(".pickle").write_bytes(pickle.dumps(posterior))
            eqx.tree_serialise_leaves(path.with_suffix(".eqx"), posterior)
            if not rank:  # Flax cannot store a correlated one.
                path.with_suffix(".msgpack").write_bytes(serialization.to_bytes(posterior))
            np.save(path, [posterior.mean["w"], posterior.stddev["w"]])


def write_fits(folder):
    from tests.storage import sample_fits

    folder.mkdir()
    for name in sample_fits.FITS:
        fitted = sample_fits.fit(name)
        fitted.save(folder / name, settings={"seed": 1})
        np.savez(folder / f"{name}.npz", **sample_fits.answers(name, fitted))


def write_command(folder, flags):
    """A finished run of the command with what it predicts, and that run as a kill leaves it."""
    folder.mkdir()
    labels = np.array([3, 5, 9])[np.arange(96) % 3]
    images = np.random.default_rng(0).integers(10, 200, (96, 3, 3)).astype(np.uint8)
    images[np.arange(96), np.arange(96) % 3] += 50
    np.savez(
        folder / "data.npz", x=images[:72], y=labels[:72], x_val=images[72:], y_val=labels[72:]
    )
    flags = [*flags.split(), "--data", "data.npz"]
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        entry_point.main(["--json", "--checkpoint", "finished", *flags])
    scores = json.loads(printed.getvalue())
    (folder / "result.json").write_text(json.dumps({"flags": flags, "scores": scores}))
    found = command.predict(folder / "finished" / "posterior", images[:72])
    np.savez(folder / "predicted.npz", **found._asdict())
    shutil.move(folder / "finished" / "vogn" / "step_2", folder / "unfinished" / "vogn" / "step_2")
    shutil.rmtree(folder / "finished" / "adam" / "step_2")


def main(name):
    print("Writing with", vo.__file__)
    # The package is loaded by now, so only the runs' definitions come from this checkout.
    root = Path(__file__).resolve().parents[2]
    sys.path.insert(0, str(root))
    from tests.storage import sample_runs

    with tempfile.TemporaryDirectory() as temporary:
        for build in sample_runs.ARCHIVES[name]:
            write_run(Path(temporary, build.__name__), build(), sample_runs)
        if name in sample_runs.ARCHIVES_WITH_FITS:
            write_fits(Path(temporary, "fitted"))
        if name == "3_more":
            from tests.command.small_models import MODELS, SMALL_MODELS

            MODELS.update(SMALL_MODELS)
            write_posteriors(Path(temporary, "posteriors"), sample_runs)
        if name in COMMAND_FLAGS:
            write_command(Path(temporary, "command"), COMMAND_FLAGS[name])
        shutil.make_archive(root / "tests" / "data" / f"format_{name}", "zip", temporary)


if __name__ == "__main__":
    main(sys.argv[1])
