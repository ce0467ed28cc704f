"""The registries of log and table formats, and the functions that select among them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

lazy import pandas as pd

from harness.errors import InputError
from prereg.readers.column_names import add_nested_columns, bind_columns
from prereg.readers.delimited import read_delimited
from prereg.readers.delimited_layout import DEFAULT_DELIMITERS
from prereg.readers.dialect import Dialect, translate_read_errors
from prereg.readers.input_file import JSON_SUFFIXES, InputFile
from prereg.readers.json_documents import read_json_document
from prereg.readers.jsonlines import stream_json_lines
from prereg.readers.logs import (
    evalplus,
    every_eval_ever,
    helm,
    humaneval,
    inspect_ai,
    lighteval,
    lm_eval,
    promptfoo,
    swe_bench,
)
from prereg.readers.logs.summaries import get_summary_advice
from prereg.readers.logs.validation import UNKNOWN_START, add_value_columns, translate_log_errors
from prereg.readers.parquet_pandas import read_frame, read_parquet
from prereg.readers.rows import TABLE_KIND, RowSource
from prereg.readers.workbooks import read_workbook


class LogFormat(Protocol):
    """A module of `prereg.readers.logs`."""

    def matches_file(self, file: InputFile) -> bool:
        """Return whether `file` holds this tool's per-item results."""

    def read_rows(self, file: InputFile) -> RowSource:
        """Read and validate `file`."""


LOG_FORMATS: dict[str, LogFormat] = {
    "lm-eval": lm_eval,
    "Inspect": inspect_ai,
    "HELM": helm,
    "promptfoo": promptfoo,
    "lighteval": lighteval,
    "Every Eval Ever": every_eval_ever,
    "EvalPlus": evalplus,
    "HumanEval": humaneval,
    "SWE-bench": swe_bench,
}


def _read_json(file: InputFile) -> RowSource:
    return stream_json_lines(file) if file.is_json_lines else read_json_document(file)


_TEXT_READERS: dict[str, Callable[[InputFile], RowSource]] = {
    **dict.fromkeys(DEFAULT_DELIMITERS, read_delimited),
    **dict.fromkeys(JSON_SUFFIXES, _read_json),
}
_BINARY_READERS: dict[str, Callable[[InputFile], RowSource]] = {
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}


def open_rows(
    source: Path | pd.DataFrame,
    dialect: Dialect | None = None,
    name: str | None = None,
    expected_columns: Sequence[str] = (),
    *,
    allow_incomplete: bool = False,
) -> RowSource:
    """Open a results file, a log or a data frame.

    Args:
        dialect: The file's options. With `rows_at`, a JSON log is read as plain JSON.
        name: The source's name in messages.
        expected_columns: The plan's column names. They select the header row, the delimiter and
            the sheet, and each becomes a column if the file has it in another letter case or as
            a dotted path. Without them, each nested field of a table becomes a column.
        allow_incomplete: Whether an unfinished lm-eval or Inspect log yields the rows that it has.

    Raises:
        InputError: The file is unreadable or malformed, or is an incomplete log or a summary.
    """
    if not isinstance(source, Path):
        return bind_columns(read_frame(source, name or "the data frame"), expected_columns)
    name, dialect = name or source.name, dialect or Dialect()
    file = InputFile(source, name, dialect, tuple(expected_columns), allow_incomplete)
    with translate_read_errors(file.name):
        tool = None if file.dialect.rows_at else _find_tool(file)
        rows = _read_log(file, tool) if tool else _read_table(file)
        return bind_columns(rows, expected_columns)


def get_table_reader(file: InputFile) -> Callable[[InputFile], RowSource]:
    """Return the reader for the suffix of `file`.

    Raises:
        InputError: The suffix is not supported.
    """
    reader = _find_table_reader(file)
    if reader is None:
        raise InputError(
            f"{file.name} has an unsupported suffix. Save it as one of: {', '.join(_TEXT_READERS)}"
            f" (each optionally with .gz), {', '.join(_BINARY_READERS)}."
        )
    return reader


def find_log_files(directory: Path) -> list[Path]:
    """Return each file below `directory` that holds a tool's per-item results, in sorted order.

    Summaries, hidden files and files that cannot be parsed are omitted.
    """
    paths = []
    for file in _iter_files(directory):
        with suppress(InputError), translate_read_errors(file.name):
            if _find_tool(file):
                paths.append(file.path)
    return paths


def find_table_files(directory: Path) -> list[Path]:
    """Return each non-hidden file below `directory` that has a table's suffix, in sorted order."""
    return [file.path for file in _iter_files(directory) if _find_table_reader(file)]


def _iter_files(directory: Path) -> Iterator[InputFile]:
    paths = [
        path
        for path in sorted(directory.rglob("*"))
        if path.is_file() and not _is_hidden(path.relative_to(directory))
    ]
    # A link such as latest.csv would repeat the rows of a file that is listed under its own name.
    targets = {(path.resolve(), path.suffix) for path in paths if not path.is_symlink()}
    for path in paths:
        if not (path.is_symlink() and (path.resolve(), path.suffix) in targets):
            yield InputFile(path, path.name)


def _is_hidden(path: Path) -> bool:
    # lm-eval names the directory of the model ./base ".__base", and of ../base "..__base".
    return path.name.startswith(".") or any(
        part.startswith(".") and not part.startswith((".__", "..__")) for part in path.parent.parts
    )


def _find_tool(file: InputFile) -> str | None:
    return next((tool for tool, module in LOG_FORMATS.items() if module.matches_file(file)), None)


def _find_table_reader(file: InputFile) -> Callable[[InputFile], RowSource] | None:
    readers = _TEXT_READERS if file.is_compressed else _TEXT_READERS | _BINARY_READERS
    return readers.get(file.suffix)


def _read_log(file: InputFile, tool: str) -> RowSource:
    with translate_log_errors(tool, file.name):
        rows = add_value_columns(LOG_FORMATS[tool].read_rows(file), file.expected_columns)
    if rows.kind != TABLE_KIND and rows.began is None:
        reasons = dict.fromkeys((UNKNOWN_START, *rows.predating_reasons))
        return replace(rows, predating_reasons=tuple(reasons))
    return rows


def _read_table(file: InputFile) -> RowSource:
    read_table = get_table_reader(file)
    if not file.dialect.rows_at and (advice := get_summary_advice(file)):
        raise InputError(f"{file.name} is a summary, which has no score for each item. {advice}")
    rows = read_table(file)
    can_nest = file.suffix in (*JSON_SUFFIXES, ".parquet")
    return add_nested_columns(rows) if can_nest and not file.expected_columns else rows
