"""Writes the samples of a stored format. It is run once, with the release that has that format.

tests/data/format_1.zip came from commit bf52f51:

    git worktree add ../released bf52f51
    PYTHONPATH=$PWD/../released python tests/storage/write_samples.py 1
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import vogn_optax as vo

COMMAND_FLAGS = "--epochs 3 --batch-size 16 --num-samples 0 --momentum 0.8"


def write_run(folder, run, sample_runs):
    state = run.train(run.start(), 0, run.stored_steps)
    opt_state, params, variables = run.parts(state)
    vo.checkpoint.save(folder / "run", run.stored_steps, state, settings={"seed": 1})
    vo.checkpoint.save_posterior(folder / "posterior", vo.posterior(opt_state, params), variables)
    for suffix, contents in sample_runs.to_files(state).items():
        (folder / f"state.{suffix}").write_bytes(contents)
    later = run.train(state, run.stored_steps, sample_runs.FURTHER_STEPS)
    np.savez(folder / "numbers.npz", stored=run.numbers(state), later=run.numbers(later))


def write_command(folder):
    """A run of the command as a kill before its last epochs leaves it, and how it would end."""
    folder.mkdir()
    labels = np.array([3, 5, 9])[np.arange(96) % 3]
    images = np.random.default_rng(0).integers(10, 200, (96, 3, 3)).astype(np.uint8)
    images[np.arange(96), np.arange(96) % 3] += 50
    np.savez(folder / "data.npz", x=images, y=labels)
    flags = [*COMMAND_FLAGS.split(), "--data", "data.npz"]
    command = [sys.executable, "-m", "vogn_optax", "--json", "--checkpoint", "run", *flags]
    scores = json.loads(subprocess.check_output(command, cwd=folder))
    (folder / "result.json").write_text(json.dumps({"flags": flags, "scores": scores}))
    (folder / "run" / "posterior").rename(folder / "posterior")
    for method in scores:
        shutil.rmtree(folder / "run" / method / "step_3")


def main(version):
    print("Writing with", vo.__file__)
    # The package is loaded by now, so only the runs' definitions come from this checkout.
    root = Path(__file__).resolve().parents[2]
    sys.path.insert(0, str(root))
    from tests.storage import sample_runs

    with tempfile.TemporaryDirectory() as temporary:
        for build in sample_runs.FORMATS[version]:
            write_run(Path(temporary, build.__name__), build(), sample_runs)
        if version == 1:
            write_command(Path(temporary, "command"))
        shutil.make_archive(root / "tests" / "data" / f"format_{version}", "zip", temporary)


if __name__ == "__main__":
    main(int(sys.argv[1]))
