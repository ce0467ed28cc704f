import sys
from types import SimpleNamespace

import pyarrow as pa
from pyarrow import parquet

from ledgers.tables import read_table, serialize_table


def test_the_parquet_reader_holds_no_reference_to_the_file_content(monkeypatch):
    """An Arrow thread that releases a Python object during shutdown hangs the process."""
    table, reference_counts = pa.table({"score": [1.0, 2.0]}), []
    content, read_file = serialize_table(table), parquet.ParquetFile.read

    def count_references(file, columns):
        reference_counts.append(sys.getrefcount(content))
        return read_file(file, columns)

    monkeypatch.setattr(parquet.ParquetFile, "read", count_references)
    record = SimpleNamespace(read=lambda name: content)
    expected_count = sys.getrefcount(content)
    assert read_table(record, "part.parquet") == table
    assert reference_counts == [expected_count]
