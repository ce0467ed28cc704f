import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from stats.catalog import STATISTICS, compute_min_p
from stats.sample import Options


def generate_columns(statistic, rng, items):
    columns = {
        "over": rng.random(items),
        "label": np.arange(items) % 2,
        "against": np.arange(items) % 2,
        "predictors": rng.normal(size=(1, items)),
        "folds_by": np.arange(items) % 3,
        "fit_where": np.arange(items) % 2,
    }
    if statistic == "corrected_mean":
        return {"corrected_by": rng.random(items), "labelled": np.ones(items)}
    return {key: columns[key] for key in STATISTICS[statistic].required}


def test_imports_only_what_it_uses():
    script = """
import sys, numpy as np
import stats.corrections
from stats.catalog import Options, Sample, evaluate, compute_min_p
compute_min_p("mean", (8,), 2, Options())
assert not {"numba", "scipy"} & set(sys.modules)
evaluate("mean", [Sample(np.arange(9.0)[None, None], np.arange(9)[None])], Options())
assert not {"scipy.stats", "pandas", "stats.estimators.auc"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("statistic", "clusters", "terms", "options", "expected"),
    [
        ("mean", (5,), 2, {}, 2 / 32),
        ("mean", (5,), 2, {"alternative": "greater"}, 1 / 32),
        ("mean", (5000,), 1, {}, 1 / 10_001),
        ("mean", (50,), 1, {"test": "none"}, 1),
        ("mean", (9, 9), 1, {"test": "sign-flip"}, 1),
        ("proportion", (5,), 1, {"null_value": 0.5}, 0),
        ("ratio", (6,), 1, {"null_value": 1}, 2 / 64),
        ("auc", (6,), 2, {}, 2 / 64),
        ("spearman", (4,), 1, {}, 1 / 24),
        ("spearman", (16, 26), 1, {}, 2 / 10_001),
        ("cv_r2", (3,), 1, {}, 1),
    ],
)
def test_minimum_p(statistic, clusters, terms, options, expected):
    assert compute_min_p(statistic, clusters, terms, Options(**options)) == pytest.approx(expected)


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("clusters", [(1,), (2,), (6,), (30,), (1, 5), (6, 5)])
@pytest.mark.parametrize("terms", [1, 2])
def test_every_method_has_a_result_or_a_reason(
    statistic, clusters, terms, build_sample, evaluate_sample
):
    rng, entry = np.random.default_rng(0), STATISTICS[statistic]
    if statistic == "corrected_mean":  # it refuses crossed clusters
        clusters = clusters[-1:]
    codes = [np.arange(30) % size for size in clusters]
    sample = build_sample(
        rng.random((terms, 30)) < 0.5, codes, **generate_columns(statistic, rng, 30)
    )
    sample = replace(sample, parameters=entry.select_parameters({}))
    shared = {"resamples": 200, "null_value": entry.get_null_value(terms == 2)}
    for name in set(entry.intervals) - {"none"}:
        result = evaluate_sample(statistic, sample, interval=name, test="none", **shared)
        assert result.reason if result.ci_low is None else result.ci_low < result.ci_high
    for name in set(entry.tests) - {"none"}:
        result = evaluate_sample(statistic, sample, interval="none", test=name, **shared)
        minimum = compute_min_p(statistic, clusters, terms, Options(test=name, **shared))
        assert result.reason if result.p is None else minimum <= result.p <= 1


@pytest.mark.parametrize(
    ("statistic", "values", "columns", "options", "message"),
    [
        ("mean", [1, np.nan], {}, {}, "not a finite number"),
        ("mean", [], {}, {}, "at least one item"),
        ("mean", [1, 2], {}, {"test": "swap"}, 'no test "swap"'),
        ("auc", [1, 2], {}, {}, 'needs "label"'),
        ("auc", [1, 2], {"label": [0, 2]}, {}, "must be 0 or 1, and holds 2"),
        ("kappa", range(300), {"against": 1}, {}, "at most 200 categories"),
        ("cv_r2", [1, 2], {"predictors": [[1, 3]], "folds_by": 0}, {}, "at least two values"),
        ("residual_sign", [1, 2], {"predictors": [[1, 3]], "fit_where": 1}, {}, "some to score"),
    ],
)
def test_invalid_input_is_refused(
    statistic, values, columns, options, message, build_sample, evaluate_sample
):
    with pytest.raises(ValueError, match=message):
        evaluate_sample(statistic, build_sample(values, **columns), **options)


@pytest.mark.parametrize("statistic", ["mean", "auc"])
def test_memory_does_not_grow_with_resamples_times_items(statistic, build_sample, evaluate_sample):
    rng, items = np.random.default_rng(0), 4000
    sample = build_sample(rng.normal(size=(2, items)), **generate_columns(statistic, rng, items))
    evaluate_sample(statistic, sample, resamples=100)
    tracemalloc.start()
    evaluate_sample(statistic, sample, resamples=20_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * items / 4
