import os

import pytest

# Tests run side by side, and threads that wait for each other only slow them.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random six-layer Llama. Tests must not change it."""
    from tests.support.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def tiny_models(tiny_model):
    """Stand-ins for the templates' models, by a word of each one's name."""
    from tests.support.tiny_models import save_tiny_classifier, save_tiny_embedder, save_tiny_model

    return {
        "135M": tiny_model,
        "360M": save_tiny_model(tiny_model.with_name("wide"), layers=8, seed=1, hidden_size=48),
        "MiniLM": save_tiny_embedder(tiny_model.with_name("embedder")),
        "mnli": save_tiny_classifier(tiny_model.with_name("judge")),
    }
