"""The levels of a gate's `for_each`: their cells, and the correction for testing several.

Each level is a separate opportunity to pass. A level's p-value is the largest among its cells and
inferential conditions (an intersection-union test), and the families' correction is applied to
the p-values of the levels.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.errors import InputError
from harness.spec.layout import Level
from prereg.analysis.columns import is_same_level
from prereg.analysis.conditions import (
    INTERVAL_FIELDS,
    Condition,
    list_unconfirmed_conditions,
    parse_conditions,
)
from prereg.study.locks import Cell, Gate, Lock, Selector, ValueFilter, to_tuple
from stats.corrections import CORRECTIONS
from stats.sample import Floats

type Member = tuple[str, int]
"""A family's name, and the index of a cell in it."""

type LevelMembers = Mapping[tuple[Level, ...], Sequence[Member]]

# The corrections cap their output at 1, so relative p-values are scaled below it.
_SCALE = 0.01


@dataclass(frozen=True)
class LevelCorrection:
    """A correction, and the indices of each group of two or more levels that it applies to."""

    method: str
    groups: list[list[int]]

    def adjust_ratios(self, ratios: Floats) -> Floats:
        """Adjust `ratios`, each level's p-value divided by its alpha. The first axis is the level.

        A level passes the correction if its adjusted ratio is at most 1.
        """
        adjusted = np.zeros(ratios.shape)
        for indices in self.groups:
            scaled = np.minimum(ratios[indices] * _SCALE, 1.0)
            adjusted[indices] = np.apply_along_axis(CORRECTIONS[self.method], 0, scaled) / _SCALE
        return adjusted


def group_gate_cells(gate: Gate, lock: Lock) -> LevelMembers:
    """Return the cells that `gate` selects in `lock`, keyed by their levels of its `for_each`.

    Raises:
        InputError: the gate selects no cell, or a cell has no single level of a name that it uses.
    """
    groups = defaultdict(list)
    for family in gate.families:
        for index, cell in enumerate(lock.families[family].cells):
            if (gate.tests is None or cell.test in gate.tests) and all(
                _matches_selector(selector, _get_level(cell, name))
                for name, selector in gate.where.items()
            ):
                levels = tuple(_get_level(cell, name) for name in gate.for_each)
                groups[levels].append((family, index))
    if not groups:
        raise InputError("the gate selects no cell. Check its `families`, `tests` and `where`.")
    return groups


def build_level_correction(
    gate: Gate, lock: Lock, levels: Iterable[tuple[Level, ...]]
) -> LevelCorrection:
    """Return the correction over `levels`, following the families that `gate` reads.

    Families that disagree get Holm's correction, within the names that all of them correct within.
    """
    families = [lock.families[name] for name in gate.families]
    methods = {family.correction for family in families}
    method = methods.pop() if len(methods) == 1 else "holm"
    if method == "none" or not any(c.is_inferential for c in parse_conditions(gate.require)):
        return LevelCorrection(method, [])
    is_separate = [all(name in f.correct_within for f in families) for name in gate.for_each]
    groups = defaultdict(list)
    for index, level in enumerate(levels):
        key = tuple(value for value, separate in zip(level, is_separate, strict=True) if separate)
        groups[key].append(index)
    return LevelCorrection(method, [indices for indices in groups.values() if len(indices) > 1])


def get_tested_value(condition: Condition, cell: Cell) -> float:
    """Return the value that the interval of `cell` must exclude for the inferential `condition`."""
    return condition.threshold if condition.field in INTERVAL_FIELDS else cell.null_value


def get_tail_share(cell: Cell) -> float:
    """Return the factor that converts a two-sided p-value to the alternative of `cell`."""
    return 1.0 if cell.alternative == "two-sided" else 0.5


def collect_thresholds(lock: Lock) -> dict[str, dict[int, tuple[float, ...]]]:
    """Return the values at which gates need an interval's p-value, by family and cell."""
    thresholds: dict[str, dict[int, tuple[float, ...]]] = {name: {} for name in lock.families}
    for gate in lock.gates.values():
        conditions = [c for c in parse_conditions(gate.require) if c.is_inferential]
        members = group_gate_cells(gate, lock)
        corrected_levels = set().union(*build_level_correction(gate, lock, members).groups)
        for level, level_members in enumerate(members.values()):
            for family, index in level_members:
                cell = lock.families[family].cells[index]
                is_corrected = level in corrected_levels
                tested = conditions if is_corrected else list_unconfirmed_conditions(gate, cell)
                if values := {get_tested_value(condition, cell) for condition in tested}:
                    values.update(thresholds[family].get(index, ()))
                    thresholds[family][index] = tuple(sorted(values))
    return thresholds


def _get_level(cell: Cell, name: str) -> Level:
    if (level := cell.get_level(name)) is None:
        raise InputError(f'the test "{cell.test}" has no single level of "{name}" in each cell.')
    return level


def _matches_selector(selector: Selector, level: Level) -> bool:
    if not isinstance(selector, ValueFilter):
        return any(is_same_level(level, selected) for selected in to_tuple(selector))
    is_above = selector.above is None or (not isinstance(level, str) and level > selector.above)
    is_below = selector.below is None or (not isinstance(level, str) and level < selector.below)
    return is_above and is_below and not _matches_selector(selector.excluded, level)
