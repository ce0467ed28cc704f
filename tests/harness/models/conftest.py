import shutil

import pytest


@pytest.fixture
def directory(tiny_model, tmp_path):
    """Return a copy of the tiny model, which a test may modify."""
    return shutil.copytree(tiny_model, tmp_path / "model")
