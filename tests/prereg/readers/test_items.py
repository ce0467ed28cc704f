import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.errors import InputError
from prereg.readers import Dialect, check_items_layout, limits, read_items


def test_csv_text_is_preserved(write_file):
    items = read_items(write_file("i.csv", 'id,prompt,n\n007,"Q:\r\nA: ",\nNA, x,1.0\n'))
    assert items.to_pydict() == {
        "id": ["007", "NA"],
        "prompt": ["Q:\r\nA: ", " x"],
        "n": [None, "1.0"],
    }


def test_json_types_are_preserved(write_file):
    rows = [
        {"id": 1, "choices": ["a"], "about": {"n": 1}, "mixed": 1.5, "ragged": ["a"]},
        {"id": 2, "choices": [], "about": {"n": 2}, "mixed": True, "ragged": "bc", "late": "x"},
    ]
    assert read_items(write_file("i.jsonl", rows)).to_pydict() == {
        "id": [1, 2],
        "choices": [["a"], []],
        "about": [{"n": 1}, {"n": 2}],
        "mixed": ["1.5", "true"],
        "ragged": ['["a"]', "bc"],
        "late": [None, "x"],
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("i.csv", "Questions;\nID;text\n1;a, b\n"),
        ("i.tsv.gz", gzip.compress(b"id\ttext\n1\ta, b\n")),
        ("i.json", {"version": 2, "data": [{"Id": "1", "text": "a, b"}]}),
    ],
)
def test_the_plans_columns_select_the_layout(write_file, name, content):
    path = write_file(name, content)
    check_items_layout(path, Dialect(), name, ["id"])
    assert read_items(path, expected_columns=["id"]).to_pylist() == [{"id": "1", "text": "a, b"}]


def test_a_dotted_path_is_appended(write_file):
    path = write_file("i.jsonl", [{"meta": {"id": 7}}])
    items = read_items(path, expected_columns=["meta.id", "meta.absent"])
    assert items.to_pylist() == [{"meta": {"id": 7}, "meta.id": 7}]


@pytest.mark.parametrize(
    ("name", "content", "columns", "expected", "message"),
    [
        (
            "i.tsv",
            'id\ttext\n1\t"open\n2\tclosed"\n',
            ["id"],
            [{"id": "1", "text": "open\n2\tclosed"}],
            "joins several rows",
        ),
        ("i.csv", "Title,\nid,text\n1,a\n", [], [{"Title": "id"}, {"Title": "1"}], "row 2 seems"),
    ],
)
def test_a_recorded_misreading_is_reproduced_but_cannot_be_locked_again(
    write_file, name, content, columns, expected, message
):
    path = write_file(name, content)
    assert read_items(path, expected_columns=columns).to_pylist() == expected
    with pytest.raises(InputError, match=message):
        check_items_layout(path, Dialect(), name, columns)


def test_an_unclosed_quote_removes_no_item(write_file):
    assert len(read_items(write_file("i.tsv", 'id\ttext\n1\t"open\n2\tkept\n'))) == 2
    with pytest.raises(InputError, match="row 2: a quoted cell"):
        read_items(write_file("i.csv", 'id,text\n1,"open\n2,lost\n'), expected_columns=["id"])


@pytest.mark.parametrize("content", ["id,text", "id,text\n,\n"])
def test_items_need_a_row(write_file, content):
    with pytest.raises(InputError, match="no rows"):
        read_items(write_file("i.csv", content))


def test_size_limits(write_file, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 1000)
    monkeypatch.setattr(limits, "IN_MEMORY_BYTES", 200_000)
    pq.write_table(pa.table({"id": ["x" * 1000] * 1000}), tmp_path / "large.parquet")
    for path, message in [
        (tmp_path / "large.parquet", "read into memory"),
        (write_file("large.json", " " * 200_001), "read into memory"),
        (write_file("large.json.gz", gzip.compress(b" " * 200_001)), "read into memory"),
        (write_file("large.csv.gz", gzip.compress(b"id\n" + b"x\n" * 200_001)), "read into memory"),
        (write_file("long.jsonl", [{"id": "x" * 3000}]), "row is longer"),
        (write_file("deep.json", '[{"id":' + "[" * 60 + "]" * 60 + "}]"), "nest deeper"),
        (write_file("wide.json", json.dumps([dict.fromkeys(range(10_001), 0)])), "10000 columns"),
    ]:
        with pytest.raises(InputError, match=message):
            read_items(path)


def test_a_line_break_in_a_column_name_is_a_line_feed(write_file):
    assert read_items(write_file("i.csv", '"a\r\nb"\r\n1\r\n')).to_pydict() == {"a\nb": ["1"]}
