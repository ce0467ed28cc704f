"""Random factors, ranges, groups and ties in a plan, against the array functions and SciPy."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import prereg
from prereg.cli.render import render_check

GAIN = {"measure": "score", "where": {"model": "b"}, "minus": {"model": "a"}}


def build_rows(scores, **factors):
    """Return one row for each entry of `scores`, whose axes are the `factors` and the items."""
    keys = product(*factors.values(), [f"q{index:03}" for index in range(scores.shape[-1])])
    return pd.DataFrame(keys, columns=[*factors, "item"]).assign(score=scores.ravel())


def get_figures(result):
    return result.estimate, result.ci_low, result.ci_high, result.p


@pytest.mark.parametrize(("name", "is_fixed"), [("seed", False), ("seed", True), ("epoch", False)])
def test_averaged_factor_matches_the_array_function(compute_verdict, tmp_path, name, is_fixed):
    rng, factors = np.random.default_rng(0), {"model": "ab", name: [1, 2, 3]}
    scores = rng.normal(size=(2, 3, 40)) + (name == "seed") * rng.normal(size=(2, 3, 1))
    test = GAIN | {"average_over": name, "fixed": [name] if is_fixed else []}
    (cell,) = compute_verdict(build_rows(scores, **factors), [test], factors=factors).cells
    expected = prereg.mean(scores[1], minus=scores[0], average_over=name, fixed=is_fixed)
    assert get_figures(cell) == pytest.approx(get_figures(expected), abs=0.03)
    assert cell.method == expected.test
    assert cell.random_factors == ([] if is_fixed else [name])
    printed = "\n".join(render_check(prereg.check(tmp_path / "study-0")))
    assert (name in printed) != is_fixed


def test_terms_with_different_levels_have_separate_variances(compute_verdict):
    rng, factors = np.random.default_rng(1), {"seed": range(7)}
    scores = rng.normal(size=(7, 1)) + rng.normal(0, 0.001, (7, 30))
    rows = build_rows(scores, **factors)
    selection = {"where": {"seed": [0, 1, 2]}, "minus": {"seed": {"not": [0, 1, 2]}}}
    test = {"measure": "score", "average_over": "seed", **selection}
    (cell,) = compute_verdict(rows, [test], factors=factors).cells
    welch = scipy.stats.ttest_ind(*np.split(scores.mean(axis=1), [3]), equal_var=False)
    assert (cell.ci_low, cell.ci_high) == pytest.approx(welch.confidence_interval(), rel=1e-3)


@pytest.mark.parametrize("name", ["seed", "train_seed"])
def test_seeds_in_statistic_per_are_random(compute_verdict, name):
    label, factors = np.arange(400) % 2, {name: [0, 1, 2]}
    noise = np.random.default_rng(0).normal(size=400)
    scores = np.array([0.0, 0.7, 1.4])[:, None] * label + noise
    rows = build_rows(scores, **factors).assign(member=np.tile(label, 3))
    test = {"statistic": "auc", "measure": "score", "label": "member", "statistic_per": name}
    tests = [test, test | {"fixed": name}]
    random, fixed = compute_verdict(rows, tests, factors=factors, attributes=["member"]).cells
    areas = [prereg.auc(row, label, interval="none", test="none").estimate for row in scores]
    half_width = np.hypot(4.303 * scipy.stats.sem(areas), fixed.estimate - fixed.ci_low)
    assert random.ci_low == pytest.approx(fixed.estimate - half_width, abs=0.005)


@pytest.mark.parametrize("second", [(0.3, 0.2, 0.1), (0.15, 0.15, 0.3), (0.7, -0.4, 0.3)])
def test_equal_averages_are_tied(compute_verdict, second):
    factors = {"sample": [0, 1, 2]}
    rows = build_rows(np.array([(0.1, 0.2, 0.3), second] * 10).T, **factors)
    rows["member"] = np.arange(60) % 2
    test = {"statistic": "auc", "measure": "score", "label": "member", "average_over": "sample"}
    verdict = compute_verdict(rows, [test], factors=factors, attributes=["member"])
    assert verdict.cells[0].estimate == 0.5


def test_declared_range_is_used_even_if_only_0_and_1_occur(compute_verdict):
    scores = 1.0 * (np.arange(50) < 3)
    (cell,) = compute_verdict(
        build_rows(scores), [{"measure": "score"}], ranges={"score": [0, 10]}
    ).cells
    expected = prereg.mean(scores, value_range=(0, 10))
    assert (cell.interval, cell.ci_high) == ("dirichlet", pytest.approx(expected.ci_high))
    assert cell.ci_high > 10 * (1 - 0.025 ** (1 / 50)) * 0.8


def test_unpaired_accuracies_at_the_ceiling_do_not_pass(compute_verdict):
    rows = build_rows(1.0 * (np.arange(520) < 470)).assign(is_rare=np.arange(520) < 20)
    test = {"measure": "score", "where": {"is_rare": True}, "minus": {"is_rare": False}}
    (cell,) = compute_verdict(rows, [test], attributes=["is_rare"]).cells
    expected = prereg.proportion(rows.score, group=rows.is_rare)
    assert get_figures(cell) == pytest.approx(get_figures(expected))
    assert cell.ci_low < 0


def test_bound_that_the_clusters_cannot_reach_is_inconclusive(compute_verdict, tmp_path):
    rows = build_rows(1.0 * (np.arange(500) < 1)).assign(topic=np.arange(500) % 20)
    test, gate = {"statistic": "proportion", "measure": "score"}, {"require": ["ci_high < 0.05"]}
    (result,) = compute_verdict(rows, [test], gates={"safe": gate}).gates
    reason = "with 20 clusters, ci_high cannot go below 0.168"
    assert (result.verdict, reason in result.reason) == ("inconclusive", True)
    assert any(reason in warning for warning in prereg.check(tmp_path / "study-0").warnings)


def test_ratio_takes_the_name_of_a_measure(compute_verdict):
    rows = build_rows(np.arange(10.0)).assign(tokens=np.arange(10) + 5)
    test = {"statistic": "ratio", "measure": "score", "over": "tokens"}
    assert compute_verdict(rows, [test]).cells[0].estimate == pytest.approx(45 / 95)


@pytest.mark.parametrize(
    ("test", "ranges", "message"),
    [
        ({"fixed": "dose"}, {}, "`fixed` takes factors of `average_over`"),
        ({"missing": {"fill": 0}}, {"score": [1, 10]}, "fill value must be within the range"),
        ({}, {"score": [10, 1]}, "minimum < maximum"),
        ({}, {"item": [1, 10]}, "`ranges` takes measures"),
    ],
)
def test_invalid_key_is_refused(compute_verdict, test, ranges, message):
    with pytest.raises(prereg.InputError, match=message):
        compute_verdict(
            build_rows(np.arange(1.0, 9)), [{"measure": "score", **test}], ranges=ranges
        )
