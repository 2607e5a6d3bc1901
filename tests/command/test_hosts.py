"""What the flags ask of `jax.distributed`, which is a mock here."""

import inspect
import socket
from unittest import mock

import jax
import numpy as np
import pytest

from vogn_optax._command import hosts
from vogn_optax._command.errors import InputError
from vogn_optax._command.main import main
from vogn_optax._command.options import parse

BY_HAND = "--num-processes 2 --process-id 0 --coordinator"
SIGNATURE = inspect.signature(jax.distributed.initialize)


@pytest.fixture
def initialize(monkeypatch):
    monkeypatch.setattr(hosts, "_reserve_standard_output", lambda: None)
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    return jax.distributed.initialize


@pytest.mark.parametrize(
    ("flags", "bind_address", "detection"),
    [
        ("--distributed", None, None),
        (f"{BY_HAND} node1:7311", None, "deactivate"),
        (f"{BY_HAND} 127.0.0.1:7311", "127.0.0.1:7311", "deactivate"),
        (f"{BY_HAND} localhost:7311", "localhost:7311", "deactivate"),
        (f"--distributed {BY_HAND} node1:7311", None, None),
    ],
)
def test_only_loopback_is_bound_by_name(initialize, monkeypatch, flags, bind_address, detection):
    monkeypatch.setattr(hosts, "_check_port", lambda coordinator: None)
    options = parse(flags.split())
    hosts.join(options)
    given = SIGNATURE.bind(*initialize.call_args.args, **initialize.call_args.kwargs).arguments
    assert given == {
        "coordinator_address": options.coordinator,
        "num_processes": options.num_processes,
        "process_id": options.process_id,
        "coordinator_bind_address": bind_address,
        "cluster_detection_method": detection,
    }


def test_no_cluster_is_one_line(initialize, capsys):
    initialize.side_effect = ValueError("coordinator_address should be defined.")
    assert main(["--distributed"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "needs a TPU pod, Slurm or Open MPI" in line


def test_a_port_that_is_taken_is_one_line(initialize, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert main([*BY_HAND.split(), f"127.0.0.1:{server.getsockname()[1]}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "a port that is free" in line
    initialize.assert_not_called()


def test_hosts_that_disagree_are_stopped(monkeypatch):
    digests = []

    def gather(digest):
        digests.append(digest)
        return np.array([digests[0], digest])

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts.multihost_utils, "process_allgather", gather)
    hosts.check_agreement({"data": 1, "seed": 0}, "they differ")
    hosts.check_agreement({"seed": 0, "data": 1}, "they differ")
    with pytest.raises(InputError, match="they differ"):
        hosts.check_agreement({"data": 2, "seed": 0}, "they differ")
