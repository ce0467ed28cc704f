"""The rows that a task's functions receive: one at a time, or many rows of one item."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.spec.items import Item
from harness.spec.layout import Indices, Level


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """One item under one condition. `row[factor]` is the level of that factor."""

    item: Item
    at: Mapping[str, Level]

    def __getitem__(self, factor: str) -> Any:
        return self.at[factor]


@dataclass(frozen=True, slots=True, eq=False)
class ItemRows:
    """One item under several conditions, given by their indices in the stage's grid."""

    item: Item
    conditions: Indices
