"""`rows` and `export_rows`: the verified ledgers as a data frame or a file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet
lazy import pandas as pd

from harness.errors import InputError, suggest_name
from harness.spec.layout import StageLayout
from ledgers.attempts import Attempt
from ledgers.paths import get_part_path
from ledgers.tables import read_table
from prereg.analysis.verdict import VerdictBuilder
from prereg.api.pack import is_inside_record
from prereg.study.history import History, StrPath

_INTERNAL_COLUMNS = ("row", "requests", "prompt_sha256")
# A spreadsheet evaluates text that starts like this, unless it is a number.
_FORMULA_START = r"^[=+\-@\t\r]"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


@dataclass(frozen=True)
class ExportResult:
    """The count of `rows` that were written, and the digest of the `record` that has them."""

    rows: int
    record: str


def rows(path: StrPath = ".", stage: str | None = None, *, run: str | None = None) -> pd.DataFrame:
    """Return the items, levels and measures of one stage, with any generated `response`.

    The rows are those of the attempt that the verdict reads.

    Args:
        path: A study directory, a record or an archive.
        stage: The stage's name, by default the run's last stage that has rows.
        run: The run's name, which is optional if only one run has such rows.

    Raises:
        InputError: No run has such rows, or several do and `run` is None.
    """
    history = History.from_path(Path(path))
    attempts = VerdictBuilder(history).select_counted_attempts(history.current.lock)
    candidates = [attempts[name] for name in history.current.order.runs if name in attempts]
    last_stages = {
        a.run: (a, layout) for a, layout in _select_stages(history, candidates, run, stage)
    }
    if len(last_stages) > 1:
        raise InputError(
            f"The runs {', '.join(last_stages)} all have such rows. Name one with `run`, or write "
            "them all with `export_rows`."
        )
    ((attempt, layout),) = last_stages.values()
    frame: pd.DataFrame = _read_stage(history, attempt, layout).to_pandas()
    return frame


def export_rows(
    path: StrPath,
    output: StrPath | BinaryIO,
    *,
    run: str | None = None,
    stage: str | None = None,
) -> ExportResult:
    """Write every row of every attempt, with its run, attempt, cluster and item attributes.

    The column `counted` is true for the rows that the verdict reads, and false for those of
    pilots and other attempts.

    Args:
        path: A study directory, a record or an archive.
        output: A new .csv or .parquet file, or a binary stream that receives CSV.
        run: The only run to write.
        stage: The only stage to write.

    Raises:
        InputError: There are no such rows, or `output` exists or has another suffix.
    """
    history = History.from_path(Path(path))
    target = Path(output) if not hasattr(output, "write") else None
    if target and target.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"{target} must end in .csv or .parquet. Change --output.")
    if target and (target.exists() or is_inside_record(history, target)):
        raise InputError(f"{target} exists already, or is inside the record. Change --output.")
    counted = (
        VerdictBuilder(history).select_counted_attempts(history.current.lock)
        if history.locks
        else {}
    )
    table = _concatenate(
        [
            _build_export(history, attempt, layout, counted.get(attempt.run) is attempt)
            for attempt, layout in _select_stages(history, history.record.attempts, run, stage)
        ]
    )
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
    if target and target.suffix.lower() == ".parquet":
        parquet.write_table(table, str(target), compression="zstd")
    else:
        csv.write_csv(_to_inert_text(table), str(target) if target else output)
    return ExportResult(len(table), history.record.head or "")


def _select_stages(
    history: History, attempts: list[Attempt], run: str | None, stage: str | None
) -> list[tuple[Attempt, StageLayout]]:
    """Return the stages of `attempts` that have rows, and that `run` and `stage` select."""
    stages = [
        (attempt, layout)
        for attempt in attempts
        for layout in history.get_run(attempt).stages
        if attempt.list_parts(layout.name)
    ]
    selected = [(a, s) for a, s in stages if run in (None, a.run) and stage in (None, s.name)]
    if not selected:
        known = dict.fromkeys(f"{attempt.run}: {layout.name}" for attempt, layout in stages)
        advice = suggest_name(f"{run}: {stage}", known) if known else "Run or import one first."
        raise InputError(f"The record has no rows of that run and stage. {advice}")
    return selected


def _read_stage(history: History, attempt: Attempt, layout: StageLayout) -> pa.Table:
    """Return the rows of `layout`, with text labels decoded and any response."""
    results = history.get_results(attempt)
    parts = results.list_parts(layout)
    table = pa.concat_tables(map(results.read_instances, parts))
    for measure, labels in history.get_run(attempt).labels.items():
        texts = pa.array(labels).take(table[measure].cast("int64"))
        table = table.set_column(table.column_names.index(measure), measure, texts)
    if attempt.imported:
        return table
    names = (get_part_path(attempt.directory, span, "tokens") for span in parts)
    texts = pa.concat_tables(
        read_table(results.record, name, ["row", "text"]).drop_null() for name in names
    )
    if len(texts):
        first_indices = pc.index_in(table["row"], texts["row"].cast(table["row"].type))
        table = table.append_column("response", texts["text"].cast("string").take(first_indices))
    return table.drop_columns(list(_INTERNAL_COLUMNS))


def _build_export(
    history: History, attempt: Attempt, layout: StageLayout, is_counted: bool
) -> pa.Table:
    table = _read_stage(history, attempt, layout)
    items = history.get_results(attempt).design.tables[layout.over]
    labels = {
        "run": attempt.run,
        "attempt": attempt.number_in_run,
        "pilot": history.is_pilot(attempt),
        "counted": is_counted,
        "stage": layout.name,
    }
    columns = {name: pa.repeat(value, len(table)) for name, value in labels.items()}
    ids = table["item"].cast("string")
    item_indices = pc.index_in(ids, items.ids)
    columns |= {"item": ids, "cluster": items.clusters.take(item_indices)}
    for prefix, source in (("results", table), ("item", items.columns.take(item_indices))):
        for name in source.column_names:
            if not (name in ("item", "cluster") and _has_same_text(source[name], columns[name])):
                columns[f"{prefix}.{name}" if name in columns else name] = source[name]
    return pa.table(columns)


def _has_same_text(first: pa.ChunkedArray, second: pa.Array | pa.ChunkedArray) -> bool:
    return bool(pc.all(pc.equal(_to_text(first), second)).as_py())


def _concatenate(tables: list[pa.Table]) -> pa.Table:
    """Concatenate `tables`. A column that has different types in them becomes text."""
    types: dict[str, set[pa.DataType]] = {}
    for field in (field for table in tables for field in table.schema):
        types.setdefault(field.name, set()).add(field.type)

    def iter_columns(table: pa.Table) -> Iterator[pa.ChunkedArray]:
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_kept = len(types[name]) == 1 and not pa.types.is_dictionary(column.type)
            yield column if is_kept else _to_text(column)

    converted = (pa.table(list(iter_columns(table)), table.column_names) for table in tables)
    return pa.concat_tables(converted, promote_options="default")


def _to_text(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if not pa.types.is_nested(column.type):
        return column.cast("string")
    values = column.to_pylist()
    texts = (v if v is None else json.dumps(v, ensure_ascii=False, default=str) for v in values)
    return pa.array(list(texts), "string")


def _to_inert_text(table: pa.Table) -> pa.Table:
    """Write lists as JSON, and put an apostrophe before text that a spreadsheet would evaluate."""
    columns = []
    for column in table.columns:
        is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
        columns.append(
            _escape_formulas(_to_text(column))
            if is_text or pa.types.is_nested(column.type)
            else column
        )
    return pa.table(columns, _escape_formulas(pa.array(table.column_names)).to_pylist())


def _escape_formulas(texts: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA_START), pc.match_substring_regex(texts, _NUMBER)
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
