"""Results as pandas frames."""

from dataclasses import fields, is_dataclass
from html import escape
from typing import Any, ClassVar

lazy import pandas as pd

from harness.errors import InputError

CELL_COLUMNS = (
    "family test n clusters estimate ci_low ci_high p p_adjusted missing_rows filtered_rows"
)


class Tabular:
    """A result with lists of records. `tables` maps each list to the columns a notebook shows."""

    tables: ClassVar[dict[str, str]]

    def frame(self, table: str | None = None) -> pd.DataFrame:
        """Return a row for each record of `table`, by default the first. Levels become columns.

        Raises:
            InputError: the result has no such table.
        """
        name = table or next(iter(self.tables))
        if name not in self.tables:
            raise InputError(f'There is no table "{name}". Choose from: {", ".join(self.tables)}.')
        records = getattr(self, name)
        levels = dict.fromkeys(key for record in records for key in getattr(record, "at", ()))
        return pd.DataFrame([_flatten_record(record, levels) for record in records])

    def _repr_html_(self) -> str:
        parts = []
        for name, shown in self.tables.items():
            records, frame = getattr(self, name), self.frame(name)
            hidden = {field.name for record in records[:1] for field in fields(record)} - {
                *shown.split()
            }
            html = frame.drop(columns=[*hidden], errors="ignore").to_html(
                index=False, na_rep="", float_format="{:.3g}".format, max_rows=200
            )
            if records:
                parts.append(f"<h4>{escape(name)}</h4>{html}")
        return "".join(parts)


def _flatten_record(record: Any, levels: dict[str, None]) -> dict[str, Any]:
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if name == "at":
            flat |= {f"at_{key}" if key in values else key: value.get(key) for key in levels}
        elif not is_dataclass(value):
            flat[name] = value
    return flat
