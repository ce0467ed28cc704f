import json

import pytest

from prereg.readers import Dialect, open_rows
from tests.support.studies import get_shared_path


@pytest.fixture
def write_file(tmp_path):
    """Write bytes, text, an object as JSON, or a list of objects as JSON Lines."""

    def write_content(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        elif isinstance(content, dict):
            content = json.dumps(content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def read_results():
    """Read a source into (text, ..., number) tuples. The last of `columns` is the measure."""

    def read_tuples(source, *columns, allow_missing=False, **options):
        *labels, measure = columns = columns or ("item", "score")
        rows = open_rows(source, Dialect(**options), expected_columns=columns)
        return [
            row
            for batch in rows.iter_batches(columns)
            for row in zip(
                *(batch.get_texts(label).to_pylist() for label in labels),
                batch.get_numbers(measure, allow_missing=allow_missing).tolist(),
                strict=True,
            )
        ]

    return read_tuples


@pytest.fixture
def read_first_row():
    """Return the first row of a file, as Python values by column."""

    def read_values(path):
        rows = open_rows(path)
        batch = next(rows.iter_batches(rows.columns))
        return {column: values[0].as_py() for column, values in batch.arrays.items()}

    return read_values


@pytest.fixture
def find_real_log():
    """Return the only public log that matches a pattern, or skip the test without those logs."""

    def find_path(pattern):
        directory, _, remainder = pattern.partition("/")
        (path,) = get_shared_path(directory).glob(remainder)
        return path

    return find_path
