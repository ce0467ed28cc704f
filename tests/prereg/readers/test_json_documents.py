import json

import pandas as pd
import pytest

from harness.errors import InputError
from prereg.readers import open_rows

ROWS = [{"item": "a", "score": 1}, {"item": "b", "score": 0}]
EXPECTED = [("a", 1), ("b", 0)]
NESTED_ROWS = [
    {"doc": {"id": "a"}, "result": {"scores": [0.5, 1], "top.k": {"acc": True}}},
    {"doc": {"id": "b"}, "result": {"scores": [0.5, 0], "top.k": {"acc": 0}}},
]


@pytest.mark.parametrize(
    ("document", "rows_at"),
    [
        ({"model": "m", "results": ROWS}, None),
        ({"run": {"config": {"seed": 1}, "rows": ROWS}}, None),
        ({"prompts": [{"text": "?"}], "results": ROWS}, None),
        ({"by_id": {"a": ROWS[0], "b": ROWS[1]}}, None),
        ({"item": ["a", "b"], "score": [1, 0]}, None),
        (json.loads(pd.DataFrame(ROWS).to_json()), None),
        (json.loads(pd.DataFrame(ROWS).to_json(orient="index")), None),
        (json.loads(pd.DataFrame(ROWS).to_json(orient="table")), None),
        ({"pilot": [{"item": "c", "score": 1}], "main": ROWS}, "main"),
        ({"runs": [{"rows": []}, {"rows": ROWS}]}, "runs.1.rows"),
        ({"v1.2": {"rows": ROWS}}, "v1.2.rows"),
    ],
)
def test_wrapped_rows(write_file, read_results, document, rows_at):
    assert read_results(write_file("r.json", document), rows_at=rows_at) == EXPECTED


def test_an_objects_keys_are_a_column(write_file, read_results):
    path = write_file("r.json", {"scores": {"a": 1, "b": 0}, "runs": {"a": [{"ok": 1}, {"ok": 0}]}})
    assert read_results(path, "key", "value", rows_at="scores") == EXPECTED
    assert read_results(path, "key", "sample", "ok", rows_at="runs") == [
        ("a", "0", 1),
        ("a", "1", 0),
    ]


@pytest.mark.parametrize(
    ("document", "rows_at", "message"),
    [
        ({"pilot": ROWS, "main": ROWS}, None, "--rows-at .* Candidates include pilot, main"),
        ({"a": {"rows": ROWS}, "b": {"rows": ROWS}}, None, "Candidates include a.rows, b.rows"),
        ({"accuracy": 0.5}, None, "not an array of objects"),
        ({"main": ROWS}, "mian", 'no array or object at "mian".*--rows-at "main"'),
        ({"item": ["a"], "score": [1, 0]}, None, "differ in length"),
        ({"main": [ROWS[0], 3]}, None, "main, object 2 is not an object"),
    ],
)
def test_ambiguous_or_absent_rows_are_refused(write_file, read_results, document, rows_at, message):
    with pytest.raises(InputError, match=message):
        read_results(write_file("r.json", document), rows_at=rows_at)


@pytest.mark.parametrize("measure", ["result.scores.1", "result.top.k.acc"])
def test_dotted_paths_in_every_format(write_file, read_results, tmp_path, measure):
    frame = pd.DataFrame(NESTED_ROWS)
    frame.map(json.dumps).to_csv(tmp_path / "r.csv", index=False)
    sources = [write_file("r.jsonl", NESTED_ROWS), write_file("r.json", {"rows": NESTED_ROWS})]
    for source in (*sources, frame, tmp_path / "r.csv"):
        assert read_results(source, "doc.id", measure) == EXPECTED


def test_dotted_paths_in_parquet(read_results, tmp_path):
    pd.DataFrame({"row": [*ROWS, None]}).to_parquet(tmp_path / "r.parquet")
    with pytest.raises(InputError, match=r'row 3: "row.score" is empty'):
        read_results(tmp_path / "r.parquet", "row.item", "row.score")


def test_a_misspelled_path_is_no_column_of_missing_values(write_file, read_results):
    with pytest.raises(InputError, match=r'no column "result.score"'):
        read_results(write_file("r.jsonl", NESTED_ROWS), "result.score", allow_missing=True)


def test_nested_fields_are_columns_without_a_plan(write_file):
    path = write_file("r.jsonl", [{"id": 1, "metrics": {"acc": 1, "loss": {"mean": 0.5}}}])
    assert open_rows(path).columns == ("id", "metrics", "metrics.acc", "metrics.loss.mean")
