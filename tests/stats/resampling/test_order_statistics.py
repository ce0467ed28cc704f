import numpy as np
import pytest

from stats.resampling.order_statistics import OrderStatistics


@pytest.mark.parametrize("size", [1, 2, 17, 40, 256, 3000])
@pytest.mark.parametrize("undefined", [0, 0.01, 0.5, 1])
def test_every_rank_is_that_of_a_full_sort(size, undefined):
    random = np.random.default_rng(size)
    spread, tied = random.normal(size=size), random.integers(3, size=size).astype(float)
    for draws in (spread, tied, np.sort(spread), np.ones(size), np.where(tied, spread, -np.inf)):
        draws = np.where(random.random(size) < undefined, np.nan, draws)
        ordered = OrderStatistics(draws)
        assert [ordered[n] for n in range(len(ordered))] == sorted(draws[~np.isnan(draws)])
