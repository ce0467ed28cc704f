"""The published values of the marker-leakage study, from its 416 cells."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

DATA = Path(__file__).parents[3] / "shared/data/marker-leakage"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the marker-leakage data is not present")
ESTIMATE_ONLY = {"interval": "none", "test": "none"}
SUBSETS = {
    "all": "is_instructed >= 0",
    "ordinary": "is_instructed == 0",
    "instructed": "is_instructed == 1",
    "ordinary_cross": "is_instructed == 0 and is_self == 0",
    "non_stylized": "source not in ('A3', 'A4', 'A5')",
}


@pytest.fixture(scope="module")
def cells():
    table = pd.read_csv(DATA / "leakage_416_cells.csv")
    for name in "cosine", "js_v1", "gauss_kl":
        pair = table[["base_prior", name]]
        table[f"combined_{name}"] = ((pair - pair.mean()) / pair.std(ddof=0)).sum(axis=1)
    return table.assign(fold=pd.factorize(table.source_class)[0])


def load_published(kind):
    entries = json.loads((DATA / "expected.json").read_text())["statistics"]
    entries = {entry["id"]: entry for entry in entries if entry["kind"] == kind}
    assert entries
    return entries


def test_correlations(cells, build_sample, evaluate_sample):
    for entry in load_published("spearman").values():
        rows = cells.query(SUBSETS[entry["subset"]])
        sample = build_sample(rows[entry["y"]], against=rows[entry["x"]])
        estimate = evaluate_sample("spearman", sample, **ESTIMATE_ONLY).estimate
        assert estimate == pytest.approx(entry["value"], abs=1e-9), entry["id"]


def test_ladder(cells, build_sample, evaluate_sample):
    def compute_r2(entry, baseline=None):
        rows = cells.query(SUBSETS[entry["subset"]])
        columns = {"predictors": rows[entry["predictors"]].T, "folds_by": rows.fold}
        if baseline:
            columns["baseline"] = rows[baseline["predictors"]].T
        return evaluate_sample(
            "cv_r2", build_sample(rows[entry["y"]], **columns), **ESTIMATE_ONLY
        ).estimate

    rungs = load_published("cv_r2")
    for entry in rungs.values():
        assert compute_r2(entry) == pytest.approx(entry["value"], abs=1e-9), entry["id"]
    for entry in load_published("cv_r2_difference").values():
        gain = compute_r2(rungs[entry["minuend"]], rungs[entry["subtrahend"]])
        assert gain == pytest.approx(entry["value"], abs=1e-9), entry["id"]


@pytest.mark.parametrize("predictor", ["cosine", "js_v1", "gauss_kl"])
def test_sign_tests(predictor, cells, build_sample, evaluate_sample):
    entries = load_published("residual")
    sample = build_sample(
        cells.emission_rate, predictors=[cells[predictor]], fit_where=1 - cells.is_instructed
    )
    result = evaluate_sample(
        "residual_sign", sample, null_value=0.5, alternative="greater", test="sign"
    )
    assert result.estimate == entries[f"residual.{predictor}.n_positive"]["value"] / 160
    p = entries[f"residual.{predictor}.p_value"]["value"]
    assert result.p == pytest.approx(p, rel=1e-9, abs=0)


def test_cosine_is_not_significant_with_crossed_clusters(cells, build_sample, evaluate_sample):
    crossed = np.array([pd.factorize(cells[name])[0] for name in ("source", "bystander")])
    alone, both = (
        evaluate_sample(
            "spearman", build_sample(cells.emission_rate, clusters, against=cells.cosine)
        )
        for clusters in (None, crossed)
    )
    assert alone.p < 0.001
    assert (both.estimate, both.p > 0.05) == (pytest.approx(alone.estimate), True)
