"""Properties of every result on small, tied and degenerate samples."""

import math

import numpy as np
import pytest

import prereg

FUNCTIONS = {
    "mean": lambda values, _, **keys: prereg.mean(values, **keys),
    "groups": lambda values, label, **keys: prereg.mean(values, group=label, **keys),
    "ratio": lambda values, label, **keys: prereg.ratio(values, 1 - label / 2, **keys),
    "auc": prereg.auc,
    "spearman": prereg.spearman,
    "pearson": prereg.pearson,
    "quantile": lambda values, _, **keys: prereg.quantile(values, **keys),
}


def draw_case(rng):
    item_count, level_count = rng.choice([2, 5, 12, 60]), rng.choice([1, 1, 2, 4])
    shape = (2, level_count, item_count)
    values = [
        1.0 * (rng.random(shape) < rng.choice([0, 0.03, 0.5, 1])),
        rng.choice([0, 0.25, 1], shape, p=[0.05, 0.1, 0.85]),
        rng.random(shape),
        np.full(shape, 0.1),
    ][rng.integers(4)]
    candidates = {
        "minus": values[1],
        "clusters": rng.integers(rng.choice([1, 2, 5, 25]), size=item_count),
        "crossed": rng.integers(rng.choice([1, 6]), size=item_count),
        "value_range": (0, 1),
        "null_value": 0.3,
        "alternative": "greater",
    }
    keys = {name: value for name, value in candidates.items() if rng.random() < 0.4}
    keys["average_over"] = rng.choice(["seed", "epoch"])
    return values[0], np.arange(item_count) % 2, keys


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_result_is_ordered_and_possible_or_has_a_reason(name):
    rng = np.random.default_rng(0)
    for _ in range(120):
        values, label, keys = draw_case(rng)
        result = FUNCTIONS[name](values, label, resamples=199, **keys)
        assert result.reason if result.p is None else 0 < result.p <= 1, keys
        if result.ci_low is None:
            assert result.reason
            continue
        assert math.isfinite(result.ci_high - result.ci_low)
        assert result.ci_low - 1e-6 <= result.estimate <= result.ci_high + 1e-6
        if name == "mean" and "value_range" in keys:
            assert (-1 if "minus" in keys else 0) <= result.ci_low < result.ci_high <= 1
