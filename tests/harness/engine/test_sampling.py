"""Seeded sampling: its distribution, its noise, and its independence of the batch."""

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

from harness.engine.sampling import generate_exponentials
from harness.spec.requests import Generation, Request
from tests.harness.engine.architectures import get_model
from tests.harness.engine.readings import BOTH_PATHS, build_engine, set_limits

PROMPT = (0, 5, 6)
# The first outputs of the SplitMix64 reference implementation for the seed 1234567.
SPLITMIX_OUTPUTS = [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_noise_comes_from_splitmix64():
    expected = -np.log1p(-np.array(SPLITMIX_OUTPUTS, float) / 2**64)
    actual = generate_exponentials(torch.tensor([1234567]), 3)[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (0.7, 0.6)])
def test_frequencies_match_the_models_distribution(temperature, top_p):
    model, sample_count = get_model("llama"), 4000
    logits = model(torch.tensor([PROMPT])).logits[0, -1].double()
    probabilities, order = (logits / temperature).softmax(0).sort(descending=True)
    nucleus = order[probabilities.cumsum(0) - probabilities < top_p].numpy()
    expected = probabilities[: len(nucleus)].numpy()
    expected = expected / expected.sum() * sample_count
    generations = [Generation(1, (), (), (), temperature, top_p, s) for s in range(sample_count)]
    readings = build_engine(model).read([Request(PROMPT, generate=g) for g in generations])
    counts = np.bincount([r.sequences[0].ids[0] for r in readings], minlength=len(logits))[nucleus]
    assert counts.sum() == sample_count
    # Rare tokens are pooled, so that every bin expects enough samples for the test.
    bins = np.minimum(np.arange(len(nucleus)), np.count_nonzero(expected > 10))
    assert chisquare(np.bincount(bins, counts), np.bincount(bins, expected)).pvalue > 0.001


def test_noise_is_independent_across_steps_and_prompts():
    # At this temperature the distribution is uniform, so only the noise decides.
    requests = [
        Request(prompt, generate=Generation(2, temperature=1e6, seed=seed))
        for prompt in (PROMPT, (0, 5, 7))
        for seed in range(500)
    ]
    readings = build_engine(get_model("llama")).read(requests)
    classes = np.array([reading.sequences[0].ids for reading in readings]).reshape(2, -1, 2) % 4
    for first, second in [classes[0].T, classes[:, :, 0]]:
        assert chi2_contingency(np.bincount(4 * first + second).reshape(4, 4)).pvalue > 0.001


@BOTH_PATHS
def test_samples_do_not_depend_on_the_batch(monkeypatch, path):
    engine = build_engine(get_model("llama"), path)
    set_limits(monkeypatch, engine, max_slots=3)
    requests = [
        Request(PROMPT[: 1 + n % 3], generate=Generation(3 + n % 2, (), (), (), n % 4 / 2, 0.9, n))
        for n in range(8)
    ]
    together = [reading.sequences[0].ids for reading in engine.read(requests)]
    assert together == [engine.read([request])[0].sequences[0].ids for request in requests]
    assert len(set(together)) == len(requests)
