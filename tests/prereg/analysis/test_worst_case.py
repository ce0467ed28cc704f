import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from prereg.cli.render import render_verdict
from prereg.reports.exports import export_tables
from tests.support.studies import REQUIRE

GAIN = {"measure": "score", "where": {"model": "b"}, "minus": {"model": "a"}}
GATES = {"wins": {"require": REQUIRE}}


def build_paired_rows(accuracy_b, removed_count):
    """Return 200 items. `removed_count` of model b's wrong answers are unfinished."""
    rng = np.random.default_rng(0)
    scores = {"a": rng.permutation(200) < 100, "b": rng.permutation(200) < 200 * accuracy_b}
    rows = pd.concat(
        pd.DataFrame({"item": range(200), "model": model, "score": values * 1.0, "finished": 1})
        for model, values in scores.items()
    ).reset_index(drop=True)
    rows.loc[rows.query("model == 'b' and score == 0").index[:removed_count], "finished"] = 0
    return rows


@pytest.mark.parametrize(
    ("accuracy", "removed_count", "expected"), [(0.5, 70, "inconclusive"), (0.8, 10, "pass")]
)
@pytest.mark.parametrize("is_dropped", [True, False])
def test_removed_rows_cannot_make_a_pass(
    compute_verdict, is_dropped, accuracy, removed_count, expected
):
    rows = build_paired_rows(accuracy, removed_count)
    test = GAIN | {"where": {"model": "b", "finished": 1}}
    if is_dropped:
        rows["score"], test = rows.score.where(rows.finished == 1), GAIN | {"missing": "drop"}
    verdict = compute_verdict(rows, [test], factors=["model"], gates=GATES)
    (gate,), (cell,) = verdict.gates, verdict.cells

    assert cell.ci_low > 0
    assert gate.verdict == expected
    assert cell.worst_case.lowest.estimate == pytest.approx(accuracy - 0.5)
    highest = accuracy - 0.5 + (removed_count / 200 if is_dropped else 0)
    assert cell.worst_case.highest.estimate == pytest.approx(highest)
    assert (cell.missing_rows, cell.filtered_rows)[not is_dropped] == removed_count
    tables = export_tables(verdict)
    for text in ("\n".join(render_verdict(verdict)), tables["cells.md"], tables["cells.tex"]):
        assert f"{removed_count} rows" in text
    assert tables["cells.csv"].strip().endswith(f"{cell.missing_rows},{cell.filtered_rows}")


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [({}, "inconclusive"), ({"score": [0, 10]}, "pass"), ({"score": [-900, 10]}, "inconclusive")],
)
def test_missing_continuous_value_needs_a_range(compute_verdict, ranges, expected):
    scores = np.append(np.linspace(4, 8, 99), np.nan)
    rows = pd.DataFrame({"item": range(100), "score": scores})
    test = {"measure": "score", "missing": "drop"}
    gates = {"high": {"require": ["estimate > 3"]}}
    (gate,) = compute_verdict(rows, [test], gates=gates, ranges=ranges).gates
    assert gate.verdict == expected
    assert ranges or "`ranges`" in gate.reason


def test_worst_cases_on_opposite_sides_pass_in_neither_direction(compute_verdict):
    rows = pd.DataFrame({"item": range(200), "score": [1.0] * 40 + [0.0] * 5 + [np.nan] * 155})
    test = {"measure": "score", "missing": "drop", "null_value": 0.5}
    gates = {"differs": {"require": ["p < 0.05"], "either_direction": True}}
    (gate,) = compute_verdict(rows, [test], gates=gates).gates
    assert gate.cell.p < 0.05
    assert (gate.verdict, gate.cell.worst_case.lowest.p) == ("inconclusive", 1)


def test_missing_scores_of_an_auc_are_ranked_against_their_labels(compute_verdict):
    labels = np.arange(80) % 2
    scores = np.where(np.arange(80) < 10, np.nan, np.random.default_rng(0).normal(labels))
    rows = pd.DataFrame({"item": range(80), "score": scores, "member": labels})
    test = {"statistic": "auc", "measure": "score", "label": "member", "missing": "drop"}
    worst_case = compute_verdict(rows, [test]).cells[0].worst_case
    for result, sign in ((worst_case.lowest, -1), (worst_case.highest, 1)):
        imputed = np.where(np.isnan(scores), sign * 99 * (2 * labels - 1), scores)
        assert result.estimate == pytest.approx(roc_auc_score(labels, imputed))


def test_missing_denominator_is_imputed_opposite_to_the_numerator(compute_verdict):
    rows = pd.DataFrame(
        {"item": np.tile(range(10), 2), "model": np.repeat(["a", "b"], 10), "score": 2.0}
    )
    rows.loc[[0, 11], "score"] = np.nan
    test = {"statistic": "ratio", "measure": "score", "where": {"model": "b"}, "missing": "drop"}
    test["over"] = {"model": "a"}
    verdict = compute_verdict(rows, [test], factors=["model"], ranges={"score": [1, 5]})
    worst_case = verdict.cells[0].worst_case
    assert (worst_case.lowest.estimate, worst_case.highest.estimate) == pytest.approx(
        (19 / 23, 23 / 19)
    )


def test_measure_that_defines_the_compared_groups_removes_no_row(compute_verdict):
    rows = pd.DataFrame({"item": range(40), "correct": np.arange(40) % 2})
    rows["score"] = 3 * rows.correct + np.linspace(0, 1, 40)
    test = {"measure": "score", "where": {"correct": 1}, "minus": {"correct": 0}}
    (gate,) = compute_verdict(rows, [test], gates=GATES).gates
    assert (gate.verdict, gate.cell.filtered_rows, gate.cell.worst_case) == ("pass", 0, None)
