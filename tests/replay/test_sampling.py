"""The sampler: its size, its coverage of stages and cells, and its stated detection rate."""

import random

import numpy as np
import pytest

from replay.sampling import CONFIDENCE, Stratum, draw_sample

ITEMS = np.arange(300)
SWEEP = Stratum(1, "sweep", ITEMS, 20 * ITEMS, np.arange(20))
SMALL = Stratum(1, "small", ITEMS[:2], ITEMS[:2], np.arange(1))
# Each cell compares condition 0 with three others.
CELLS = [
    [
        Stratum(1, "sweep", ITEMS, 20 * ITEMS, conditions)
        for conditions in (ITEMS[:1], ITEMS[n : n + 3])
    ]
    for n in (1, 4, 7)
]


def count_pairs(rows, cell):
    indices = np.array([row for _, stage, row in rows if stage == "sweep"])
    return len(set.intersection(*(set(s.find_items(indices).tolist()) for s in cell)) - {-1})


@pytest.mark.parametrize("count", [1, 2, 15, 200, 2000])
def test_a_sample_has_the_requested_number_of_distinct_rows(count):
    sample = draw_sample(count, [SWEEP, SMALL], CELLS, CELLS[:1], [], random.Random(count))
    assert len(set(sample.rows)) == count
    assert all(0 <= row < {"sweep": 6000, "small": 2}[stage] for _, stage, row in sample.rows)


def test_every_stage_and_cell_is_sampled_and_the_deciding_cell_most():
    fit_rows = [(1, "sweep", 20 * item + 19) for item in range(10)]
    rows = draw_sample(200, [SWEEP, SMALL], CELLS, CELLS[:1], fit_rows, random.Random(0)).rows
    assert any(stage == "small" for _, stage, _ in rows)
    assert set(rows) >= set(fit_rows)
    deciding, *others = (count_pairs(rows, cell) for cell in CELLS)
    assert deciding > 1.5 * max(others)
    assert min(others) >= 10


def test_the_detectable_share_holds_for_rows_outside_every_cell():
    rng = random.Random(0)
    samples = [draw_sample(20, [SWEEP], CELLS, CELLS, [], rng) for _ in range(300)]
    ungated = [(1, "sweep", row) for row in range(6000) if row % 20 >= 10]
    altered = set(ungated[: round(6000 * samples[0].detectable_share)])
    hit_rate = np.mean([not altered.isdisjoint(sample.rows) for sample in samples])
    assert hit_rate == pytest.approx(CONFIDENCE, abs=0.035)
