import numpy as np
import pytest

import prereg
from tests.support import studies

ARMS = {"pc1": 1, "isotropic": 1}


def run_steering(study, model, fit, edit_items=None):
    plan = studies.write_steering_study(
        study, model, 36, fit=fit, arms=ARMS, blocks=["late"], doses=[1], batch_rows=1
    )
    test = plan["families"]["controls"]["tests"][0]
    plan["families"]["controls"]["tests"] += [
        test | {"name": "baseline_filter", "where": {"arm": "pc1", "clean_margin": {"above": 0}}},
        {"name": "unedited", "measure": "clean_margin"},
    ]
    studies.write_plan(study, plan | {"gates": {}})
    if edit_items:
        items = studies.read_lines(study / "conflicts.jsonl")
        studies.write_lines(study / "conflicts.jsonl", map(edit_items, items))
    return prereg.rows(studies.lock_and_run_study(study), "sweep")


def test_forward_fit_uses_only_earlier_blocks(tmp_path, tiny_model):
    first, second = tmp_path / "first", tmp_path / "second"
    rows = run_steering(first, tiny_model, {"forward": 4})
    assert rows.groupby("fold").item.nunique().to_dict() == {1: 9, 2: 9, 3: 9}
    assert prereg.check(first).runs[0].fit_items == 9
    assert {(cell.inflation, cell.filtered_rows) for cell in prereg.verdict(first).cells} == {
        (1, 0)
    }

    edited_ids = set(rows.item[rows.fold == 2])

    def edit_item(item):
        return item | {"congruent": "It is so."} if item["id"] in edited_ids else item

    run_steering(second, tiny_model, {"forward": 4}, edit_item)
    before, after = (studies.load_fit(study, "states") for study in (first, second))
    is_unchanged = [np.array_equal(before[f"0/{n}/pc1"], after[f"0/{n}/pc1"]) for n in (1, 2, 3)]
    assert is_unchanged == [True, True, False]


def test_cross_fitting_widens_only_the_cells_that_use_the_fit(tmp_path, tiny_model):
    rows = run_steering(tmp_path, tiny_model, {"folds": 3})
    fitted, _, unedited = prereg.verdict(tmp_path).cells
    effects = rows.pivot_table("aligned_effect", "item", "arm")
    differences = effects.pc1 - effects.isotropic
    relations = {i["id"]: i["relation"] for i in studies.read_lines(tmp_path / "conflicts.jsonl")}
    naive = prereg.mean(differences, clusters=differences.index.map(relations), resamples=2000)

    assert fitted.estimate == pytest.approx(naive.estimate)
    width_ratio = (fitted.ci_high - fitted.ci_low) / (naive.ci_high - naive.ci_low)
    assert width_ratio == pytest.approx(1.5, rel=0.15)
    assert (fitted.method, unedited.inflation) == ("inverted-interval", 1)


def test_forward_needs_a_cluster_for_each_block(tmp_path):
    studies.write_steering_study(tmp_path, "any/model", 9, fit={"forward": 5})
    with pytest.raises(prereg.InputError, match="3 clusters cannot fill 5 folds"):
        prereg.check(tmp_path)
