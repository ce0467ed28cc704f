"""Find and open the files of one import, bind each to the plan, and describe it for the journal."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
lazy import pandas as pd

from harness.errors import InputError, suggest_name
from harness.spec.layout import Level
from ledgers.canonical_json import hash_bytes, hash_file
from ledgers.journal import ImportSource
from prereg import readers
from prereg.analysis.columns import find_level_index
from prereg.importers.expectations import format_levels, resolve_levels
from prereg.importers.fingerprints import compute_fingerprints
from prereg.importers.grid import ITEM, GridImporter, select_rows
from prereg.study.command_arguments import SUBTASK
from prereg.study.locks import SubtaskOptions

FILTER = "filter"
MAX_JSON_INTEGER = 2**53 - 1


@dataclass(frozen=True)
class ResultsFile:
    """A file or data frame, its `name` in messages, and the `levels` given for all of its rows."""

    source: Path | pd.DataFrame
    name: str | None
    levels: Mapping[str, Level]
    is_log: bool = False


def list_results_files(directory: Path, levels: Mapping[str, Level]) -> list[ResultsFile]:
    """Return the logs below `directory`, or its tables if it has no log. Each has `levels`."""
    logs = readers.find_log_files(directory)
    return [
        ResultsFile(path, path.relative_to(directory).as_posix(), levels, is_log=bool(logs))
        for path in logs or readers.find_table_files(directory)
    ]


def open_results_file(
    importer: GridImporter,
    file: ResultsFile,
    dialect: readers.Dialect,
    allow_incomplete: bool = False,
) -> readers.RowSource:
    """Open `file` under the column names of the run of `importer`.

    Raises:
        InputError: The file is unreadable, or is an unfinished log without `allow_incomplete`.
    """
    measures = importer.stage.measures
    factors = {k: v for k, v in importer.stage.grid.factors.items() if k not in file.levels}
    columns = [*importer.locked_id_columns, ITEM, *factors, *measures]
    rows = readers.open_rows(
        file.source, dialect, file.name, columns, allow_incomplete=allow_incomplete
    )
    if options := importer.run.subtasks.get(rows.metadata.task or ""):
        rows = apply_subtask_options(rows, options)
    return readers.unpivot_rows(rows, factors, measures)


def add_results_file(
    importer: GridImporter, file: ResultsFile, rows: readers.RowSource, has_seen_results: bool
) -> ImportSource:
    """Add `rows`, the opened `file`, to `importer`, and return the file's journal record.

    Raises:
        InputError: The file's levels, metadata or rows do not match the lock.
    """
    factors, explicit_levels = importer.stage.grid.factors, {}
    for name, level in file.levels.items():
        if name not in factors:
            raise InputError(f'The run has no factor "{name}". {suggest_name(name, factors)}')
        explicit_levels[name] = factors[name][find_level_index(name, factors[name], level)]
    levels = resolve_levels(importer.run, rows, explicit_levels)
    path = file.source if isinstance(file.source, Path) else None
    with ThreadPoolExecutor(1) as pool:
        digest_future = pool.submit(hash_file, path) if path else None
        row_count = importer.add_rows(rows, levels)
    fingerprints: tuple[str, ...] = ()
    if has_seen_results:
        id_columns = importer.get_id_columns(rows)
        fingerprints = compute_fingerprints(rows, id_columns, importer.stage.measures)
    return ImportSource(
        # A directory's name can disclose a path, as lm-eval's name for a local model does.
        name=path.name.encode(errors="backslashreplace").decode() if path else rows.name,
        kind=rows.kind,
        sha256=digest_future.result() if digest_future else None,
        began=rows.began,
        fingerprints=fingerprints,
        predating_reasons=rows.predating_reasons,
        levels=dict(sorted(levels.items())),
        metadata={key: _to_json_scalar(value) for key, value in rows.metadata.to_dict().items()},
        row_count=row_count,
    )


def check_distinct_results(importer: GridImporter, sources: Sequence[ImportSource]) -> None:
    """Refuse one file, or identical results from one model, under two levels.

    Raises:
        InputError: Two of `sources` have different levels, the same model and settings, and the
            same bytes or the same value in every row.
    """
    # Logs that differ in a setting that the plan varies are different evaluations.
    keys = {"model", "revision", *importer.stage.grid.factors}
    keys.update(key for entry in importer.run.expect for key in entry.metadata)
    settings = sorted(keys - {SUBTASK})
    by_digest: dict[tuple[object, ...], ImportSource] = {}
    for source in (source for source in sources if source.sha256):
        first = by_digest.setdefault((source.sha256, *map(source.metadata.get, settings)), source)
        if first.levels != source.levels:
            raise InputError(
                f"{first.name} ({format_levels(first.levels)}) and {source.name} "
                f"({format_levels(source.levels)}) are the same file, byte for byte. Give each "
                "level its own results. If they are equal, put them in one table with a column "
                "for the factor."
            )
    groups = {format_levels(s.levels): s for s in sources if s.levels and "model" in s.metadata}
    by_content: dict[tuple[object, ...], ImportSource] = {}
    for source in groups.values():
        content = (*map(source.metadata.get, settings), *_hash_values(importer, source.levels))
        first = by_content.setdefault(content, source)
        if first is not source:
            raise InputError(
                f"{format_levels(first.levels)} and {format_levels(source.levels)} have identical "
                f'results from one model, "{source.metadata["model"]}" ({first.name} and '
                f"{source.name}). Import the log of each level's own evaluation."
            )


def _to_json_scalar(value: Level) -> Level:
    """Return `value`, or its text if canonical JSON cannot hold it, as with a 64-bit seed."""
    return value if isinstance(value, str) or abs(value) <= MAX_JSON_INTEGER else str(value)


def _hash_values(importer: GridImporter, levels: Mapping[str, Level]) -> Iterator[str]:
    is_selected = importer.select_conditions(levels)
    for values in importer.values.values():
        yield hash_bytes(values.reshape(-1, len(is_selected))[:, is_selected].tobytes())


def apply_subtask_options(rows: readers.RowSource, options: SubtaskOptions) -> readers.RowSource:
    """Return `rows` with only the filter of `options`, and its columns renamed to measures."""

    def read_batches(columns: Sequence[str]) -> Iterator[readers.Batch]:
        headers = {name: options.columns.get(name, name) for name in columns}
        filter_columns = [FILTER] if options.filter else []
        for batch in rows.iter_batches([*headers.values(), *filter_columns]):
            if options.filter:
                is_selected = pc.equal(batch.get_texts(FILTER), options.filter).fill_null(False)
                batch = select_rows(batch, np.flatnonzero(np.asarray(is_selected)))
            yield replace(batch, arrays={k: batch.arrays[header] for k, header in headers.items()})

    columns = tuple(dict.fromkeys((*rows.columns, *options.columns)))
    return replace(rows, columns=columns, read=read_batches)
