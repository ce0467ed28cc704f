import numpy as np
import pytest
from statsmodels.stats.multitest import multipletests

from stats.corrections import CORRECTIONS


@pytest.mark.parametrize(
    ("name", "method"),
    [("holm", "holm"), ("bonferroni", "bonferroni"), ("benjamini-hochberg", "fdr_bh")],
)
def test_agrees_with_statsmodels(name, method, rng):
    p = np.round(rng.random(15) ** 3, 2)
    assert CORRECTIONS[name](p) == pytest.approx(multipletests(p, method=method)[1])


def test_keeps_the_order_of_its_input():
    p = np.array([0.01, 0.04, 0.03])
    assert CORRECTIONS["holm"](p) == pytest.approx([0.03, 0.06, 0.06])
    assert CORRECTIONS["none"](p).tolist() == [0.01, 0.04, 0.03]


@pytest.mark.parametrize(("cells", "published"), [(24, 0.0048), (7, 0.0014), (4, 0.0008)])
def test_published_holm_values(cells, published):
    assert CORRECTIONS["holm"](np.full(cells, 2 / 10001)) == pytest.approx(published, abs=5e-5)
