"""Sampling against the softmax distribution, and the shortfall against perturbed logits."""

import numpy as np
import pytest
from scipy import special, stats

from harness.spec.requests import Generation
from replay.token_choice import choose_token, compute_shortfall

LOGITS = np.array([0.0, 2.0, -1.0, 1.0, 0.5])


@pytest.mark.parametrize(("top_p", "nucleus"), [(1.0, [0, 1, 2, 3, 4]), (0.7, [1, 3, 4])])
def test_sampled_frequencies_match_the_nucleus(top_p, nucleus):
    generation = Generation(1, temperature=1.5, top_p=top_p)
    tokens = [choose_token(LOGITS, generation, (1, 2), step) for step in range(2000)]
    counts = np.bincount(tokens, minlength=len(LOGITS))
    assert np.flatnonzero(counts).tolist() == nucleus
    expected = len(tokens) * special.softmax(LOGITS[nucleus] / 1.5)
    assert stats.chisquare(counts[nucleus], expected).pvalue > 0.01


@pytest.mark.parametrize(("temperature", "top_p"), [(0, 1), (0.7, 1), (1, 0.8)])
def test_the_shortfall_admits_rounding_and_no_other_token(temperature, top_p):
    rng, generation = np.random.default_rng(0), Generation(1, temperature=temperature, top_p=top_p)
    flip_count = rejected_count = 0
    for step in range(400):
        logits = 2 * rng.standard_normal(20)
        exact = choose_token(logits, generation, (1,), step)
        rounded = choose_token(logits + rng.uniform(-0.1, 0.1, 20), generation, (1,), step)
        assert compute_shortfall(exact, logits, generation, (1,), step) == 0
        shortfall = compute_shortfall(rounded, logits, generation, (1,), step)
        assert (shortfall > 0) == (rounded != exact)
        assert shortfall <= 0.1
        flip_count += rounded != exact
        rejected_count += compute_shortfall((exact + 1) % 20, logits, generation, (1,), step) > 0.1
    assert flip_count > 5
    assert rejected_count > 370
