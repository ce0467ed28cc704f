"""Read a locked run's data files as tables, and assign its items to their roles."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.errors import InputError, suggest_name
from harness.results.encoding import RESERVED_COLUMNS
from harness.spec.items import RunDesign, Table
from harness.spec.layout import ITEMS, MAX_ROWS, Indices, Role, StageLayout
from prereg import readers
from prereg.study.item_pairs import SIDES, build_pairs
from prereg.study.locks import DataFile, Run

ID_SEPARATOR = "/"
ROW_NUMBER = "row"
RESERVED_NAMES = (*RESERVED_COLUMNS, "run", "test", "measure", "against")


def read_table(file: DataFile, content: bytes, fields: Mapping[str, str]) -> Table:
    """Parse `content`, the hashed bytes of `file`. `fields` maps a task's fields to columns.

    Raises:
        InputError: if a required column is missing or has an empty cell, or an id is repeated.
    """
    with _write_temporary_copy(file, content) as (path, dialect):
        columns = readers.read_items(path, dialect, file.name, _list_column_names(file, fields))
    if ROW_NUMBER in file.id and ROW_NUMBER not in columns.column_names:
        columns = columns.append_column(ROW_NUMBER, pa.array(np.arange(len(columns))))
    ids = join_ids(_read_required_columns(file, columns, file.id))
    counts = pc.value_counts(ids)
    if len(counts) < len(ids):
        repeated = counts.filter(pc.greater(counts.field("counts"), 1))[0]["values"]
        raise InputError(
            f'{file.name} has the id "{repeated}" more than once. Make the ids unique.'
        )
    if file.sources:
        _require_columns(file, columns, [file.sources])
        columns = build_pairs(Table(file.name, ids, columns, ids), file.sources)
        ids = join_ids(_read_required_columns(file, columns, SIDES))
    _require_columns(file, columns, [*(file.content or ()), *fields.values()])
    clusters = _read_required_columns(file, columns, file.cluster)

    def read_exact_values() -> dict[str, list[Any]]:
        if file.sources:
            return {}
        with _write_temporary_copy(file, content) as (path, dialect):
            names = _list_column_names(file, fields)
            return readers.read_exact_values(path, dialect, file.name, names, columns)

    cluster_ids = clusters[0] if clusters else ids
    return Table(file.name, ids, columns, cluster_ids, fields, read_exact_values=read_exact_values)


def check_table_layout(file: DataFile, content: bytes, fields: Mapping[str, str]) -> None:
    """Raise `InputError` if `read_table` may merge rows of `content`, or read its title."""
    with _write_temporary_copy(file, content) as (path, dialect):
        readers.check_items_layout(path, dialect, file.name, _list_column_names(file, fields))


@contextmanager
def _write_temporary_copy(file: DataFile, content: bytes) -> Iterator[tuple[Path, readers.Dialect]]:
    with TemporaryDirectory() as directory:
        path = Path(directory, "items" + "".join(Path(file.name).suffixes[-2:]))
        path.write_bytes(content)
        yield path, readers.Dialect(file.encoding, file.delimiter, file.decimal, file.rows_at)


def _list_column_names(file: DataFile, fields: Mapping[str, str]) -> list[str]:
    """Return the columns that the plan requires of the stored file."""
    ids = [name for name in file.id if name != ROW_NUMBER]
    if file.sources:  # The other names are columns of the pairs.
        return [*ids, file.sources]
    names = [*ids, *file.cluster, *(file.content or ()), *fields.values()]
    return [name for name in names if name != ROW_NUMBER or name not in file.id]


def _require_columns(file: DataFile, columns: pa.Table, names: Iterable[str]) -> None:
    for name in names:
        if name not in columns.column_names:
            hint = suggest_name(name, columns.column_names)
            if name in file.id:
                hint += f" Or number the items with `id: {ROW_NUMBER}`."
            raise InputError(f'{file.name} has no column "{name}". {hint}')


def _read_required_columns(
    file: DataFile, columns: pa.Table, names: Sequence[str]
) -> list[pa.StringArray]:
    _require_columns(file, columns, names)
    location = f"{file.name}, item number"
    return [
        read_required_texts(columns, lambda row: f"{location} {row + 1}", name) for name in names
    ]


def read_required_texts(
    columns: pa.Table, location: Callable[[int], str], name: str
) -> pa.StringArray:
    """Return the column `name` as text. Raise InputError at `locate(row)` for an empty cell."""
    texts = readers.to_texts(columns[name], f'"{name}"')
    if texts.null_count:
        row = pc.index(texts.is_null(), True).as_py()
        raise InputError(f'{location(row)}: "{name}" is empty. Fill it in.')
    return texts


def join_ids(parts: list[pa.StringArray]) -> pa.StringArray:
    """Return each item's id, from the id columns in `parts`."""
    return parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, ID_SEPARATOR)


def build_design(run: Run, tables: Mapping[str, Table], pilot: bool) -> RunDesign:
    """Return the design of `run` on `tables`: for its set-aside items if `pilot`, else the others.

    Raises:
        InputError: if a stage has an invalid name, table, grid or `when` rule.
    """
    items = tables[ITEMS]
    pilot_indices = find_item_indices(items, run.set_aside)
    indices = (
        pilot_indices
        if pilot
        else np.setdiff1d(np.arange(len(items)), pilot_indices, assume_unique=True)
    )
    roles: dict[Role, Indices] = {"all": indices, "fit": indices, "test": indices}
    if run.fit_items is not None:
        is_fit_item = np.isin(indices, find_item_indices(items, run.fit_items))
        roles |= {"fit": indices[is_fit_item], "test": indices[~is_fit_item]}
        if "forward" in run.settings.get("fit", {}):
            # Only the first block is never tested, and every block trains the later ones.
            roles["fit"] = indices
    design = RunDesign(tables, roles, {stage.name: stage for stage in run.stages})
    _check_stages(run.stages, design)
    return design


def find_item_indices(table: Table, ids: tuple[str, ...]) -> Indices:
    """Return the indices in `table` of the items with these `ids`, in file order."""
    if not ids:
        return np.empty(0, dtype=np.int64)
    return np.flatnonzero(pc.is_in(table.ids, pa.array(ids)).to_numpy(zero_copy_only=False))


def _check_stages(stages: tuple[StageLayout, ...], design: RunDesign) -> None:
    stages_by_measure: dict[str, StageLayout] = {}
    for stage in stages:
        if not stage.name.isidentifier() or design.stages[stage.name] is not stage:
            raise InputError(f'"{stage.name}" cannot name a stage. Use a unique identifier.')
        if stage.over not in design.tables:
            raise InputError(f'the task needs a table named "{stage.over}". Add it under `tables`.')
        if error := stage.grid.get_validation_error():
            raise InputError(f'the grid of the stage "{stage.name}" cannot be used: {error}.')
        if (row_count := len(design.get_candidate_items(stage)) * stage.grid.size) > MAX_ROWS:
            raise InputError(f"the grid has {row_count:,} rows, and the limit is {MAX_ROWS:,}.")
        screening_stage = stages_by_measure.get(stage.when or "")
        if stage.when and not (
            screening_stage
            and screening_stage.grid.size == 1
            and screening_stage.over == stage.over
        ):
            raise InputError(
                f'Stage "{stage.name}": `when` must name an earlier stage\'s measure with one row '
                f'per item, got "{stage.when}".'
            )
        names = [*stage.grid.factors, *stage.measures]
        for name in names:
            if name in RESERVED_NAMES or name in stages_by_measure or names.count(name) > 1:
                raise InputError(
                    f'"{name}" is reserved or repeated. Rename this factor or measure.'
                )
        stages_by_measure |= dict.fromkeys(stage.measures, stage)
