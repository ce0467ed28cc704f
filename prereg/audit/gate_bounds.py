"""Bound the discrepancy of each gate's cells, and decide whether its verdict survives the bound."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from statistics import NormalDist
from typing import Any

import numpy as np
lazy from scipy.special import stdtrit

from harness.spec.layout import Level
from prereg.analysis.conditions import LOCATION_FIELDS, parse_conditions
from prereg.analysis.families import CellResult, WorstCase
from prereg.analysis.gates import evaluate_gates
from prereg.audit.contrasts import CellContrast, Discrepancy
from prereg.audit.gated_cells import GatedCell, GateVersion
from prereg.audit.sensitivity import bound_missed_rows, count_fragile_seeds, measure_fragile_share
from replay.sampling import CONFIDENCE

# A sample this many times larger halves the sampling error.
SAMPLE_GROWTH = 4
SIGN_FIELDS = {"share_improved", "concordant_seeds"}

_NORMAL = NormalDist()


@dataclass(frozen=True)
class GateReplay:
    """What replay shows about one entry of a gate.

    A figure is None where no item was sampled, or the cell's values come from a fit of 16-bit rows.

    discrepancy:       stored less replayed, on the deciding cell's contrast and in its units
    discrepancy_bound: an upper confidence bound on the absolute discrepancy
    sampled_bound:     the part of that bound that remains if unsampled rows are like sampled ones
    robust:            whether the verdict survives shifting each cell by its own bound
    items_sampled:     the items of the deciding cell that the bound is based on
    cells_sampled:     how many of the entry's `cells` have a sampled item
    next_sample:       a larger `--replay` count, which should give a bound of about `next_bound`.
                       Where the verdict is not robust, it is the first that should make it so.
    """

    name: str
    at: dict[str, Level]
    verdict: str
    lock: str
    attempts: dict[str, int]
    discrepancy: float | None
    discrepancy_bound: float | None
    sampled_bound: float | None
    robust: bool
    items_sampled: int
    cells: int
    cells_sampled: int
    next_sample: int | None
    next_bound: float | None


@dataclass(frozen=True)
class _Bound:
    """The terms of a cell's bound. `noise` falls as 1/sqrt(n), and `missed` as 1/n.

    missed:       the shift from altered rows that the sample could have missed
    missed_share: the largest share of the cell's items that those rows belong to
    near_share:   the share of items whose effect is within the sampled errors of 0
    near_seeds:   how many seeds have an estimate within the bound of the null value
    """

    discrepancy: float
    noise: float = 0.0
    missed: float = 0.0
    missed_share: float = 0.0
    near_share: float = 0.0
    near_seeds: int = 0

    def project(self, growth: float) -> float:
        """Return the bound for a sample that is `growth` times larger, if its errors are noise."""
        if not (self.noise or self.missed):
            return abs(self.discrepancy)
        return (abs(self.discrepancy) + self.noise) / math.sqrt(growth) + self.missed / growth


def bound_gates(
    versions: Sequence[GateVersion],
    discrepancies: Mapping[CellContrast, Discrepancy],
    sample_size: int,
    population: int,
) -> list[GateReplay]:
    """Return a result for each entry of `versions`, from `sample_size` of `population` rows."""
    results = [
        (version, result)
        for version in versions
        for result in _bound_entries(version, discrepancies, sample_size, population)
    ]
    fragile_levels = defaultdict(list)
    for _, result in results:
        if not result.robust:
            fragile_levels[result.lock, result.name].append(result.at)

    def has_fragile_prerequisite(version: GateVersion, result: GateReplay) -> bool:
        return any(
            all(result.at.get(key, level) == level for key, level in at.items())
            for name in version.lock.list_required_gates(version.name)[1:]
            for at in fragile_levels[result.lock, name]
        )

    return [
        replace(result, robust=False) if has_fragile_prerequisite(version, result) else result
        for version, result in results
    ]


def _bound_entries(
    version: GateVersion,
    discrepancies: Mapping[CellContrast, Discrepancy],
    sample_size: int,
    population: int,
) -> Iterator[GateReplay]:
    bounds: dict[GatedCell, _Bound] = {}
    for entry in version.entries:
        bounds |= _bound_cells(entry.cells, discrepancies)
    gate = version.lock.gates[version.name]
    if {c.field for c in parse_conditions((*gate.require, *gate.inconclusive_if))} & SIGN_FIELDS:
        bounds = {c: _bound_signs(c, b, discrepancies[c.contrast]) for c, b in bounds.items()}
    find_overturned = cache(partial(_find_overturned, version, bounds))
    for entry in version.entries:
        result, item_count = entry.result, discrepancies[entry.deciding.contrast].item_count
        deciding = bounds.get(entry.deciding) if item_count else None
        levels, sampled_count = (
            tuple(result.at.values()),
            sum(c in bounds or bool(discrepancies[c.contrast].item_count) for c in entry.cells),
        )
        # A pass needs a bound on every cell. Any other verdict needs one on its deciding cell.
        decisive = entry.cells if result.verdict == "pass" else [entry.deciding]
        growth = SAMPLE_GROWTH
        while growth * sample_size < population and levels in find_overturned(growth):
            growth *= SAMPLE_GROWTH
        next_sample = min(growth * sample_size, population) if sample_size < population else None
        if discrepancies[entry.deciding.contrast].is_fitted:
            next_sample = None
        yield GateReplay(
            name=result.name,
            at=result.at,
            verdict=result.verdict,
            lock=result.lock,
            attempts=result.attempts,
            discrepancy=deciding.discrepancy if deciding else None,
            discrepancy_bound=deciding.project(1) if deciding else None,
            sampled_bound=abs(deciding.discrepancy) + deciding.noise if deciding else None,
            robust=bounds.keys() >= set(decisive) and levels not in find_overturned(1),
            items_sampled=item_count,
            cells=len(entry.cells),
            cells_sampled=sampled_count,
            next_sample=next_sample,
            next_bound=deciding.project(next_sample / sample_size)
            if deciding and next_sample
            else None,
        )


def _bound_cells(
    cells: Sequence[GatedCell], discrepancies: Mapping[CellContrast, Discrepancy]
) -> dict[GatedCell, _Bound]:
    """Cells with the same units share an estimate of the noise, since each has few items."""
    pooled: dict[Hashable, list[float]] = defaultdict(list)
    for cell in cells:
        pooled[cell.units] += discrepancies[cell.contrast].errors.tolist()
    pools = {units: (len(e), float(np.mean(np.square(e)))) for units, e in pooled.items() if e}
    bounds = {}
    for cell in cells:
        discrepancy = discrepancies[cell.contrast]
        if not cell.contrast.strata:
            bounds[cell] = _Bound(0.0)  # its rows are imported, and taken as given
        elif discrepancy.is_fitted:
            continue
        elif discrepancy.exact is not None:
            bounds[cell] = _Bound(discrepancy.exact)
        elif count := len(discrepancy.errors):
            pool_size, pooled_variance = pools[cell.units]
            variance = max(pooled_variance, float(np.mean(discrepancy.errors**2)))
            noise = float(stdtrit(pool_size, (1 + CONFIDENCE) / 2)) * math.sqrt(variance / count)
            missed = bound_missed_rows(cell.contrast, discrepancy.missable)
            bounds[cell] = _Bound(float(discrepancy.errors.mean()), noise, missed)
    return bounds


def _bound_signs(cell: GatedCell, bound: _Bound, discrepancy: Discrepancy) -> _Bound:
    """Add to `bound` the terms of the fields that count signs, which a tiny error can change."""
    error, result = float(np.abs(discrepancy.errors).max(initial=0)), cell.result
    if result.share_improved is not None:
        bound = replace(
            bound,
            missed_share=sum(discrepancy.missable) / (result.n or 1),
            near_share=measure_fragile_share(cell.contrast, error),
        )
    if result.concordant_seeds is not None:
        seed_error = max(error, (result.seeds or 1) * bound.project(1))
        bound = replace(bound, near_seeds=count_fragile_seeds(cell.contrast, seed_error))
    return bound


def _find_overturned(
    version: GateVersion, bounds: Mapping[GatedCell, _Bound], growth: float
) -> set[tuple[Level, ...]]:
    """Return the levels whose verdict changes when each cell moves by its projected bound."""
    names = version.lock.list_required_gates(version.name)
    lock = replace(version.lock, gates={name: version.lock.gates[name] for name in names})
    verdicts = {tuple(e.result.at.values()): e.result.verdict for e in version.entries}
    overturned = set()
    for direction, evidence in product((-1, 1), repeat=2):
        cells = {family: list(results) for family, results in version.evaluated.items()}
        for cell, bound in bounds.items():
            family, index = cell.member
            shift = direction * cell.direction * bound.project(growth)
            shifted = _shift_result(cell.result, cell, shift, evidence)
            cells[family][index] = _shift_signs(shifted, bound, growth, evidence)
        # A cell without a bound could have any value, so it must not be what upholds a failure.
        for entry in version.entries:
            family, index = entry.deciding.member
            for cell in (cell for cell in entry.cells if cell not in bounds):
                cells[cell.member[0]][cell.member[1]] = cells[family][index]
        for decision in evaluate_gates(lock, cells)[version.name]:
            if verdicts.get(levels := tuple(decision.at.values())) != decision.verdict:
                overturned.add(levels)
    return overturned


def _shift_result(result: CellResult, cell: GatedCell, shift: float, evidence: int) -> CellResult:
    """Move the estimate and interval by `shift`, and the p-values by a normal approximation.

    `evidence` is 1 for the p-values of a shift away from the null value, and -1 for one toward it.
    """
    if result.estimate is None or not shift:
        return result
    changes: dict[str, Any] = {
        name: value + shift
        for name in LOCATION_FIELDS
        if (value := getattr(result, name)) is not None
    }
    if result.standardised_effect and result.estimate:
        changes["standardised_effect"] = result.standardised_effect * (1 + shift / result.estimate)
    if worst := result.worst_case:
        changes["worst_case"] = WorstCase(
            *(_shift_result(case, cell, shift, evidence) for case in (worst.lowest, worst.highest))
        )
    sides = 2 if cell.contrast.cell.alternative == "two-sided" else 1
    if result.ci_low is not None and result.ci_high is not None:
        standard_error = (result.ci_high - result.ci_low) / (2 * _to_z(cell.alpha, 2))
    else:
        z = _to_z(result.p or 1.0, sides)
        standard_error = abs((result.estimate - result.null_value) / z) if z else 0.0
    z_shift = evidence * (abs(shift) / standard_error if standard_error else math.inf)
    if result.p and result.p_adjusted:
        changes["p"] = _shift_p(result.p, z_shift, sides)
        changes["p_adjusted"] = min(result.p_adjusted * changes["p"] / result.p, 1.0)
    changes["threshold_p"] = {key: _shift_p(p, z_shift, 2) for key, p in result.threshold_p.items()}
    return replace(result, **changes)


def _shift_signs(result: CellResult, bound: _Bound, growth: float, sign: int) -> CellResult:
    """Raise (`sign` 1) or lower (-1) the fields of `result` that count signs."""
    if result.share_improved is not None:
        share = result.share_improved + sign * (bound.near_share + bound.missed_share / growth)
        result = replace(result, share_improved=min(max(share, 0.0), 1.0))
    if result.concordant_seeds is not None:
        count = result.concordant_seeds + sign * bound.near_seeds
        result = replace(result, concordant_seeds=min(max(count, 0), result.seeds or count))
    return result


def _to_z(p: float, sides: int) -> float:
    return -_NORMAL.inv_cdf(min(max(p / sides, 1e-300), 1 - 1e-12))


def _shift_p(p: float, z_shift: float, sides: int) -> float:
    return min(sides * _NORMAL.cdf(-_to_z(p, sides) - z_shift), 1.0)
