"""Check a gate before the lock: refuse one that is unsound or cannot pass, and list its limits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

from harness.errors import InputError
from prereg.analysis.conditions import (
    INTERVAL_FIELDS,
    P_FIELDS,
    Condition,
    compute_estimate_range,
    is_descriptive,
    is_undirected,
    parse_conditions,
)
from prereg.analysis.families import CellResult
from prereg.analysis.gate_levels import build_level_correction, group_gate_cells
from prereg.analysis.samples import MEANS
from prereg.analysis.worst_case import RANK_STATISTICS
from prereg.study.locks import Cell, Gate, Lock
from stats.sample import Range

_ASCENDING_FIELDS = (INTERVAL_FIELDS, P_FIELDS)


def check_gate(gate: Gate, lock: Lock, summaries: Mapping[str, Sequence[CellResult]]) -> None:
    """Check `gate` against the cells of `lock`, whose counts and minimum p are in `summaries`.

    Raises:
        InputError: no data could pass the gate, or a difference in the wrong direction would.
    """
    conditions = parse_conditions(gate.require)
    for lower, upper in permutations(conditions, 2):
        is_ordered = lower.field == upper.field or (lower.field, upper.field) in _ASCENDING_FIELDS
        midpoint = (lower.threshold + upper.threshold) / 2
        is_disjoint = not (lower.is_satisfied(midpoint) and upper.is_satisfied(midpoint))
        if is_ordered and (lower.sign, upper.sign) == (1, -1) and is_disjoint:
            raise InputError(f'"{lower}" and "{upper}" cannot both hold. Remove one.')
    members = [member for level in group_gate_cells(gate, lock).values() for member in level]
    for family, index in members:
        cell = lock.families[family].cells[index]
        _check_reachable(conditions, summaries[family][index], compute_estimate_range(cell))
        if is_undirected(gate, cell):
            null = f"{cell.null_value:g}"
            raise InputError(
                f'the test "{cell.test}" is two-sided, so a difference in the wrong direction '
                f'would pass. Add "estimate > {null}" or "estimate < {null}". If either sign '
                "supports the claim, set `either_direction: true`."
            )


def iter_gate_warnings(
    name: str, lock: Lock, summaries: Mapping[str, Sequence[CellResult]]
) -> Iterator[str]:
    """Yield what limits the verdict of the gate `name`, though its plan is valid."""
    gate, prefix = lock.gates[name], f'The gate "{name}"'
    members = group_gate_cells(gate, lock)
    cells = [lock.families[f].cells[index] for level in members.values() for f, index in level]
    if is_descriptive(gate):
        yield f"{prefix} is descriptive: it requires no confidence bound and no p-value."
    if any(is_undirected(gate, cell) for cell in cells):
        yield f"{prefix} names no direction, so it can pass on one side of the null value only."
    unreachable = (
        condition.describe_unreachable_bound(summaries[family][index])
        for level in members.values()
        for family, index in level
        for condition in parse_conditions(gate.require)
    )
    if reason := next(filter(None, unreachable), None):
        yield f"{prefix} cannot pass: {reason}. Add clusters."
    correction = build_level_correction(gate, lock, members)
    if correction.groups and correction.method != "benjamini-hochberg":
        level_count = max(map(len, correction.groups))
        for family_name in gate.families:
            family = lock.families[family_name]
            if family.resamples < (minimum := math.ceil(2 * level_count / family.alpha) - 1):
                yield (
                    f"{prefix} is corrected for {level_count:,} levels. A resampled interval needs "
                    f'{minimum:,} resamples to pass it, and the family "{family_name}" has '
                    f"{family.resamples:,}."
                )
    unbounded = (measure for cell in cells for measure in _iter_unbounded_measures(cell, lock))
    for measure in dict.fromkeys(unbounded):
        yield (
            f'{prefix} drops rows where "{measure}" is missing. Unless that is a 0/1 measure, one '
            "such row prevents a pass. Declare its worst values in the run's `ranges`."
        )


def _iter_unbounded_measures(cell: Cell, lock: Lock) -> Iterator[str]:
    if cell.missing == "drop" and cell.statistic not in ("proportion", *RANK_STATISTICS):
        for source in cell.sources:
            if any(source.measure not in lock.runs[run].ranges for run in source.runs):
                yield source.measure


def _check_reachable(conditions: Sequence[Condition], cell: CellResult, span: Range) -> None:
    for condition in conditions:
        attainable = _get_attainable_range(condition.field, cell, span)
        if attainable is None:
            cause = f": {cell.reason}" if cell.reason else ""
            problem = f", which has no {condition.field}{cause}."
        elif minimum := condition.get_unreachable_minimum(cell):
            problem = (
                f": with {cell.clusters} clusters, the least {condition.field} is {minimum:.3g}. "
                "Add clusters or resamples, or put fewer cells in the family."
            )
        elif not any(map(condition.is_satisfied, attainable)):
            problem = f": its {condition.field} is {attainable[0]} to {attainable[1]}."
        else:
            continue
        raise InputError(f'"{condition}" cannot hold for the test "{cell.test}"{problem}')


def _get_attainable_range(field: str, cell: CellResult, span: Range) -> Range | None:
    if field in INTERVAL_FIELDS:
        return None if cell.interval == "none" else span
    if field in P_FIELDS:
        return None if cell.method == "none" else (0, 1)
    is_mean = cell.statistic in MEANS
    ranges: dict[str, Range | None] = {
        "estimate": span,
        "n": (1, cell.n or 1),
        "clusters": (1, cell.clusters or 1),
        "concordant_seeds": (0, cell.seeds) if cell.seeds else None,
        "standardised_effect": (-math.inf, math.inf) if is_mean else None,
        "share_improved": (0, 1) if is_mean else None,
    }
    return ranges[field]
