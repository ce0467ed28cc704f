import gzip
import json
import subprocess
import sys

import pandas as pd
import pytest

from harness.errors import InputError
from prereg.readers import Dialect, find_log_files, find_table_files, limits, open_rows

CSV_TEXT = "item,score\n007,1\n7,0\ncafé,0.5\n"
SEMICOLON_TEXT = CSV_TEXT.replace(",", ";")
TSV_TEXT = CSV_TEXT.replace(",", "\t")
EXPECTED = [("007", 1), ("7", 0), ("café", 0.5)]
OBJECTS = [{"item": item, "score": score} for item, score in EXPECTED]
JSON_LINES_TEXT = "".join(json.dumps(row) + "\n" for row in OBJECTS)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("r.csv", CSV_TEXT, {}),
        ("R.CSV", "\ufeff" + CSV_TEXT.replace("\n", "\r\n"), {}),
        ("r.csv", CSV_TEXT.replace("\n", "\r").rstrip(), {}),
        ("r.tsv", TSV_TEXT, {}),
        ("r.txt", TSV_TEXT, {}),
        ("r.txt", CSV_TEXT, {}),
        ("r.csv", TSV_TEXT, {}),
        ("r.csv", SEMICOLON_TEXT, {}),
        ("r.csv", SEMICOLON_TEXT.replace(".", ","), {}),
        ("r.csv", "sep=:\r\n" + CSV_TEXT.replace(",", ":"), {}),
        ("r.csv", CSV_TEXT.replace("item,score", "ITEM,Score"), {}),
        ("r.csv", "Results, by item\n\nExported,today\n" + CSV_TEXT, {}),
        ("r.csv", "score,\n" + CSV_TEXT, {}),
        ("r.csv", "Results, final\n" + SEMICOLON_TEXT, {}),
        ("r.csv", 'item, note, score\n007, "a, b", 1\n7, c, 0\ncafé, d, 0.5\n', {}),
        ("r.csv", "\n,\n" + CSV_TEXT.replace("\n", "\n\n  \n,,,\n , \n"), {}),
        ("r.csv", " item , score\n 007 , TRUE\n7,False\ncafe\u0301, .5 \n", {}),
        ("r.csv", CSV_TEXT.replace("\n", ",,\n"), {}),
        ("r.csv", '\ufeff"item","a\nb",score\n"007","x\n\ny",1\n7,"""",0\ncafé,,0.5', {}),
        ("r.csv", CSV_TEXT.encode("cp1252"), {"encoding": "cp1252"}),
        ("r.txt", TSV_TEXT.encode("utf-16"), {"encoding": "utf-16", "delimiter": "tab"}),
        ("r.csv", SEMICOLON_TEXT.replace(".", ","), {"delimiter": ";", "decimal": ","}),
        ("r.csv.gz", gzip.compress(CSV_TEXT.encode()), {}),
        ("r.jsonl", JSON_LINES_TEXT, {}),
        ("r.ndjson", JSON_LINES_TEXT, {}),
        ("r.json", JSON_LINES_TEXT, {}),
        ("r.jsonl.GZ", gzip.compress(JSON_LINES_TEXT.encode()), {}),
        ("r.jsonl", JSON_LINES_TEXT.replace("item", "Item"), {}),
        ("r.jsonl", json.dumps(OBJECTS), {}),
        ("r.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, OBJECTS)), {}),
        ("r.jsonl", [{"item": "007", "score": True}, {"item": 7.0, "score": "0"}, OBJECTS[2]], {}),
        ("r.json", "\ufeff" + json.dumps(OBJECTS, indent=2), {}),
        ("r.json.gz", gzip.compress(json.dumps(OBJECTS).encode()), {}),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_file_variants_give_the_same_rows(write_file, read_results, name, content, options):
    assert read_results(write_file(name, content), **options) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.csv", CSV_TEXT.encode("cp1252"), "--encoding"),
        ("r.csv", (CSV_TEXT[:11] + "a,1\n" * 9000 + "é,1").encode("cp1252"), "--encoding"),
        ("r.csv", CSV_TEXT.encode("utf-16"), "--encoding"),
        ("r.csv", CSV_TEXT[:17].encode("utf-16-le"), "--encoding"),
        ("r.csv", "item,score,score \na,1,0\n", '2 columns named "score"'),
        ("r.csv", "item,Score,SCORE\na,1,0\n", 'no column "score"'),
        ("r.csv", "item,score\na,1\n\nb\n", "row 4: 1 cells, .* but the header has 2"),
        ("r.csv", "item,score\na,0,5\n", "row 2: 3 cells"),
        ("r.csv", "item;score\na;1,234\n", 'row 2: "score" is "1,234".*--decimal'),
        ("r.csv", "item;score;pair\na;1,234;1,2\n", '"score" is "1,234"'),
        ("r.csv", "item;score\na;0,5\nb;0.5\n", 'row 2: "score" is "0,5"'),
        ("r.csv", 'item,score\n \n"a\nb",1\n\nc,\n', 'r.csv, row 5: "score" is empty'),
        ("r.csv", "Title\n\nitem,score\na,x\n", 'r.csv, row 4: "score" is "x"'),
        ("r.csv", "item,score,note\n,,lost\n", 'row 2: "score" is empty'),
        ("r.csv", "item,scores\na,1\n", 'columns are "item", "scores". The nearest is "scores"'),
        ("r.csv", 'item,score,note\na,1,"open\nb,0,lost\n', "row 2: a quoted cell"),
        ("r.csv", 'item,score\na,"1"5\n', "row 2: a quoted cell"),
        ("r.csv", "", "is empty"),
        ("r.csv.gz", CSV_TEXT, "cannot be read"),
        ("r.csv.gz", gzip.compress(CSV_TEXT.encode())[:-9], "cannot be read"),
        ("r.jsonl", "\n", "is empty"),
        ("r.jsonl", '{"item": 1, "score": 1}\n\n{"item": 2}\n', 'line 3: "score" is empty'),
        ("r.jsonl", '{"item": 1, "score": 1}\n{"item": 2, "score": NaN}', 'line 2: "score" is nan'),
        ("r.jsonl", '{"item": 1, "score": 1}\n{"item": 2, "sc', "line 2 is not valid JSON"),
        ("r.jsonl", '{"item": 1, "score": 1, "score": 0}', '"score" is given twice'),
        ("r.jsonl", '{"item": 1, "score": [1]}', '"score" holds lists'),
        ("r.jsonl", '{"item": [1], "score": 1}', '"item" holds lists'),
        ("r.jsonl", '{"item": 1, "score": 1}\n[1, 2]', "line 2 is not an object"),
        ("r.jsonl", "[" * 100_000, "nest deeper"),
        ("r.parquet", CSV_TEXT, "cannot be read"),
        ("r.xls", "PK", "Save it as one of: .csv"),
        ("r.xlsx.gz", "PK", "Save it as one of: .csv"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_errors_name_the_cause(write_file, read_results, name, content, message):
    with pytest.raises(InputError, match=message):
        read_results(write_file(name, content))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet", "eval", "xlsx"])
def test_a_missing_file_is_reported_under_the_given_name(tmp_path, suffix):
    with pytest.raises(InputError, match="my file cannot be read"):
        open_rows(tmp_path / f"missing.{suffix}", name="my file")


@pytest.mark.parametrize("options", [{"encoding": "hex"}, {"delimiter": "ab"}, {"decimal": ";"}])
def test_an_invalid_option_is_refused(options):
    with pytest.raises(InputError, match="is not a"):
        Dialect(**options)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("r.csv", "item,score\n", "{0},{0}\n"), ("r.jsonl", "\n", '{{"item":{0},"score":{0}}}\n')],
)
@pytest.mark.parametrize("blank_line", ["\n", " \n"])
def test_row_numbers_continue_across_blocks(write_file, monkeypatch, name, header, row, blank_line):
    monkeypatch.setattr(limits, "ROW_BYTES", 100)
    numbers = [number for number in range(2, 200) if number % 23 > 1]
    lines = [row.format(number) if number in numbers else blank_line for number in range(2, 200)]
    batches = list(open_rows(write_file(name, header + "".join(lines))).iter_batches(["score"]))
    locations = [batch.locate(index) for batch in batches for index in range(len(batch))]
    assert len(batches) > 5
    assert [value for batch in batches for value in batch.get_numbers("score")] == numbers
    assert [int(location.split()[-1]) for location in locations] == numbers


@pytest.mark.parametrize("ids", [["2020-01-01", "2020-01-01T00:00:00"], [2**53 + 1, 5], [2**70, 5]])
def test_json_ids_are_not_rewritten(write_file, read_results, ids):
    path = write_file("r.jsonl", [{"item": item, "score": 1} for item in ids])
    assert read_results(path) == [(str(item), 1) for item in ids]


def test_parquet_and_data_frames(tmp_path, read_results):
    frame = pd.DataFrame(OBJECTS).astype({"item": "category"})
    frame.to_parquet(tmp_path / "r.parquet", row_group_size=2)
    mixed_frame = pd.DataFrame({"item": ["007", 7, "café"], "score": [True, 0, "0.5"]})
    assert read_results(tmp_path / "r.parquet") == EXPECTED
    assert read_results(frame) == read_results(frame.set_index("item")) == EXPECTED
    assert read_results(mixed_frame) == EXPECTED
    assert read_results(pd.concat([pd.DataFrame(OBJECTS)] * 2)) == EXPECTED * 2


def test_a_data_frame_row_is_identified_by_its_label(read_results):
    frame = pd.DataFrame({"item": [1, 2], "score": [True, pd.NA]}, index=[10, 20])
    with pytest.raises(InputError, match='the data frame, row 20: "score" is empty'):
        read_results(frame)


def test_directory_search_separates_logs_from_tables(write_file, tmp_path):
    sample = [{"doc_id": 0, "resps": [], "filtered_resps": []}]
    logs = [write_file("a/deep/samples.jsonl", sample), write_file("b.eval", "")]
    tables = [
        write_file("broken.json", "{"),
        write_file("results.json", {"results": {}, "configs": {}, "versions": {}}),
        write_file("scores.csv.gz", b""),
    ]
    write_file(".cache/samples.jsonl", sample)
    write_file("notes.md", "")
    assert find_log_files(tmp_path) == logs
    assert find_table_files(tmp_path) == [logs[0], *tables]


def test_importing_the_readers_loads_no_large_library():
    script = "import sys, prereg.readers; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "numba", "pandas", "python_calamine"}.intersection(modules)
