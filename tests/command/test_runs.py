"""The command as a user runs it. A run that needs no process of its own stays in this one."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

import vogn_optax as vo
from tests.command.small_models import SMALL_MODELS
from tests.oracles import assert_close, assert_identical
from vogn_optax import command
from vogn_optax._command import hosts
from vogn_optax._command.main import main
from vogn_optax._command.models import MODELS
from vogn_optax._fit import training
from vogn_optax._fit.checkpoints import Checkpoints

COMMAND = [sys.executable, "-m", "vogn_optax"]
SMALL_COMMAND = [sys.executable, "-m", "tests.command.small_models"]
# With 64 examples and a small ρ, the posterior would be little more than the prior.
COLD = ["--augmentation-factor", 1000]
ISOLATE = ["unshare", "--map-root-user", "--net", "--uts"]


def environment(devices=1, default_compiler=False):
    inherited = "" if default_compiler else os.environ["XLA_FLAGS"]
    flags = [flag for flag in inherited.split() if "device_count" not in flag]
    flags.append(f"--xla_force_host_platform_device_count={devices}")
    root = str(Path(__file__).parents[2])
    return os.environ | {"XLA_FLAGS": " ".join(flags), "JAX_PLATFORMS": "cpu", "PYTHONPATH": root}


def run_apart(*flags, program=COMMAND, **options):
    result = subprocess.run(
        [*program, "--json", *map(str, flags)],
        env=environment(**options),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, where a repeated run finds its programs compiled."""

    def run(*flags, devices=1, status=0):
        mesh = Mesh(jax.devices()[:devices], "data") if devices > 1 else None
        monkeypatch.setattr(hosts, "whole_mesh", lambda: mesh)
        assert main(list(map(str, flags))) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    settings = {
        "jax_compilation_cache_dir": str(tmp_path / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    configure(settings)
    yield run
    configure(before)


@pytest.fixture
def small_models():
    with mock.patch.dict(MODELS, SMALL_MODELS):
        yield


def with_validation(arrays):
    """Some of its labels are wrong, so that the best temperature is neither 0 nor 1."""
    return arrays | {"x_val": arrays["x_test"], "y_val": np.r_[[2] * 6, arrays["y_test"][6:]]}


def without_time(scores):
    return {method: row | {"seconds": 0} for method, row in scores.items()}


def posterior(folder):
    return vo.checkpoint.load_posterior(folder / "posterior")


def test_the_default_run_keeps_up_with_tuned_adam_and_finds_unfamiliar_inputs(tmp_path):
    scores = run_apart("--out", tmp_path, default_compiler=True)
    assert list(scores) == ["vogn", "adam"]
    vogn, adam = scores.values()
    assert (
        list(vogn)
        == list(adam)
        == ["accuracy", "nll", "shifted_nll", "ece", "ood_auroc", "altered_auroc", "seconds"]
    )
    assert vogn["accuracy"] > adam["accuracy"] - 0.01 > 0.8
    # Without L2 and a temperature, Adam's NLL is at least 0.464 on ten seeds.
    assert max(vogn["nll"], adam["nll"]) < 0.464
    # Both have a temperature, which leaves their errors within the noise of 4,000 images.
    assert max(vogn["ece"], adam["ece"]) < 0.03
    # VOGN leads by 0.003 to 0.012 on three seeds, and rounding alone moves Adam by 0.002.
    assert vogn["nll"] < adam["nll"] + 0.003
    # The entropy of either gives less than 0.88. Adam's best score is its features' distance.
    assert vogn["ood_auroc"] > 0.94
    assert adam["ood_auroc"] > 0.96
    for name in ("reliability.png", "entropy.png", "novelty.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    assert vogn["shifted_nll"] < 0.9 * adam["shifted_nll"]


@pytest.mark.usefixtures("small_models")
def test_a_run_stopped_during_and_between_saves_ends_bit_identical(run, tmp_path, npz, monkeypatch):
    flags = [
        "--data",
        npz,
        "--augment",
        "--epochs",
        4,
        "--batch-size",
        32,
        "--json",
        "--checkpoint",
    ]
    expected, folder = run(*flags, tmp_path / "whole"), tmp_path / "stopped"

    # With the same devices, it finds the programs that this process has compiled.
    env = environment(jax.device_count()) | {"JAX_COMPILATION_CACHE_DIR": tmp_path / "compiled"}
    process = subprocess.Popen(
        [*SMALL_COMMAND, *map(str, flags), folder], env=env, stderr=subprocess.DEVNULL
    )
    while process.poll() is None and not list(folder.glob("fit/vogn/step_[3-7].orbax*")):
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL

    def interrupt(self, done, *others, keep=Checkpoints.keep):
        keep(self, done, *others)
        if (folder / "fit" / "adam" / "step_3").exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "keep", interrupt)
        run(*flags, folder, status=130)
    assert without_time(run(*flags, folder)) == without_time(expected)
    assert posterior(folder)[0].basis
    assert_identical(posterior(folder), posterior(tmp_path / "whole"))
    assert not list(folder.rglob("*tmp*"))

    fitted = vo.linen.load(folder / "posterior", MODELS["mlp"](3))
    assert_identical(fitted.posteriors[0], posterior(folder)[0])
    with np.load(npz) as data:
        images = data["x_test"]
    noise = np.random.default_rng(0).permutation(images.ravel()).reshape(images.shape)
    found, shuffled = (command.predict(folder / "posterior", x) for x in (images, noise))
    assert vo.metrics.auroc(found.novelty, shuffled.novelty) > 0.8
    pixels = images[..., None] / 255
    assert_close(fitted.predict(pixels), found.probabilities, 1e-4)
    assert_close(fitted.novelty(pixels), found.novelty, 1e-4)


@pytest.mark.usefixtures("small_models")
def test_two_hosts_match_one_and_their_checkpoint_opens_on_one_device(run, tmp_path, arrays):
    if (
        not os.environ.get("CI")
        and subprocess.run(" ".join([*ISOLATE, "true"]), shell=True).returncode
    ):
        pytest.skip("needs Linux namespaces, to keep the processes on loopback")
    npz = tmp_path / "d.npz"
    np.savez(npz, **with_validation(arrays))
    flags = ["--data", npz, "--model", "lenet", "--rank", 2, "--epochs", 2, "--batch-size", 4]
    flags += [*COLD, "--test-samples", 2, "--json", "--checkpoint"]
    launcher = [*ISOLATE, sys.executable, "-m", "tests.command.two_hosts"]
    two = run_apart(*flags, tmp_path / "two", program=launcher, devices=2)
    one = run(*flags, tmp_path / "one", devices=4)

    first, second = ((tmp_path / f"two.{index}").read_text().split() for index in range(2))
    assert first == second
    assert first[0] == first[1] != first[2] == first[3]
    assert np.abs(posterior(tmp_path / "two")[0].basis["/Conv_0/kernel"].rows.coupling).max() > 0
    assert_close(posterior(tmp_path / "two"), posterior(tmp_path / "one"), 1e-4)
    for scores in (two, run(*flags, tmp_path / "two")):
        assert_close(without_time(scores), without_time(one), 1e-3)


def test_the_resnet_learns_and_python_predicts_from_its_posterior(run, tmp_path, arrays):
    names = np.array(["zebra", "ant", "bee"])
    saved = {
        key: np.stack([3.0 * value - 100] * 2, 1) if key[0] == "x" else names[value]
        for key, value in with_validation(arrays).items()
    }
    np.savez(tmp_path / "d.npz", **saved)
    flags = "--model resnet --rank 0 --epochs 6 --batch-size 8 --test-samples 2"
    table = run(*flags.split(), *COLD, "--data", tmp_path / "d.npz", "--checkpoint", tmp_path)
    header, accuracy, nll, *_ = table.splitlines()
    assert header.split() == ["VOGN", "Adam"]
    assert min(map(float, accuracy.split()[-2:])) > 0.9

    stored = vo.checkpoint.load_settings(tmp_path / "posterior")["classifier"]
    assert abs(stored["temperature"] - 1) > 0.01
    found = command.predict(tmp_path / "posterior", saved["x_test"])
    assert list(found.label_names) == ["ant", "bee", "zebra"]
    assert np.mean(found.labels == saved["y_test"]) == pytest.approx(
        float(accuracy.split()[-2]), 1e-3
    )
    right = found.probabilities[found.label_names == saved["y_test"][:, None]]
    assert -np.log(right).mean() == pytest.approx(float(nll.split()[-2]), abs=1e-4)
    assert_close(found.entropy, -(found.probabilities * np.log(found.probabilities)).sum(1), 1e-4)
    for images, message in ((saved["x_test"] / 665, "scale"), (saved["x_test"][0], "first axis")):
        with pytest.raises(ValueError, match=message):
            command.predict(tmp_path / "posterior", images)


def test_a_run_of_the_first_release_resumes_to_its_result(run, format_1, tmp_path, monkeypatch):
    folder = shutil.copytree(format_1 / "command", tmp_path / "command")
    monkeypatch.chdir(folder)
    recorded = json.loads((folder / "result.json").read_text())
    flags = [*recorded["flags"], "--json", "--checkpoint", "run"]
    # With that release's random keys, the run must end where that release ended it.
    monkeypatch.setattr(
        training, "_member_keys", lambda key, i, _: jax.random.fold_in(key, i)[None]
    )
    assert "drop --rank" in run(*flags, "--rank", 4, status=1)
    assert "other training images" in run(*flags, "--data", other_data(folder), status=1)
    assert "momentum=0.8, not 0.5" in run(*flags, "--momentum", 0.5, status=1)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    scores = run(*flags)
    assert_same_fit(scores, recorded["scores"])
    assert_close(posterior(folder / "run"), posterior(folder), 1e-4)
    assert run(*flags) == scores
    assert all(path.read_bytes() == contents for path, contents in before.items())

    with np.load("data.npz") as data:
        assert set(command.predict("run/posterior", data["x"]).labels) <= {3, 5, 9}
        with pytest.raises(ValueError, match="move it away and repeat"):
            command.predict("posterior", data["x"])


# The samples' networks are near chance.
@pytest.mark.filterwarnings("ignore:The level ended at the limit")
@pytest.mark.parametrize("name", ["2_more", "3_more"])
def test_runs_of_later_releases_predict_as_they_did_and_go_on(
    run, samples, tmp_path, monkeypatch, name
):
    if name == "3_more":
        monkeypatch.setitem(MODELS, "resnet", SMALL_MODELS["resnet"])
    folder = shutil.copytree(samples / name / "command", tmp_path / "command")
    monkeypatch.chdir(folder)
    recorded = json.loads((folder / "result.json").read_text())
    with np.load("data.npz") as data, np.load("predicted.npz") as predicted:
        found = command.predict("finished/posterior", data["x"])._asdict()
        assert_close({name: found[name] for name in predicted}, dict(predicted), 1e-4)
        right = predicted["probabilities"][predicted["label_names"] == data["y"][:, None]]

    stored = posterior(folder / "finished")[0].mean
    shutil.rmtree(folder / "finished" / "posterior")
    flags = [*recorded["flags"], "--json", "--checkpoint"]
    scores = run(*flags, "finished")
    assert scores["vogn"]["seconds"] == recorded["scores"]["vogn"]["seconds"]
    assert_identical(posterior(folder / "finished")[0].mean, stored)

    shutil.copytree(folder / "finished" / "adam", folder / "unfinished" / "adam")
    run(*flags, "unfinished")
    with np.load("data.npz") as data:
        resumed = command.predict("unfinished/posterior", data["x"])
        is_right = resumed.label_names == data["y"][:, None]
    # Format 2's was stopped at 1.0, and its last 15 steps are the short ones of today's schedule.
    bound = 0.96 if name == "2_more" else 0.01 - np.log(right).mean()
    assert -np.log(resumed.probabilities[is_right]).mean() < bound
    assert max(os.listdir("unfinished/fit/vogn")) == "step_45"


def assert_same_fit(scores, recorded):
    """The recorded AUROC came from the entropy, which is now one of Adam's scores."""
    for method, name in itertools.product(recorded, ("accuracy", "nll", "ece")):
        assert scores[method][name] == pytest.approx(recorded[method][name], 1e-3)
    assert scores["adam"]["ood_auroc"] >= recorded["adam"]["ood_auroc"] - 1e-3


def other_data(folder):
    with np.load(folder / "data.npz") as data:
        np.savez(folder / "other.npz", x=data["x"][::-1], y=data["y"])
    return folder / "other.npz"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "missing.npz"], "missing.npz: no such file"),
        (["--momentum", "2"], "momentum must be"),
    ],
)
def test_an_error_is_one_line(flags, message, capsys):
    assert main(flags) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_lenet_trains_until_a_full_disk_stops_it_with_one_line(tmp_path, npz):
    flags = ["--data", npz, "--model", "lenet", "--rank", "0", "--checkpoint", tmp_path / "run"]
    limited = ["sh", "-c", 'ulimit -f 40 && exec "$@"', "sh", *COMMAND, *flags]
    result = subprocess.run(limited, env=environment(), capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("vogn-optax: Could not save step 1")
    assert "Traceback" not in result.stderr


def test_another_runs_checkpoint_is_refused(run, tmp_path, npz):
    flags = ["--data", npz, "--rank", 0, "--checkpoint", tmp_path]
    vo.checkpoint.save(tmp_path / "vogn", 1, 0.0, settings={"seed": 5})
    assert "seed=5, not 0" in run(*flags, status=1)
    (tmp_path / "vogn").rename(tmp_path / "posterior")
    assert "posterior is from a finished run" in run(*flags, status=1)


def test_a_url_reaches_the_library_unchanged(run, monkeypatch):
    def refuse(path):
        raise OSError(f"asked for {os.fspath(path)}")

    monkeypatch.setattr(vo.checkpoint, "load_settings", refuse)
    assert "asked for gs://bucket/run/vogn" in run("--checkpoint", "gs://bucket/run", status=1)


@pytest.mark.parametrize(
    "flags",
    [
        "--epochs 0",
        "--rank -1",
        "--learning-rate nan",
        "--process-id 0",
        "--coordinator node1",
        "--out gs://bucket/plots",
        "--checkpoint unknown://bucket/run",
    ],
)
def test_bad_flags(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]
