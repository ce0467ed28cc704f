"""The rules that turn cell results into a gate's verdict. This module does no I/O.

1. A level of a gate passes when every cell satisfies `require`. It fails when a cell misses
   `require` and does not satisfy `inconclusive_if`. Otherwise it is inconclusive.
2. A cell is inconclusive if a field that the gate needs is undefined, or if no data could satisfy
   a threshold with the cell's clusters and resamples.
3. With `for_each`, a pass must also survive the correction over the levels.
4. Where rows were removed, a pass must also hold with those rows restored at their worst.
5. A gate that names no direction passes only on the default side, unless it has `either_direction`.
6. A level is inconclusive unless the gates in `needs` pass at the levels that they share.
7. A small p-value from a default test is inconclusive unless the interval gives one too.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from harness.spec.layout import Level
from prereg.analysis.conditions import (
    COUNT_FIELDS,
    INTERVAL_FIELDS,
    MONTE_CARLO_ERRORS,
    Condition,
    get_claimed_sign,
    is_undirected,
    list_unconfirmed_conditions,
    parse_conditions,
)
from prereg.analysis.families import CellResult
from prereg.analysis.gate_levels import (
    Member,
    build_level_correction,
    get_tail_share,
    get_tested_value,
    group_gate_cells,
)
from prereg.study.locks import Gate, Lock, sort_topologically

type Outcome = Literal["pass", "fail", "inconclusive", "not_run"]
type FamilyResults = Mapping[str, Sequence[CellResult]]

WORST_FIRST: tuple[Outcome, ...] = ("not_run", "fail", "inconclusive", "pass")
# An inverted interval's p-value is found by bisection, so it is only this exact.
P_TOLERANCE = 1 + 1e-4


@dataclass(frozen=True)
class Decision:
    """A gate's verdict at the levels `at`, and the `cell` that determined it.

    `borderline` is True if other random draws could change the verdict.
    """

    at: dict[str, Level]
    verdict: Outcome
    reason: str | None
    cell: CellResult
    borderline: bool = False


@dataclass(frozen=True)
class _Evidence:
    """The p-value of `condition` in `cell`, its minimum, and the alpha that it must reach."""

    cell: CellResult
    condition: Condition
    p: float
    min_p: float
    alpha: float


def evaluate_gates(lock: Lock, cells: FamilyResults) -> dict[str, list[Decision]]:
    """Return a decision for each level of each gate in `lock`, given each family's `cells`."""
    decisions: dict[str, list[Decision]] = {}
    for name in sort_topologically({name: gate.needs for name, gate in lock.gates.items()}):
        gate = lock.gates[name]
        levels = _GateEvaluator(gate, lock, cells, restores_rows=False).evaluate_levels()
        if any(cell.worst_case for family in gate.families for cell in cells[family]):
            restored = _GateEvaluator(gate, lock, cells, restores_rows=True).evaluate_levels()
            levels = list(map(_apply_worst_case, levels, restored, strict=True))
        for prerequisite in gate.needs:
            levels = _apply_prerequisite(levels, prerequisite, decisions[prerequisite])
        decisions[name] = levels
    return decisions


class _GateEvaluator:
    """Applies one gate to the observed results, or with `restores_rows` to their worst cases."""

    def __init__(self, gate: Gate, lock: Lock, cells: FamilyResults, restores_rows: bool) -> None:
        self.gate, self.lock, self.cells, self.restores_rows = gate, lock, cells, restores_rows
        self.required = parse_conditions(gate.require)
        self.inconclusive_conditions = parse_conditions(gate.inconclusive_if)

    def evaluate_levels(self) -> list[Decision]:
        members = group_gate_cells(self.gate, self.lock)
        decisions = [
            self._evaluate_level(dict(zip(self.gate.for_each, levels, strict=True)), level_members)
            for levels, level_members in members.items()
        ]
        correction, level_members = (
            build_level_correction(self.gate, self.lock, members),
            list(members.values()),
        )
        level_counts = {index: len(group) for group in correction.groups for index in group}
        evidence = {
            index: self._find_weakest_evidence(level_members[index])
            for index in level_counts
            if decisions[index].verdict == "pass"
        }
        ratios = np.full(len(decisions), np.inf)
        ratios[list(evidence)] = [weakest.p / weakest.alpha for weakest in evidence.values()]
        adjusted = correction.adjust_ratios(ratios).tolist()
        for index, weakest in evidence.items():
            decisions[index] = self._apply_correction(
                decisions[index], weakest, adjusted[index], level_counts[index]
            )
        return decisions

    def _evaluate_level(self, at: dict[str, Level], members: Sequence[Member]) -> Decision:
        decisions = [
            Decision(at, *self._evaluate_cell((family, index)), self.cells[family][index])
            for family, index in members
        ]
        # Among cells with the same verdict, the one with the largest p-value is reported.
        worst = min(decisions, key=lambda d: (WORST_FIRST.index(d.verdict), -(d.cell.p or 0)))
        flags = [self._is_borderline(d.cell) for d in decisions if d.verdict == worst.verdict]
        return replace(worst, borderline=any(flags) if worst.verdict == "pass" else all(flags))

    def _evaluate_cell(self, member: Member) -> tuple[Outcome, str | None]:
        observed = self.cells[member[0]][member[1]]
        if not observed.ran:
            return "not_run", observed.reason
        failures = []
        for condition in self.required:
            cell, field = self._select_result(observed, condition), condition.field
            if (is_satisfied := condition.evaluate_cell(cell)) is None:
                return "inconclusive", f"{field} is undefined: {cell.reason or 'no spread'}"
            if is_satisfied:
                continue
            if minimum := condition.get_unreachable_minimum(cell):
                limit = f"{field} cannot go below {minimum:.3g}"
                return "inconclusive", f"too few clusters: with {cell.clusters}, {limit}"
            unreachable = condition.describe_unreachable_bound(cell)
            if unreachable and condition.is_satisfied(cell.estimate or 0.0):
                return "inconclusive", f"too few clusters: {unreachable}"
            value = condition.get_value(cell)
            failures.append(f"{field} is {value:.4g}, not {condition.comparison}")
        if failures:
            return self._classify_failure(observed, failures[0])
        if reason := self._describe_disagreement(member):
            return "inconclusive", reason
        return self._check_direction(member)

    def _describe_disagreement(self, member: Member) -> str | None:
        """Apply rule 7: return how the interval contradicts a satisfied p-value, or None."""
        family, index = member
        planned, observed = self.lock.families[family].cells[index], self.cells[family][index]
        for condition in list_unconfirmed_conditions(self.gate, planned):
            cell = self._select_result(observed, condition)
            interval_p = cell.threshold_p.get(repr(planned.null_value), 0.0)
            if get_tail_share(planned) * interval_p > condition.threshold * P_TOLERANCE:
                return (
                    f"{condition} holds in the {cell.method} test, but the interval at that level "
                    f"contains {planned.null_value:.4g}: skew or rare values could explain it"
                )
        return None

    def _classify_failure(self, cell: CellResult, reason: str) -> tuple[Outcome, str]:
        conditions = self.inconclusive_conditions
        if conditions and all(c.evaluate_cell(cell) is not False for c in conditions):
            return "inconclusive", f"{reason}, but {' and '.join(map(str, conditions))}"
        return "fail", reason

    def _check_direction(self, member: Member) -> tuple[Outcome, str | None]:
        """Apply rule 5. Only a lock from before `check` refused such gates can need it."""
        family, index = member
        planned, cell = self.lock.families[family].cells[index], self.cells[family][index]
        if cell.estimate is None or not is_undirected(self.gate, planned):
            return "pass", None
        sign = 1 if cell.estimate > cell.null_value else -1
        side = "above" if sign > 0 else "below"
        reason = f"the gate names no direction, and the estimate is {side} {cell.null_value:.4g}"
        is_claimed = sign == get_claimed_sign(self.required, planned)
        return "pass" if is_claimed else "inconclusive", reason

    def _select_result(self, cell: CellResult, condition: Condition) -> CellResult:
        if not (self.restores_rows and cell.worst_case) or condition.field in COUNT_FIELDS:
            return cell
        return cell.worst_case.lowest if condition.sign > 0 else cell.worst_case.highest

    def _is_borderline(self, cell: CellResult) -> bool:
        results = {condition: self._select_result(cell, condition) for condition in self.required}
        failed = {c: result for c, result in results.items() if c.evaluate_cell(result) is False}
        if not failed:
            return any(c.is_within_error(result) for c, result in results.items())
        return all(c.is_within_error(result) for c, result in failed.items()) or any(
            condition.is_within_error(cell) for condition in self.inconclusive_conditions
        )

    def _find_weakest_evidence(self, members: Sequence[Member]) -> _Evidence:
        evidence = []
        for name, index in members:
            family, observed = self.lock.families[name], self.cells[name][index]
            planned = family.cells[index]
            for condition in (c for c in self.required if c.is_inferential):
                cell = self._select_result(observed, condition)
                interval_p = cell.threshold_p.get(repr(get_tested_value(condition, planned)))
                min_p = cell.least_threshold_p
                if condition.field in INTERVAL_FIELDS:
                    p = 1.0 if interval_p is None else interval_p
                    evidence.append(_Evidence(observed, condition, p, min_p, family.alpha))
                    continue
                alpha, p = condition.threshold, 1.0 if cell.p is None else cell.p
                evidence.append(_Evidence(observed, condition, p, cell.least_p, alpha))
                # A sign-flip test is liberal in the far tail of skewed data; a bootstrap-t is not.
                if interval_p is not None and not planned.equivalence_margin:
                    share = get_tail_share(planned)
                    evidence.append(
                        _Evidence(observed, condition, share * interval_p, share * min_p, alpha)
                    )
        return max(evidence, key=lambda entry: entry.p / entry.alpha)

    def _apply_correction(
        self, decision: Decision, weakest: _Evidence, ratio: float, level_count: int
    ) -> Decision:
        """Apply rule 3. `ratio` is the level's adjusted p-value divided by its alpha."""
        # A sampled p-value that counts k resamples has a relative error of about 1 / sqrt(k).
        error = ratio * math.sqrt(weakest.min_p / weakest.p) if weakest.p else 0.0
        is_borderline = abs(ratio - 1) < MONTE_CARLO_ERRORS * error
        if ratio <= P_TOLERANCE:
            return replace(decision, borderline=decision.borderline or is_borderline)
        prefix = (
            f"{weakest.condition} does not hold after the correction for {level_count:,} levels"
        )
        if weakest.p <= weakest.min_p * P_TOLERANCE:
            reason = f"{prefix}: with these clusters and resamples, p cannot go below"
            return Decision(decision.at, "inconclusive", f"{reason} {weakest.p:.3g}", weakest.cell)
        reason = f"{prefix} (adjusted p is {min(ratio * weakest.alpha, 1):.3g})"
        outcome = self._classify_failure(weakest.cell, reason)
        return Decision(decision.at, *outcome, weakest.cell, is_borderline)


def _apply_worst_case(observed: Decision, restored: Decision) -> Decision:
    if observed.verdict != "pass":
        return observed
    if restored.verdict == "pass":
        return replace(observed, borderline=observed.borderline or restored.borderline)
    reason = f"with the removed rows restored at their worst, {restored.reason}"
    return replace(restored, verdict="inconclusive", reason=reason)


def _apply_prerequisite(
    decisions: list[Decision], name: str, prerequisites: list[Decision]
) -> list[Decision]:
    shared_names = [key for key in decisions[0].at if key in prerequisites[0].at]
    groups = defaultdict(list)
    for prerequisite in prerequisites:
        groups[tuple(prerequisite.at[key] for key in shared_names)].append(prerequisite)
    is_borderline = {
        levels: any(prerequisite.borderline for prerequisite in group)
        for levels, group in groups.items()
        if all(prerequisite.verdict == "pass" for prerequisite in group)
    }

    def update_decision(decision: Decision) -> Decision:
        levels = tuple(decision.at[key] for key in shared_names)
        if decision.verdict == "not_run":
            return decision
        if levels in is_borderline:
            return replace(decision, borderline=decision.borderline or is_borderline[levels])
        reason = f'it needs the gate "{name}" to pass'
        return replace(decision, verdict="inconclusive", reason=reason)

    return [update_decision(decision) for decision in decisions]
