"""Runs the command as two processes. Start it inside new network and UTS namespaces.

Each process also leaves a digest of every device's copy of each trained state beside the folder
that is the last flag.
"""

import fcntl
import hashlib
import socket
import struct
import subprocess
import sys

SET_INTERFACE_FLAGS, UP = 0x8914, 1


def launch(flags):
    # Gloo listens on the address of the host's name. Here loopback is all there is.
    socket.sethostname("localhost")
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    command = [
        sys.executable,
        "-m",
        __spec__.name,
        "--coordinator",
        "127.0.0.1:7311",
        "--num-processes",
        "2",
    ]
    processes = [subprocess.Popen([*command, "--process-id", str(i), *flags]) for i in range(2)]
    try:
        return any(process.wait(timeout=400) for process in processes)
    finally:
        for process in processes:
            process.kill()


def work(flags):
    import jax

    from tests.command import small_models
    from vogn_optax._fit.checkpoints import Checkpoints

    def record(self, done, before, total, run, keep=Checkpoints.keep):
        keep(self, done, before, total, run)
        with open(f"{flags[-1]}.{jax.process_index()}", "a") as file:
            for index in range(jax.local_device_count() if done == total else 0):
                parts = (jax.device_get(x.addressable_data(index)) for x in jax.tree.leaves(run))
                print(hashlib.sha256(b"".join(x.tobytes() for x in parts)).hexdigest(), file=file)

    Checkpoints.keep = record
    return small_models.run(flags)


if __name__ == "__main__":
    sys.exit((work if "--process-id" in sys.argv else launch)(sys.argv[1:]))
