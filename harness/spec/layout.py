"""The shape of a run's rows, as data that a lock stores, so that a verdict needs no task code."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Level = bool | int | float | str
type Role = Literal["all", "fit", "test"]
type Indices = NDArray[np.int64]

ITEMS = "items"
MAX_ROWS = 1_000_000_000
MAX_CONDITIONS = 10_000_000


@dataclass(frozen=True)
class Grid:
    """The conditions of each item: a union of full crossings of the same factors.

    Conditions are numbered block by block, with the factors in alphabetical order and the last
    one varying fastest.
    """

    blocks: tuple[dict[str, tuple[Level, ...]], ...] = ({},)

    @classmethod
    def crossing(cls, /, **factors: list[Level] | tuple[Level, ...] | range) -> Grid:
        """Return the grid of every combination of the levels of `factors`."""
        return cls(({name: tuple(levels) for name, levels in factors.items()},))

    def __add__(self, other: Grid) -> Grid:
        return Grid(self.blocks + other.blocks)

    @cached_property
    def size(self) -> int:
        """Return the number of conditions."""
        return sum(math.prod(map(len, block.values())) for block in self.blocks)

    @cached_property
    def factors(self) -> dict[str, tuple[Level, ...]]:
        """Return the distinct levels of each factor, with the factors in alphabetical order."""
        return {
            name: tuple(dict.fromkeys(level for block in self.blocks for level in block[name]))
            for name in sorted(self.blocks[0])
        }

    @cached_property
    def codes(self) -> dict[str, NDArray[np.int32]]:
        """Return, for each factor, the index of each condition's level."""
        columns: dict[str, list[NDArray[np.int32]]] = {name: [] for name in self.factors}
        for block in self.blocks:
            outer, inner = 1, math.prod(map(len, block.values()))
            for name, indices in self._level_indices.items():
                levels = np.array([indices[level] for level in block[name]], dtype=np.int32)
                inner //= len(levels)
                columns[name].append(np.tile(np.repeat(levels, inner), outer))
                outer *= len(levels)
        return {name: np.concatenate(parts) for name, parts in columns.items()}

    def get_levels(self, condition: int) -> dict[str, Level]:
        """Return the level of each factor in the condition with the index `condition`."""
        return {name: levels[self.codes[name][condition]] for name, levels in self.factors.items()}

    def find(self, codes: dict[str, NDArray[np.int32]], count: int) -> Indices:
        """Return the condition of each of the `count` combinations in `codes`, or -1."""
        keys, order = self._sorted_keys
        requested = self._encode_keys(codes, count)
        matches = np.minimum(np.searchsorted(keys, requested), len(keys) - 1)
        return np.where(keys[matches] == requested, order[matches], -1)

    def get_condition_index(self, at: Mapping[str, Level]) -> int:
        """Return the index of the condition with the levels `at`."""
        return self._conditions[tuple(at[name] for name in self.factors)]

    def get_validation_error(self) -> str | None:
        """Return why the grid is invalid, or None."""
        if not self.blocks or any(block.keys() != self.blocks[0].keys() for block in self.blocks):
            return "its blocks do not have the same factors"
        if not all(levels for block in self.blocks for levels in block.values()):
            return "a factor has no level"
        if self.size > MAX_CONDITIONS or math.prod(map(len, self.factors.values())) >= 2**62:
            return f"it has {self.size:,} conditions, and the limit is {MAX_CONDITIONS:,}"
        if not np.diff(self._sorted_keys[0]).all():
            return "it lists a level twice"
        return None

    @cached_property
    def _level_indices(self) -> dict[str, dict[Level, int]]:
        return {
            name: {level: index for index, level in enumerate(levels)}
            for name, levels in self.factors.items()
        }

    @cached_property
    def _conditions(self) -> dict[tuple[Level, ...], int]:
        return {
            tuple(self.get_levels(condition).values()): condition for condition in range(self.size)
        }

    @cached_property
    def _sorted_keys(self) -> tuple[Indices, Indices]:
        keys = self._encode_keys(self.codes, self.size)
        order = np.argsort(keys, kind="stable")
        return keys[order], order

    def _encode_keys(self, codes: dict[str, NDArray[np.int32]], count: int) -> Indices:
        keys = np.zeros(count, dtype=np.int64)
        for name, levels in self.factors.items():
            keys *= len(levels)
            keys += codes[name]
        return keys


@dataclass(frozen=True, kw_only=True)
class StageLayout:
    """The rows of one stage: each of its items in file order, under every condition.

    over:  the table that its items come from
    role:  which of the run's items it takes
    when:  a measure of an earlier stage, with one row for each item, that must be 1
    batch: how many rows are executed together
    """

    name: str
    measures: tuple[str, ...] = ()
    grid: Grid = Grid()
    over: str = ITEMS
    role: Role = "all"
    when: str | None = None
    batch: int | None = None
