import pytest

from harness.errors import InputError
from prereg.readers import open_rows, unpivot_rows

FACTORS = {"seed": [1, 2], "model": ["base", "base-7b"]}


def read_rows(path, measures):
    rows = unpivot_rows(open_rows(path), FACTORS, measures)
    return [
        row
        for batch in rows.iter_batches(["id", "model", *measures])
        for row in zip(
            batch.get_texts("id").to_pylist(),
            batch.get_texts("model").to_pylist(),
            *(batch.get_numbers(measure).tolist() for measure in measures),
            strict=True,
        )
    ]


@pytest.mark.parametrize("pattern", ["{}", "acc_{}", "{}.acc", "Acc ({})", "{} acc"])
def test_one_column_for_each_level(write_file, pattern):
    header = f"id,{pattern.format('base-7b')},{pattern.format('Base')}"
    assert read_rows(write_file("r.csv", f"{header}\nq1,1,0\nq2,1,0.5\n"), ["acc"]) == [
        ("q1", "base", 0),
        ("q2", "base", 0.5),
        ("q1", "base-7b", 1),
        ("q2", "base-7b", 1),
    ]


def test_several_measures_need_their_names(write_file):
    path = write_file("r.csv", "id,base,base_acc,base_loss\nq1,answer,1,2\n")
    assert read_rows(path, ["acc", "loss"]) == [("q1", "base", 1, 2)]
    assert read_rows(path, ["acc"]) == [("q1", "base", 1)]


def test_a_long_table_is_unchanged(write_file):
    path = write_file("r.csv", "id,model,acc,base\nq1,base-7b,1,0\n")
    assert read_rows(path, ["acc"]) == [("q1", "base-7b", 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,acc_base,base_acc\nq1,1,0\n", 'both "acc_base" and "base_acc"'),
        ("id,base,base-7b\nq1,1,\n", 'row 2, model=base-7b: "acc" is empty'),
    ],
)
def test_errors_name_the_column(write_file, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(write_file("r.csv", content), ["acc"])
