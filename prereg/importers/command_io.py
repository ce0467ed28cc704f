"""The inputs of one invocation of a command, and the results in its output directory."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from harness.errors import InputError
from harness.spec.items import Table
from harness.spec.layout import Indices, Level
from ledgers.journal import ImportSource
from prereg import readers
from prereg.importers.grid import GridImporter
from prereg.importers.results_files import (
    ResultsFile,
    add_results_file,
    list_results_files,
    open_results_file,
)
from prereg.readers.logs.validation import UNKNOWN_START
from prereg.study.command_arguments import SUBTASK
from prereg.study.locks import Command, DataFile


@dataclass
class CommandOutput:
    """What one invocation wrote.

    Attributes:
        sources: The files whose rows were imported.
        problems: Why other rows may be missing, such as an unreadable or unfinished file.
        skipped: Why each other file is not a results file.
        notes: The readers' notes on the run's measures.
    """

    sources: list[ImportSource] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def write_item_files(
    directory: Path, table: Table, file: DataFile, item_indices: Indices
) -> dict[str, str]:
    """Write the items `item_indices` of `table` into `directory`, for the command to read.

    Returns the value of each placeholder that names items.
    """
    items = table.columns.take(item_indices)
    if Path(file.name).suffix.lower() == ".csv" and not file.sources:
        items_path = directory / "items.csv"
        csv.write_csv(items, str(items_path))
    else:
        items_path = directory / "items.jsonl"
        lines = (json.dumps(item, default=str) + "\n" for item in items.to_pylist())
        items_path.write_text("".join(lines), encoding="utf-8")
    id_columns = [name for name in file.id if name != SUBTASK]
    has_id_column = len(id_columns) == 1 and not file.sources
    ids = readers.to_texts(items[id_columns[0]] if has_id_column else table.ids.take(item_indices))
    values = {"items": str(items_path), "item_ids": ",".join(ids.unique().to_pylist())}
    if SUBTASK in items.column_names:
        ids_by_task = _group_ids(readers.to_texts(items[SUBTASK]), ids)
        ids_path = directory / "item_ids_by_task.json"
        ids_path.write_text(json.dumps(ids_by_task), encoding="utf-8")
        values |= {"item_tasks": ",".join(ids_by_task), "item_ids_by_task": str(ids_path)}
    return values


def read_output_directory(
    importer: GridImporter,
    command: Command,
    directory: Path,
    levels: Mapping[str, Level],
    has_seen_results: bool,
) -> CommandOutput:
    """Add to `importer` the results below `directory`, which `command` wrote for `levels`.

    A JSON or text file that is no table, and a table with no id or with none of the measures, are
    skipped, since a program may also save its configuration or a summary.

    Raises:
        InputError: A file's metadata, items or levels contradict the lock, or a row is repeated.
    """
    output, measures = CommandOutput(), importer.stage.measures
    if importer.is_pilot:
        # Every file is checked first, so that no other error can hide a held-out result.
        for _, rows in _iter_results_files(importer, command, directory, levels, CommandOutput()):
            importer.check_pilot_items(rows)
    for file, rows in _iter_results_files(importer, command, directory, levels, output):
        source = add_results_file(importer, file, rows, has_seen_results)
        # The journal has the start. A log's own start still exposes an old log that was copied.
        if UNKNOWN_START in source.predating_reasons:
            reasons = tuple(text for text in source.predating_reasons if text != UNKNOWN_START)
            source = replace(source, began=None, predating_reasons=reasons)
        output.sources.append(source)
        output.notes += [rows.notes[measure] for measure in measures if measure in rows.notes]
    output.problems += importer.value_errors
    return output


def detach_partial_rows(directory: Path, command: Command) -> None:
    """Move the unfinished last row of each text file below `directory` to a hidden file.

    A line of JSON is unfinished if it does not parse. A delimited row may end within a number, so
    it is unfinished if it has no line ending, or if it ends within a quoted cell.
    """
    for path in readers.find_table_files(directory):
        is_json = path.suffix.lower() in (".jsonl", ".ndjson")
        if not (is_json or path.suffix.lower() in (".csv", ".tsv", ".txt")):
            continue
        content = path.read_bytes()
        line, size = content.rpartition(b"\n")[2], len(content)
        if line.strip(b"\0\r ") and not (is_json and _is_json(line)):
            size -= len(line)
            _detach_tail(path, content, size)
        if not is_json and (line_count := readers.count_open_lines(path, _get_dialect(command))):
            lines = content[:size].splitlines(keepends=True)
            _detach_tail(path, content, size - sum(map(len, lines[-line_count:])))


def _detach_tail(path: Path, content: bytes, size: int) -> None:
    """Truncate `path`, which held `content`, to `size` bytes, and save the rest beside it."""
    path.with_name(f".{path.name}.partial-row").write_bytes(content[size:])
    os.truncate(path, size)


def _get_dialect(command: Command) -> readers.Dialect:
    return readers.Dialect(command.encoding, command.delimiter, command.decimal, command.rows_at)


def _iter_results_files(
    importer: GridImporter,
    command: Command,
    directory: Path,
    levels: Mapping[str, Level],
    output: CommandOutput,
) -> Iterator[tuple[ResultsFile, readers.RowSource]]:
    """Yield each results file below `directory`, opened. Add to `output` why any other is not."""
    dialect, measures = _get_dialect(command), importer.stage.measures
    for file in list_results_files(directory, levels):
        try:
            rows = _open_output_file(importer, file, dialect, output.problems)
        except InputError as error:
            is_document = not file.is_log and str(file.name).lower().endswith((".json", ".txt"))
            (output.skipped if is_document else output.problems).append(str(error))
            continue
        absent = [name for name in importer.get_id_columns(rows) if name not in rows.columns]
        if set(measures).isdisjoint(rows.columns):
            absent = [measures[0]]
        if absent and not file.is_log:
            output.skipped.append(str(rows.create_missing_column_error(absent[0])))
        else:
            yield file, rows


def _open_output_file(
    importer: GridImporter, file: ResultsFile, dialect: readers.Dialect, problems: list[str]
) -> readers.RowSource:
    """Open `file`. For an unfinished log, return its rows and add the cause to `problems`."""
    try:
        return open_results_file(importer, file, dialect)
    except InputError as error:
        rows = open_results_file(importer, file, dialect, allow_incomplete=True)
        problems.append(str(error))
        return rows


def _group_ids(subtasks: pa.StringArray, ids: pa.StringArray) -> dict[str, list[int] | list[str]]:
    """Group `ids` by subtask. lm-eval's `--samples` mislabels its rows unless they are sorted."""
    groups: dict[str, list[str]] = {}
    for subtask, item_id in zip(subtasks.to_pylist(), ids.to_pylist(), strict=True):
        groups.setdefault(str(subtask), []).append(item_id)
    return {
        subtask: sorted(map(int, texts)) if all(map(_is_integer, texts)) else texts
        for subtask, texts in groups.items()
    }


def _is_integer(text: str) -> bool:
    return text.isascii() and text.isdecimal() and str(int(text)) == text


def _is_json(line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(line)
        return True
    return False
