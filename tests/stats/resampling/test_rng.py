import numpy as np
import pytest
from scipy.stats import chisquare

from stats.resampling.rng import (
    derive_stream_key,
    draw_counts,
    draw_orders,
    draw_signs,
    generate_uint64,
)
from stats.resampling.sum_kernels import build_counted_sums

KEY = derive_stream_key(0, "test")


def test_the_generator_is_splitmix64():
    words = [generate_uint64(np.uint64(1234567), counter) for counter in range(2)]
    assert words == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("clusters", [7, 300])
def test_counts_are_multinomial_and_belong_to_their_resample(clusters):
    counts, later = np.zeros((4000, clusters), np.uint8), np.zeros((10, clusters), np.uint8)
    draw_counts(KEY, 0, counts)
    draw_counts(KEY, 123, later)
    assert (counts.sum(axis=1) == clusters).all()
    assert (later == counts[123:133]).all()
    assert chisquare(counts.sum(axis=0)).pvalue > 1e-3
    assert counts.var() == pytest.approx(1 - 1 / clusters, rel=0.03)


def test_every_order_is_as_likely():
    orders = np.empty((12_000, 5), np.uint32)
    draw_orders(KEY, 0, orders)
    distinct, seen = np.unique(orders, axis=0, return_counts=True)
    assert (np.sort(distinct) == np.arange(5)).all()
    assert len(distinct) == 120
    assert chisquare(seen).pvalue > 1e-3


def test_signs_are_fair_and_independent():
    signs = np.empty((150, 10_000), np.uint8)
    draw_signs(KEY, 0, False, signs)
    assert np.abs(signs.mean(axis=1) - 0.5).max() < 0.025
    assert np.abs(np.corrcoef(signs) - np.eye(150)).max() < 0.05


def test_counted_sums_do_not_depend_on_the_order_of_addition(rng):
    columns = rng.lognormal(size=(7, 1001))
    counts, order = rng.poisson(size=(11, 1001)).astype(np.uint8), rng.permutation(1001)
    sums = build_counted_sums(columns)(counts)
    assert sums == pytest.approx(columns @ counts.T, rel=1e-10)
    assert (build_counted_sums(columns[:, order])(counts[:, order]) == sums).all()
