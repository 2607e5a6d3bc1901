import shutil
from pathlib import Path

import jax
import pytest


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """A folder with each stored format's samples under its number. See storage/write_samples.py."""
    folder = tmp_path_factory.mktemp("samples")
    for archive in (Path(__file__).parent / "data").glob("format_*.zip"):
        shutil.unpack_archive(archive, folder / archive.stem.removeprefix("format_"))
    return folder


@pytest.fixture
def format_1(samples):
    return samples / "1"


@pytest.fixture
def compilations():
    """A list that gets an entry for each program that is compiled."""
    found = []

    def record(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            found.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield found
    jax.monitoring.unregister_event_duration_listener(record)
