import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def format_1(tmp_path_factory):
    """The folder of samples that the first release wrote. See storage/write_samples.py."""
    folder = tmp_path_factory.mktemp("format_1")
    shutil.unpack_archive(Path(__file__).parent / "data" / "format_1.zip", folder)
    return folder
