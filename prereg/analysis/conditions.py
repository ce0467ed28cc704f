"""A gate's conditions, such as `ci_low > 0`, and what a list of them claims."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from harness.errors import InputError, suggest_name
from prereg.analysis.families import CellResult
from prereg.study.locks import Cell, Gate
from stats.catalog import STATISTICS

P_FIELDS = ("p", "p_adjusted")
INTERVAL_FIELDS = ("ci_low", "ci_high")
LOCATION_FIELDS = ("estimate", *INTERVAL_FIELDS)
COUNT_FIELDS = ("n", "clusters")
FIELDS = (
    *LOCATION_FIELDS,
    *P_FIELDS,
    *("standardised_effect", "share_improved", "concordant_seeds"),
    *COUNT_FIELDS,
)
OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
MONTE_CARLO_ERRORS = 2
# A value this close to a threshold, relative to its magnitude, is equal to the threshold.
RELATIVE_TOLERANCE = 1e-11

_CONDITION = re.compile(
    r"\s*(\w+)\s*(>=|<=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?)\s*"
)


@dataclass(frozen=True)
class Condition:
    """A comparison of one field of a cell's result with a constant."""

    field: str
    operator: str
    threshold: float

    def __str__(self) -> str:
        return f"{self.field} {self.comparison}"

    @property
    def comparison(self) -> str:
        """Return the operator and the threshold as text."""
        return f"{self.operator} {repr(self.threshold).removesuffix('.0')}"

    @property
    def sign(self) -> int:
        """Return 1 if the condition requires a large value, and -1 if it requires a small one."""
        return 1 if self.operator.startswith(">") else -1

    @property
    def is_inferential(self) -> bool:
        """Return whether the condition bounds the probability of a false pass."""
        return self.sign == {"ci_low": 1, "ci_high": -1, "p": -1, "p_adjusted": -1}.get(self.field)

    def is_satisfied(self, value: float, magnitude: float = 0.0) -> bool:
        """Compare `value` with the threshold, ignoring rounding error at the size `magnitude`."""
        if abs(value - self.threshold) <= RELATIVE_TOLERANCE * max(abs(self.threshold), magnitude):
            value = self.threshold
        return bool(OPERATORS[self.operator](value, self.threshold))

    def get_value(self, cell: CellResult) -> float | None:
        """Return the compared field of `cell`."""
        value: float | None = getattr(cell, self.field)
        return value

    def evaluate_cell(self, cell: CellResult) -> bool | None:
        """Return whether `cell` satisfies the condition, or None if the field is undefined."""
        if (value := self.get_value(cell)) is None:
            return None
        fields = LOCATION_FIELDS if self.field in LOCATION_FIELDS else ()
        magnitude = max((abs(getattr(cell, field) or 0.0) for field in fields), default=0.0)
        return self.is_satisfied(value, magnitude)

    def get_unreachable_minimum(self, cell: CellResult) -> float | None:
        """Return the minimum p that the clusters of `cell` allow, if it misses the threshold."""
        minimum = {"p": cell.least_p, "p_adjusted": cell.least_p_adjusted}.get(self.field)
        return minimum if minimum and self.sign < 0 and not self.is_satisfied(minimum) else None

    def describe_unreachable_bound(self, cell: CellResult) -> str | None:
        """Return why no interval of the 0/1 rate `cell` could satisfy the condition, or None."""
        if cell.least_ci_high is None or self.field not in INTERVAL_FIELDS:
            return None
        best = 1 - cell.least_ci_high if self.field == "ci_low" else cell.least_ci_high
        if not self.is_inferential or self.is_satisfied(best):
            return None
        side = "above" if self.field == "ci_low" else "below"
        return f"with {cell.clusters} clusters, {self.field} cannot go {side} {best:.3g}"

    def is_within_error(self, cell: CellResult) -> bool:
        """Return whether the field of `cell` is within Monte Carlo error of the threshold."""
        adjustment = cell.p_adjusted / cell.p if cell.p and cell.p_adjusted else 1.0
        errors = {"p": cell.p_error, "p_adjusted": cell.p_error * adjustment}
        error = (errors | dict.fromkeys(INTERVAL_FIELDS, cell.ci_error)).get(self.field, 0)
        value = self.get_value(cell)
        return value is not None and abs(value - self.threshold) < MONTE_CARLO_ERRORS * error


@lru_cache(maxsize=1024)
def parse_conditions(texts: tuple[str, ...]) -> tuple[Condition, ...]:
    """Parse `texts`, the `require` or `inconclusive_if` list of a gate.

    Raises:
        InputError: a text is malformed, or names an unknown field.
    """
    conditions = []
    for text in texts:
        if not (match := _CONDITION.fullmatch(text)):
            raise InputError(f'expected a condition such as "ci_low > 0", got "{text}".')
        if match[1] not in FIELDS:
            raise InputError(f'a cell has no field "{match[1]}". {suggest_name(match[1], FIELDS)}')
        conditions.append(Condition(match[1], match[2], float(match[3])))
    return tuple(conditions)


def is_descriptive(gate: Gate) -> bool:
    """Return whether `gate` requires neither a confidence bound nor a small p-value."""
    return not any(condition.is_inferential for condition in parse_conditions(gate.require))


def get_claimed_sign(conditions: Sequence[Condition], cell: Cell) -> int:
    """Return the side of the null value that `conditions` claim for `cell`: by default 1."""
    if cell.alternative != "two-sided":
        return 1 if cell.alternative == "greater" else -1
    signs = {condition.sign for condition in conditions if condition.field in LOCATION_FIELDS}
    return -1 if signs == {-1} else 1


def is_undirected(gate: Gate, cell: Cell) -> bool:
    """Return whether a significant difference of either sign in `cell` would satisfy `gate`.

    A gate with `either_direction` declares that as its claim, so the result is then False.
    """
    if gate.either_direction or cell.equivalence_margin or cell.alternative != "two-sided":
        return False
    conditions = parse_conditions(gate.require)
    if not any(c.field in P_FIELDS and c.is_inferential for c in conditions):
        return False
    minimum, maximum = compute_estimate_range(cell)
    return minimum < cell.null_value < maximum and not any(
        _excludes_one_side(condition, cell.null_value) for condition in conditions
    )


def list_unconfirmed_conditions(gate: Gate, cell: Cell) -> list[Condition]:
    """Return the p-value conditions of `gate` that the interval of `cell` must also satisfy.

    A permutation test assumes symmetry or independence, so it rejects a true null value too often
    on skewed data. The list is empty if the gate itself requires the interval to exclude the null
    value, or if the plan names its test.
    """
    conditions = [c for c in parse_conditions(gate.require) if c.is_inferential]
    has_bound = any(_excludes_one_side(condition, cell.null_value) for condition in conditions)
    if has_bound or cell.method != "default" or cell.equivalence_margin:
        return []
    return [condition for condition in conditions if condition.field in P_FIELDS]


def compute_estimate_range(cell: Cell) -> tuple[float, float]:
    """Return the minimum and maximum estimate that the statistic and terms of `cell` allow."""
    span = STATISTICS[cell.statistic].span
    endpoints = [sorted(term.weight * end for end in span) for term in cell.terms]
    return sum(low for low, _ in endpoints), sum(high for _, high in endpoints)


def _excludes_one_side(condition: Condition, null_value: float) -> bool:
    if condition.field == "standardised_effect":
        return null_value == 0 and condition.sign * condition.threshold >= 0
    bounds_estimate = condition.field == "estimate" or (
        condition.field in INTERVAL_FIELDS and condition.is_inferential
    )
    return bounds_estimate and condition.sign * (condition.threshold - null_value) >= 0
