"""The command as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import vogn_optax as vo
from tests.oracles import assert_close, assert_identical
from vogn_optax._command.main import main

COMMAND = [sys.executable, "-m", "vogn_optax"]
ISOLATE = ["unshare", "--map-root-user", "--net", "--uts"]


def environment(devices=1, default_compiler=False):
    inherited = "" if default_compiler else os.environ["XLA_FLAGS"]
    flags = [flag for flag in inherited.split() if "device_count" not in flag]
    flags.append(f"--xla_force_host_platform_device_count={devices}")
    return os.environ | {"XLA_FLAGS": " ".join(flags), "JAX_PLATFORMS": "cpu"}


def run(*flags, command=COMMAND, **options):
    result = subprocess.run(
        [*command, "--json", *map(str, flags)],
        env=environment(**options),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def without_time(scores):
    return {method: row | {"seconds": 0} for method, row in scores.items()}


def posterior(folder):
    return vo.checkpoint.load_posterior(folder / "posterior")


def test_the_default_run_beats_adam(tmp_path):
    scores = run("--out", tmp_path, default_compiler=True)
    assert list(scores) == ["vogn", "adam"]
    vogn, adam = scores.values()
    assert list(vogn) == list(adam) == ["accuracy", "nll", "ece", "ood_auroc", "seconds"]
    assert vogn["accuracy"] > adam["accuracy"] - 0.01 > 0.8
    assert vogn["nll"] < adam["nll"]
    assert vogn["ece"] < adam["ece"]
    assert vogn["ood_auroc"] > adam["ood_auroc"]
    for name in ("reliability.png", "entropy.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_a_run_killed_during_and_between_saves_ends_bit_identical(tmp_path, npz):
    flags = ["--data", npz, "--augment", "--epochs", 8, "--batch-size", 16, "--checkpoint"]
    expected = run(*flags, tmp_path / "whole")
    for moment in ("vogn/step_[2-7].orbax*", "adam/step_[2-7]"):
        process = subprocess.Popen(
            [*COMMAND, *map(str, flags), tmp_path / "killed"],
            env=environment(),
            stderr=subprocess.DEVNULL,
        )
        while process.poll() is None and not list(tmp_path.glob(f"killed/{moment}")):
            time.sleep(0.002)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert without_time(run(*flags, tmp_path / "killed")) == without_time(expected)
    assert_identical(posterior(tmp_path / "killed"), posterior(tmp_path / "whole"))


def test_two_hosts_match_one_and_their_checkpoint_opens_on_one_device(tmp_path, npz):
    if (
        not os.environ.get("CI")
        and subprocess.run(" ".join([*ISOLATE, "true"]), shell=True).returncode
    ):
        pytest.skip("needs Linux namespaces, to keep the processes on loopback")
    flags = ["--data", npz, "--model", "lenet", "--epochs", 2, "--batch-size", 16, "--checkpoint"]
    launcher = [*ISOLATE, sys.executable, Path(__file__).with_name("two_hosts.py")]
    two = run(*flags, tmp_path / "two", command=launcher, devices=2)
    one = run(*flags, tmp_path / "one", devices=4)
    assert_close(posterior(tmp_path / "two"), posterior(tmp_path / "one"), 1e-4)
    for scores in (two, run(*flags, tmp_path / "two")):
        assert_close(without_time(scores), without_time(one), 1e-3)


def test_the_resnet_learns_and_the_table_has_both_methods(npz):
    # With 64 examples and the default ρ, the posterior would be little more than the prior.
    flags = "--model resnet --epochs 12 --batch-size 16 --augmentation-factor 1000 --data"
    table = subprocess.check_output([*COMMAND, *flags.split(), npz], env=environment(), text=True)
    header, accuracy, *_ = table.splitlines()
    assert header.split() == ["VOGN", "Adam"]
    assert min(map(float, accuracy.split()[-2:])) > 0.9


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


def test_another_runs_checkpoint_is_refused(tmp_path, capsys):
    vo.checkpoint.save(tmp_path / "vogn", 1, 0.0, settings={"seed": 5})
    assert main(["--checkpoint", str(tmp_path)]) == 1
    assert "seed=5, not 0" in capsys.readouterr().err
    (tmp_path / "vogn").rename(tmp_path / "posterior")
    assert main(["--checkpoint", str(tmp_path)]) == 1
    assert "posterior is from a finished run" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", [["--epochs", "0"], ["--learning-rate", "nan"], ["--process-id", "0"]]
)
def test_bad_flags(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]
