"""Joins the hosts, and sees that they agree."""

import argparse
import json
import os
import re
import socket
import sys
import zlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from vogn_optax._command.errors import InputError


def join(options: argparse.Namespace) -> None:
    """Starts `jax.distributed` if the flags ask for it."""
    if not (options.coordinator or options.distributed):
        return
    _reserve_standard_output()
    try:
        if options.process_id == 0:
            _check_port(options.coordinator)
        jax.distributed.initialize(
            options.coordinator,
            options.num_processes,
            options.process_id,
            coordinator_bind_address=_bind_address(options.coordinator),
            # Detection probes for a cloud, and under Slurm it gives each process one GPU.
            cluster_detection_method=None if options.distributed else "deactivate",
        )
    except (OSError, ValueError, RuntimeError) as error:
        remedy = (
            "check that --coordinator names process 0's host and a port that is free there"
            if options.coordinator
            else "--distributed needs a TPU pod, Slurm or Open MPI; elsewhere give --coordinator, "
            "--num-processes and --process-id"
        )
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"could not join the other processes ({cause}); {remedy}") from error


def check_agreement(value: Any, complaint: str) -> None:
    """Raises on every host unless all have the same JSON `value`."""
    if jax.process_count() > 1:
        digest = np.uint32(zlib.crc32(json.dumps(value, sort_keys=True).encode()))
        if np.ptp(multihost_utils.process_allgather(digest)):
            raise InputError(complaint)


def whole_mesh() -> Mesh | None:
    """Every device of every host along one axis, if there are several."""
    return Mesh(np.array(jax.devices()), "data") if jax.device_count() > 1 else None


def _bind_address(coordinator: str | None) -> str | None:
    """A loopback address stays private. With None, JAX listens on every interface.

    Any other address is how the rest reach process 0, and need not be one that it can listen on:
    it may be translated, or be a name that its own host resolves to loopback.
    """
    is_loopback = re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\]):\d+", coordinator or "")
    return coordinator if is_loopback else None


def _check_port(coordinator: str) -> None:
    """Raises if the port is taken, as by an earlier run. JAX would crash the interpreter."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", int(coordinator.rpartition(":")[2])))


def _reserve_standard_output() -> None:
    """Sends what native code prints, such as Gloo's greetings, to standard error."""
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)
