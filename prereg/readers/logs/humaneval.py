"""The `*_results.jsonl` file of human-eval. It names no model and no start, so it is a table."""

from collections import Counter
from dataclasses import replace

from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import JsonObject, wrap_objects
from prereg.readers.rows import RowSource, build_locator

_KEYS = {"task_id", "completion", "result", "passed"}


def matches_file(file: InputFile) -> bool:
    """Return whether `file` has human-eval's fields, and no `sample` field of its own."""
    return file.first_object.keys() >= _KEYS and "sample" not in file.first_object


def read_rows(file: InputFile) -> RowSource:
    """Return one row for each line, with the column `sample`: its index among its task's lines."""
    rows: dict[int, JsonObject] = {}
    sample_counts: Counter[str] = Counter()
    for line_number, row in file.iter_objects():
        rows[line_number] = {
            "task_id": row["task_id"],
            "sample": sample_counts[row["task_id"]],
        } | row
        sample_counts[row["task_id"]] += 1
    locate = build_locator(f"{file.name}, line", list(rows))
    source = replace(wrap_objects(list(rows.values()), file.name, locate), measures=("passed",))
    # A field that the user added, such as `model`, can be the id or distinguish a task's lines.
    if file.first_object.keys() != _KEYS:
        return source
    return replace(source, id_column="task_id", implicit_factors=("sample",))
