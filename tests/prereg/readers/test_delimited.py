import csv
import io
import subprocess
import sys
from unittest import mock

import pyarrow.csv
import pyarrow.json
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from harness.errors import InputError
from ledgers.arrow_buffers import copy_to_arrow
from prereg.readers import delimited, limits, open_rows
from prereg.readers.delimited_layout import DelimitedLayout

LAYOUT = DelimitedLayout(",", ".", ("a", "b"))
INDICES = {"a": 0, "b": 1}


def read_cells(path, expected_columns=()):
    rows = open_rows(path, expected_columns=expected_columns)
    return [
        list(cells)
        for batch in rows.iter_batches(rows.columns)
        for cells in zip(*(values.to_pylist() for values in batch.arrays.values()), strict=True)
    ]


@settings(
    deadline=None, max_examples=200, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(
        st.sampled_from([*'x,"\n\r é', '"",', ',"x"\n', "x,x\n", "\r\n"]), min_size=1, max_size=8
    )
)
def test_arrow_agrees_with_the_csv_module_on_every_block_that_it_accepts(tokens):
    block = "".join(tokens)
    with mock.patch.object(delimited, "_QUOTE_SCAN_BYTES", 3):
        parsed = delimited._parse_with_arrow(block, LAYOUT, INDICES)
    assume(parsed is not None)
    arrays, is_used = parsed
    expected = list(csv.reader(io.StringIO(block, newline=""), strict=True))
    assert is_used.tolist() == [bool("".join(cells).strip()) for cells in expected]
    actual = zip(*(values.fill_null("").to_pylist() for values in arrays.values()), strict=True)
    assert [list(cells) for cells in actual] == [
        cells for cells in expected if "".join(cells).strip()
    ]


@pytest.mark.parametrize("block", ["x,y\n", '"x,1","y""\n"\r\n\n"",z'])
def test_arrow_accepts_regular_blocks(block, monkeypatch):
    monkeypatch.setattr(delimited, "_QUOTE_SCAN_BYTES", 3)
    assert delimited._parse_with_arrow(block, LAYOUT, INDICES) is not None


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_multiline_cells_survive_block_boundaries(write_file, monkeypatch, suffix):
    monkeypatch.setattr(limits, "ROW_BYTES", 64)
    rows = [[str(index), "a\r\n" * (index // 20) + 'b"', "1"] for index in range(100)]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=",\t"[suffix == "tsv"]).writerows([["id", "text", "n"], *rows])
    assert read_cells(write_file(f"r.{suffix}", buffer.getvalue())) == rows


@pytest.mark.parametrize(
    "texts",
    [
        {3: '"To be or not', 7: 'about 12"'},
        {3: '"never closed'},
        {9: '"on the last line'},
        {3: '"Quoted" and more', 5: '"whole"'},
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_stray_quotes_in_a_tsv_are_text(write_file, texts, newline):
    rows = [[str(index), texts.get(index, "yes"), "1"] for index in range(10)]
    content = "".join("\t".join(cells) + newline for cells in [["id", "text", "n"], *rows])
    assert read_cells(write_file("r.tsv", content), ["id"]) == rows


def test_stray_quotes_around_a_short_row_are_refused(write_file):
    content = 'id\ttext\tn\n1\t"open\t1\n2\tx\t1\n3\t1\n4\tclosed"\t1\n'
    with pytest.raises(InputError, match="row 4: 2 cells"):
        read_cells(write_file("r.tsv", content), ["id"])


@pytest.mark.parametrize(
    "prefix", ["", "Results\n", "Results,,\n\n", "Exported,today,\nBy,script,\n", "sep=,\n"]
)
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_the_header_is_found_without_a_plan(write_file, prefix, delimiter):
    content = prefix + "id,model,score\nq1,a,1\nq2,a,\nq3,a,0\n"
    path = write_file("r.csv", content.replace(",", delimiter))
    assert open_rows(path).columns == ("id", "model", "score")


def test_an_unnamed_index_column_is_no_title(write_file):
    assert read_cells(write_file("r.csv", ",text\n0,a\n1,b\n")) == [["a"], ["b"]]


def test_a_long_row_is_refused(write_file, monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 1000)
    with pytest.raises(InputError, match="row is longer"):
        read_cells(write_file("r.csv", "item,score\n" + "x" * 3000 + ",1\n"))


def test_long_cells_leave_the_csv_modules_limit_unchanged(write_file):
    limit = csv.field_size_limit()
    text = "x" * (limit + 1)
    assert read_cells(write_file("r.csv", f"id,text\n \n1,{text}\n"), ["id"]) == [["1", text]]
    assert csv.field_size_limit() == limit


def test_arrows_input_holds_no_python_object():
    data = b"a,b\n" * 100
    reference_count = sys.getrefcount(data)
    reader = copy_to_arrow(data)
    assert sys.getrefcount(data) == reference_count
    assert reader.read() == data


def test_arrows_parsers_get_no_python_callback_or_buffer(write_file, read_results, monkeypatch):
    calls = []

    def wrap_parser(parse):
        def record_call(source, read_options, parse_options, *arguments):
            # A buffer that wraps a bytes object is immutable.
            is_arrow_owned = source.read_buffer(1).parent.is_mutable
            source.seek(0)
            calls.append((is_arrow_owned, getattr(parse_options, "invalid_row_handler", None)))
            return parse(source, read_options, parse_options, *arguments)

        return record_call

    monkeypatch.setattr(pyarrow.csv, "read_csv", wrap_parser(pyarrow.csv.read_csv))
    monkeypatch.setattr(pyarrow.json, "read_json", wrap_parser(pyarrow.json.read_json))
    read_results(write_file("r.csv", "item,score\na,1\n"))
    read_results(write_file("r.jsonl", [{"item": "a", "score": 1}]))
    assert calls == [(True, None)] * 2


def test_python_exits_after_reading_stops_early(write_file):
    script = (
        "import sys, pathlib, prereg.readers as r; r.limits.ROW_BYTES = 1 << 16;"
        "rows = r.open_rows(pathlib.Path(sys.argv[1]), r.Dialect('cp1252'));"
        "batches = rows.iter_batches(['score']); next(batches)"
    )
    path = write_file("r.csv", b"item,score\n" + b"\xe9,1\n" * 1_000_000)
    assert subprocess.run([sys.executable, "-c", script, path], timeout=60).returncode == 0
