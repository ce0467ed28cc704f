import io

import pandas as pd
import pytest

import prereg
from tests.support import studies
from tests.support.docs_examples import run_command


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Two runs with levels of different types. The run "eval" has a replacement attempt."""
    study = tmp_path_factory.mktemp("study")
    plan = studies.write_compare_study(study)
    items = [{"id": n, "text": text, "tags": ["x", "y"]} for n, text in enumerate(["=1+1", "-2"])]
    studies.write_lines(study / "other.jsonl", items)
    other = {"task": "import", "items": {"path": "other.jsonl"}, "factors": {"model": [7]}}
    plan["runs"]["other"] = other | {"measures": ["stage"]}
    studies.write_plan(study, plan)
    prereg.lock(study)
    prereg.import_results(study, pd.DataFrame(studies.generate_compare_rows(1)), run="eval")
    prereg.import_results(study, pd.DataFrame({"id": [0, 1], "stage": [-0.5, 2]}), run="other")
    replacement = pd.DataFrame(studies.generate_compare_rows(5))
    prereg.import_results(study, replacement, run="eval", replace="a bug")
    return study


def test_rows_of_several_runs_need_a_run_name(study):
    with pytest.raises(prereg.InputError, match="The runs eval, other all have"):
        prereg.rows(study)
    expected = [row["score"] for row in studies.generate_compare_rows(1)]
    assert prereg.rows(study, run="eval")["score"].tolist() == expected


def test_the_export_has_every_attempt_with_clusters_and_attributes(study, tmp_path):
    assert run_command(f"prereg rows {study} --output {tmp_path / 'rows.parquet'}")[0] == 0
    table = pd.read_parquet(tmp_path / "rows.parquet")
    sizes = table.groupby(["run", "attempt", "counted"]).size().to_dict()
    assert sizes == {("eval", 1, True): 96, ("eval", 2, False): 96, ("other", 1, True): 2}
    row = table[(table["item"] == "q5") & table["counted"]].iloc[1]
    assert (row["model"], row["cluster"], row["text"]) == ("b", "t1", "What follows 5?")
    assert row["score"] == studies.generate_compare_rows(1)[11]["score"]
    assert table[table["run"] == "other"]["text"].tolist() == ["=1+1", "-2"]


def test_csv_goes_to_standard_output_and_holds_no_formula(study):
    status, output, _ = run_command(f"prereg rows {study} --run other")
    table = pd.read_csv(io.StringIO(output))
    assert (status, table["text"].tolist()) == (0, ["'=1+1", "-2"])
    assert (table["results.stage"].tolist(), table["tags"][0]) == ([-0.5, 2], '["x", "y"]')


@pytest.mark.parametrize("name", ["items.csv", "record/rows.csv", "rows.xlsx"])
def test_the_export_overwrites_nothing(study, name):
    before = studies.read_snapshot(study)
    with pytest.raises(prereg.InputError, match="Change --output"):
        prereg.export_rows(study, study / name)
    assert studies.read_snapshot(study) == before


def test_text_labels_are_decoded(tmp_path):
    studies.write_csv(tmp_path / "items.csv", [{"id": index} for index in range(3)])
    derive = {"win": {"map": "preference", "values": {"A": 0, "tie": 0.5, "B": 1}}}
    run = {"task": "import", "items": {"path": "items.csv"}, "measures": ["preference"]}
    studies.write_single_run_plan(tmp_path, run | {"derive": derive}, "win", test="none")
    prereg.lock(tmp_path)
    prereg.import_results(tmp_path, pd.DataFrame({"id": range(3), "preference": ["tie", "B", "A"]}))
    assert prereg.rows(tmp_path)["preference"].tolist() == ["tie", "B", "A"]
