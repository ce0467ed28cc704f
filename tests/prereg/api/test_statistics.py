import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import linear_model, metrics, model_selection

import prereg
from tests.support import studies

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 60))
LABEL, GROUP = RANDOM.random(60) < 0.4, np.arange(60) % 12
QUICK = {"resamples": 200}


def test_estimates_agree_with_the_libraries():
    words, others = RANDOM.choice(["yes", "no", "maybe"], (2, 60))
    folds = model_selection.LeaveOneGroupOut().split(X, Y, GROUP % 4)
    predicted = model_selection.cross_val_predict(
        linear_model.LinearRegression(), X[:, None], Y, cv=folds
    )
    line = np.polyfit(X[LABEL], Y[LABEL], 1)
    for result, expected in (
        (prereg.proportion(LABEL), LABEL.mean()),
        (prereg.ratio(X, Y + 5, **QUICK), X.sum() / (Y + 5).sum()),
        (prereg.auc(pd.Series(X), LABEL, **QUICK), metrics.roc_auc_score(LABEL, X)),
        (
            prereg.average_precision(X, LABEL, minus=Y, **QUICK),
            metrics.average_precision_score(LABEL, X) - metrics.average_precision_score(LABEL, Y),
        ),
        (
            prereg.spearman(X, Y, clusters=GROUP, crossed=np.arange(60) // 12),
            stats.spearmanr(X, Y)[0],
        ),
        (prereg.kappa(words, others, **QUICK), metrics.cohen_kappa_score(words, others)),
        (prereg.cv_r2(Y, [X], GROUP % 4, **QUICK), metrics.r2_score(Y, predicted)),
        (prereg.residual_sign(Y, [X], LABEL, **QUICK), np.mean((np.polyval(line, X) < Y)[~LABEL])),
    ):
        assert result.estimate == pytest.approx(expected)
    assert list(prereg.adjust([0.01, 0.04, 0.03])) == pytest.approx([0.03, 0.06, 0.06])


def test_arrays_give_the_digits_of_a_plan_and_frames_hold_them(tmp_path):
    studies.write_compare_study(tmp_path)
    prereg.lock(tmp_path)
    rows = pd.DataFrame(studies.generate_compare_rows(0.3))
    prereg.import_results(tmp_path, rows)
    a, b = (rows.score[rows.model == model] for model in "ab")
    found = prereg.mean(
        b, minus=a, clusters=[f"t{n // 4}" for n in range(48)], seed=1, resamples=2000
    )
    verdict = prereg.verdict(tmp_path)
    cell = verdict.frame().iloc[0]
    assert (cell.estimate, cell.ci_low, cell.p) == (found.estimate, found.ci_low, found.p)
    assert list(verdict.frame("gates").name) == ["b_wins"]
    assert "<td>b_wins</td>" in verdict._repr_html_()
    assert list(prereg.rows(tmp_path).score) == list(rows.score)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"minus": [1, np.nan, 2]}, "minus has no finite value at position 1"),
        ({"minus": np.ma.masked_equal([1, 2, 3], 3)}, "position 2"),
        ({"minus": [1, 2]}, "one value for each item"),
        ({"clusters": ["a", None, "b"]}, "clusters has no value at position 1"),
        ({"clusters": ["a", np.nan, "b"]}, "clusters has no value at position 1"),
        ({"alternative": "larger"}, "two-sided, greater or less"),
        ({"interval": "bca"}, "Choose from"),
    ],
)
def test_bad_arrays_are_refused(keys, message):
    with pytest.raises(prereg.InputError, match=message):
        prereg.mean([1, 2, 3], **keys)


def test_a_users_own_stats_module_is_named(tmp_path):
    (tmp_path / "stats.py").touch()
    done = subprocess.run(
        [sys.executable, "-c", "import prereg"], cwd=tmp_path, capture_output=True
    )
    assert b"stats.py hides the package" in done.stderr


def test_series_in_different_orders_are_refused():
    with pytest.raises(prereg.InputError, match="Align them"):
        prereg.spearman(pd.Series(X), pd.Series(X)[::-1])


def test_average_precision_reports_the_null_that_it_tests():
    assert prereg.average_precision(X, LABEL, **QUICK).null_value == pytest.approx(LABEL.mean())
