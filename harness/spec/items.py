"""The items of a run, and the design that says which of them each stage takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from harness.errors import InputError
from harness.spec.layout import ITEMS, Indices, Role, StageLayout

_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


@dataclass(frozen=True, eq=False)
class Item:
    """One row of a data file. `item[name]` is the value of a field, or None.

    `is_legacy` marks an item of an attempt that began under tasks version 1, which stripped texts.
    """

    index: int
    id: str
    file: str
    values: Mapping[str, Any]
    is_legacy: bool = False

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name)

    def text(self, name: str) -> str:
        """Return the field `name` as text, with its white space unchanged.

        Raises:
            InputError: if the field is missing, blank, a list or an object.
        """
        return self._convert_to_text(name, self[name])

    def texts(self, name: str) -> list[str]:
        """Return the field `name`, which is a list or a single value, as a list of texts.

        Raises:
            InputError: if an element is missing, blank, a list or an object.
        """
        value = self[name]
        elements = value if value and type(value) is list else [value]
        return [self._convert_to_text(name, element) for element in elements]

    def flag(self, name: str) -> bool:
        """Return the field `name` as a boolean.

        Raises:
            InputError: if it is not 1, 0, true or false.
        """
        flag = _FLAGS.get(self.text(name).strip().lower())
        if flag is None:
            raise self.error(f'"{name}" is "{self[name]}". Write 1 or 0, or true or false.')
        return flag

    def error(self, message: str) -> InputError:
        """Return an error with `message`, prefixed by the item's file and id."""
        return InputError(f'{self.file}, item "{self.id}": {message}')

    def _convert_to_text(self, name: str, value: Any) -> str:
        if value is None or isinstance(value, list | dict) or not str(value).strip():
            raise self.error(f'"{name}" holds no text. Fill it in.')
        return str(value).strip() if self.is_legacy else str(value)


@dataclass(frozen=True, eq=False)
class Table:
    """A data file. `clusters` has each item's cluster name, and `fields` renames columns.

    `read_exact_values` returns, by name, the columns whose values the types of `columns` change.
    """

    file: str
    ids: pa.StringArray
    columns: pa.Table
    clusters: pa.StringArray
    fields: Mapping[str, str] = field(default_factory=dict)
    is_legacy: bool = False
    read_exact_values: Callable[[], Mapping[str, list[Any]]] = dict

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def items(self) -> list[Item]:
        """Return an item for each row, in file order."""
        rows = self.columns.to_pylist()
        for name, values in () if self.is_legacy else self.read_exact_values().items():
            for row, value in zip(rows, values, strict=True):
                row[name] = value
        renamed = (
            row | {name: row[column] for name, column in self.fields.items()} for row in rows
        )
        return [
            Item(index, item_id, self.file, values, self.is_legacy)
            for index, (item_id, values) in enumerate(
                zip(self.ids.to_pylist(), renamed, strict=True)
            )
        ]


@dataclass(frozen=True, eq=False)
class RunDesign:
    """A run before it has results. `roles` lists items by their index in the file."""

    tables: Mapping[str, Table]
    roles: Mapping[Role, Indices]
    stages: Mapping[str, StageLayout]

    @cached_property
    def measures(self) -> dict[str, StageLayout]:
        """Return the stage of each measure, by the measure's name."""
        return {measure: stage for stage in self.stages.values() for measure in stage.measures}

    @property
    def is_legacy(self) -> bool:
        """Return whether prompts and measures follow tasks version 1."""
        return self.tables[ITEMS].is_legacy

    def to_legacy(self) -> RunDesign:
        """Return the design for an attempt that began under tasks version 1.

        All rows of an attempt follow one version, also those written after it resumes.
        """
        tables = {name: replace(table, is_legacy=True) for name, table in self.tables.items()}
        return replace(self, tables=tables)

    def get_candidate_items(self, stage: StageLayout) -> Indices:
        """Return the item indices of `stage`, before its `when` rule is applied."""
        if stage.over == ITEMS:
            return self.roles[stage.role]
        return np.arange(len(self.tables[stage.over]))
