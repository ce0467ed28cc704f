import numpy as np
import pytest
import torch

from harness.engine.logits import summarize_logits


@pytest.mark.parametrize("vocabulary_size", [2, 128, 300, 1024])
def test_summary_matches_sorting_and_ties_go_to_the_first_token(vocabulary_size):
    logits = np.random.default_rng(0).integers(-200, 200, (64, vocabulary_size)) / 50
    ranked = np.sort(logits)
    expected = [logits.argmax(1), ranked[:, -1], ranked[:, -2], np.logaddexp.reduce(logits, 1)]
    summary = summarize_logits(torch.tensor(logits, dtype=torch.float32))
    np.testing.assert_allclose(summary.T, expected, atol=1e-5)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_any_non_finite_logit_shows_in_log_z(value):
    logits = torch.zeros(2, 300)
    logits[1, 290] = value
    assert summarize_logits(logits)[:, 3].isfinite().tolist() == [True, False]
