import pytest

import prereg
from prereg.plan.compiler import compile_plan
from prereg.study.history import History
from tests.support.studies import write_compare_study, write_csv, write_plan


@pytest.mark.parametrize(
    "test",
    [
        {"for_each": ["shots", "subject"]},
        {"for_each": {"subject": ["s2", "s0"], "shots": ["5", 0]}, "minus": {"model": ["a", "c"]}},
        {"for_each": {"shots": [0, 5], "model": ["a", "b"]}, "where": {}, "minus": {"shots": 9}},
        {"for_each": "subject", "statistic_per": "topic", "average_over": "shots"},
    ],
)
def test_copied_cells_equal_cells_built_one_at_a_time(tmp_path, monkeypatch, test):
    plan = write_compare_study(tmp_path) | {"gates": {}}
    items = [{"item": n, "topic": n // 3, "subject": f"s{n % 7 % 3}"} for n in range(40)]
    write_csv(tmp_path / "items.csv", items)
    plan["runs"]["eval"]["factors"] = {"model": ["a", "b", "c"], "shots": [0, 5, 9]}
    plan["families"]["primary"]["tests"][0] |= test
    write_plan(tmp_path, plan)
    copied = compile_plan(tmp_path, History.from_study(tmp_path), hash_models=False)
    monkeypatch.setattr("prereg.plan.families._is_interchangeable", lambda *_: False)
    monkeypatch.setattr("prereg.plan.families._list_interchangeable_attributes", lambda *_: [])
    plain = compile_plan(tmp_path, History.from_study(tmp_path), hash_models=False)
    assert (copied.digest, copied.order, copied.summaries) == (
        plain.digest,
        plain.order,
        plain.summaries,
    )


def test_cell_limit_is_checked_before_any_cell_is_built(tmp_path):
    """Every cell here is invalid, because it pools the models."""
    plan = write_compare_study(tmp_path)
    plan["runs"]["eval"]["factors"] |= {"prompt": [*range(200)], "shots": [*range(200)]}
    test = {"measure": "score", "for_each": ["prompt", "shots"]}
    plan["families"]["primary"]["tests"] = [test | {"name": name} for name in "abc"]
    write_plan(tmp_path, plan)
    with pytest.raises(prereg.InputError, match=r"tests\[2\].*120,000 cells"):
        prereg.check(tmp_path)
