"""Estimate every cell of a family, and correct their p-values together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from harness.spec.layout import Level
from prereg.analysis.columns import Columns
from prereg.analysis.cross_fitting import compute_inflation
from prereg.analysis.samples import (
    MEANS,
    REPEAT_FACTORS,
    CellRows,
    CellSample,
    compute_item_effects,
)
from prereg.analysis.seeds import estimate_seed_means
from prereg.analysis.selection import UndefinedError
from prereg.analysis.worst_case import restore_rows
from prereg.study.locks import Cell, Family
from stats import catalog
from stats.corrections import CORRECTIONS
from stats.inference import INVERSION
from stats.sample import Options, Result, Sample

# With fewer clusters in a group, the variance between them cannot be estimated reliably.
MIN_GROUP_CLUSTERS = 8
MAX_BATCH_BYTES = 2**27


@dataclass(frozen=True)
class WorstCase:
    """A cell's results with its removed rows restored, to minimise and to maximise the estimate.

    Both have the p-values of the one that is less favourable to rejecting the null hypothesis.
    """

    lowest: CellResult
    highest: CellResult


@dataclass(frozen=True)
class CellResult:
    """A cell's figures. What is undefined is None, and `reason` says why.

    clusters:          with crossed clusters or unpaired groups, the smallest count
    ci_error, p_error: Monte Carlo standard errors
    least_p_adjusted:  the smallest adjusted p that any data could give with these clusters
    least_ci_high:     for one 0/1 rate, the ci_high of a sample without any 1, which is the
                       smallest that these clusters allow. The largest ci_low is 1 minus this.
    random_factors:    the factors whose variance between levels is part of the interval
    missing_rows:      the number of rows that the `missing` policy dropped or filled
    filtered_rows:     the number of rows that a `where` on an outcome removed
    worst_case:        set if rows were dropped or removed
    inflation:         the factor by which cross-fitting widened the interval
    threshold_p:       for each value that a gate tests, the smallest alpha at which the
                       interval excludes it. `least_threshold_p` is the smallest that is possible.
    """

    family: str
    test: str
    at: dict[str, Level]
    n: int | None = None
    clusters: int | None = None
    estimate: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    p: float | None = None
    p_adjusted: float | None = None
    standardised_effect: float | None = None
    share_improved: float | None = None
    concordant_seeds: int | None = None
    seeds: int | None = None
    statistic: str = "mean"
    null_value: float = 0.0
    interval: str = "none"
    method: str = "none"
    ci_error: float = 0.0
    p_error: float = 0.0
    least_p: float = 1.0
    least_p_adjusted: float = 1.0
    least_ci_high: float | None = None
    random_factors: list[str] = field(default_factory=list)
    missing_rows: int = 0
    filtered_rows: int = 0
    worst_case: WorstCase | None = None
    inflation: float = 1.0
    threshold_p: dict[str, float] = field(default_factory=dict, compare=False)
    least_threshold_p: float = field(default=0.0, compare=False)
    imported: bool = False
    ran: bool = True
    reason: str | None = None


type Pending = tuple[CellResult, CellSample | None, Options]
"""A cell's partial result, with the sample and the options that complete it."""


def evaluate_family(
    name: str,
    family: Family,
    seed: int,
    runs: Mapping[str, Columns],
    absent: Mapping[str, str],
    thresholds: Mapping[int, tuple[float, ...]] | None = None,
) -> list[CellResult]:
    """Return the result of each cell of the family `name`.

    Args:
        name: the family's name.
        family: its cells and settings.
        seed: the plan's seed.
        runs: the results of each finished run.
        absent: for each run without results, the reason.
        thresholds: by cell index, the values for which to compute `threshold_p`.
    """
    incomplete_indices: list[int] = []

    def prepare_cell(index: int, sign: int = 0) -> Pending:
        cell = family.cells[index]
        result = create_empty_result(name, cell)
        if reasons := [absent[run] for run in cell.runs if run in absent]:
            return replace(result, ran=False, reason=reasons[0]), None, Options()
        result = replace(result, imported=any(runs[run].run.imported for run in cell.runs))
        try:
            rows = restore_rows(cell, runs, sign) if sign else CellRows(cell, runs)
            if rows.missing_rows or rows.filtered_rows:
                result = replace(
                    result, missing_rows=rows.missing_rows, filtered_rows=rows.filtered_rows
                )
            data = rows.build_sample()
        except UndefinedError as error:
            return replace(result, reason=str(error)), None, Options()
        if rows.removed_rows and not sign:
            incomplete_indices.append(index)
        cell_thresholds = (thresholds or {}).get(index, ())
        options = build_options(cell, family, seed, data, cell_thresholds, compute_inflation(rows))
        if seeds := rows.list_seeds():
            concordant_count = _count_concordant_seeds(rows, seeds, data, options)
            result = replace(result, seeds=len(seeds), concordant_seeds=concordant_count)
        return result, data, options

    results = adjust_p_values(family, estimate_cells(map(prepare_cell, range(len(family.cells)))))
    lowest, highest = (
        estimate_cells(prepare_cell(index, sign) for index in incomplete_indices)
        for sign in (-1, 1)
    )
    worst_cases = dict(
        zip(incomplete_indices, map(WorstCase, lowest, highest, strict=True), strict=True)
    )
    return _add_worst_cases(family, results, worst_cases) if worst_cases else results


def estimate_cells(cells: Iterable[Pending]) -> list[CellResult]:
    """Complete `cells`, batching those with equal options up to MAX_BATCH_BYTES."""
    results: list[CellResult] = []
    batches: dict[tuple[str, Options], dict[int, Sample]] = defaultdict(dict)
    byte_count = 0
    for result, data, options in cells:
        results.append(_add_descriptives(result, data, options) if data else result)
        if data:
            batches[data.statistic, options][len(results) - 1] = data.sample
            byte_count += data.sample.nbytes
        if byte_count > MAX_BATCH_BYTES:
            _flush_batches(batches, results)
            byte_count = 0
    _flush_batches(batches, results)
    return results


def create_empty_result(family: str, cell: Cell) -> CellResult:
    """Return a result that identifies `cell` of `family`, and has no figures."""
    return CellResult(
        family, cell.test, cell.at, statistic=cell.statistic, null_value=cell.null_value
    )


def build_options(
    cell: Cell,
    family: Family,
    seed: int,
    data: CellSample,
    thresholds: tuple[float, ...] = (),
    inflation: float = 1.0,
) -> Options:
    """Return the inference settings for `data`, the sample of `cell` in `family`."""
    interval, method = cell.interval, cell.method
    is_exchangeable = not data.grouped and set(data.random_factors) <= set(REPEAT_FACTORS)
    if data.grouped and min(data.clusters) < MIN_GROUP_CLUSTERS:
        interval = method = "none"
        thresholds = ()
    elif cell.equivalence_margin:
        method = "default"
    elif (not is_exchangeable and method == "default") or (inflation > 1 and method != "none"):
        method = INVERSION
    return Options(
        seed=seed,
        resamples=family.resamples,
        alpha=family.alpha,
        alternative=cell.alternative,
        null_value=cell.null_value,
        interval=interval,
        test=method,
        thresholds=thresholds,
        inflation=inflation,
        equivalence_margin=None if method == "none" else cell.equivalence_margin,
    )


def group_for_correction(family: Family) -> list[list[int]]:
    """Return the indices of each group of cells in `family` that is corrected together."""
    groups: dict[tuple[Level | None, ...], list[int]] = defaultdict(list)
    for index, cell in enumerate(family.cells):
        groups[tuple(map(cell.get_level, family.correct_within))].append(index)
    return list(groups.values())


def adjust_p_values(family: Family, results: Sequence[CellResult]) -> list[CellResult]:
    """Add `p_adjusted` to `results`. A cell without a p-value stays in the family, with p = 1."""
    correct, adjusted = CORRECTIONS[family.correction], list(results)
    for indices in group_for_correction(family):
        group = [results[index] for index in indices]
        p_values = correct(np.array([1.0 if cell.p is None else cell.p for cell in group]))
        minima = correct(np.array([cell.least_p for cell in group]))
        for index, p, minimum in zip(indices, p_values.tolist(), minima.tolist(), strict=True):
            p_adjusted = None if results[index].p is None else p
            adjusted[index] = replace(
                results[index], p_adjusted=p_adjusted, least_p_adjusted=minimum
            )
    return adjusted


def _add_worst_cases(
    family: Family, results: list[CellResult], worst_cases: Mapping[int, WorstCase]
) -> list[CellResult]:
    """Attach `worst_cases`, with the family's correction applied to their weakest p-values."""
    weakest = list(results)
    for index, worst_case in worst_cases.items():
        weakest[index] = _select_weakest_test(family.cells[index], worst_case)
    adjusted, updated = adjust_p_values(family, weakest), list(results)
    for index, worst_case in worst_cases.items():
        test = adjusted[index]
        threshold_p = {
            text: _get_weakest_threshold_p(worst_case, text) for text in results[index].threshold_p
        }
        lowest, highest = (
            replace(
                bound,
                p=test.p,
                p_adjusted=test.p_adjusted,
                p_error=test.p_error,
                least_p=test.least_p,
                least_p_adjusted=test.least_p_adjusted,
                threshold_p=threshold_p,
                least_threshold_p=results[index].least_threshold_p,
                reason=bound.reason or test.reason,
            )
            for bound in (worst_case.lowest, worst_case.highest)
        )
        updated[index] = replace(results[index], worst_case=WorstCase(lowest, highest))
    return updated


def _select_weakest_test(cell: Cell, worst_case: WorstCase) -> CellResult:
    lowest, highest = worst_case.lowest, worst_case.highest
    if cell.equivalence_margin:
        return max(lowest, highest, key=lambda bound: 2.0 if bound.p is None else bound.p)
    if cell.alternative != "two-sided":
        return lowest if cell.alternative == "greater" else highest
    for bound, sign in ((lowest, 1), (highest, -1)):
        if bound.estimate is not None and sign * (bound.estimate - bound.null_value) > 0:
            return bound
    undefined = (bound for bound in (lowest, highest) if bound.p is None)
    return next(undefined, replace(lowest, p=1.0, p_error=0.0))


def _get_weakest_threshold_p(worst_case: WorstCase, threshold: str) -> float:
    for bound, sign in ((worst_case.lowest, 1), (worst_case.highest, -1)):
        if bound.estimate is not None and sign * (bound.estimate - float(threshold)) > 0:
            return bound.threshold_p.get(threshold, 1.0)
    return 1.0


def _flush_batches(
    batches: dict[tuple[str, Options], dict[int, Sample]], results: list[CellResult]
) -> None:
    while batches:
        (statistic, options), samples = batches.popitem()
        evaluated = evaluate_samples(statistic, list(samples.values()), options)
        for index, result in zip(samples, evaluated, strict=True):
            results[index] = replace(
                results[index],
                null_value=options.null_value if result.null_value is None else result.null_value,
                estimate=result.estimate,
                ci_low=result.ci_low,
                ci_high=result.ci_high,
                p=result.p,
                interval=result.interval,
                method=result.test,
                ci_error=result.ci_error,
                p_error=result.p_error,
                least_p=1.0 if result.p is None else result.least_p,
                inflation=options.inflation,
                threshold_p=dict(
                    zip(map(repr, options.thresholds), result.threshold_p, strict=False)
                ),
                least_threshold_p=result.least_threshold_p,
                reason=results[index].reason or result.reason,
            )


def evaluate_samples(statistic: str, samples: list[Sample], options: Options) -> list[Result]:
    """Evaluate `samples`. One that is invalid for `statistic` gets an undefined result."""
    try:
        return catalog.evaluate(statistic, samples, options)
    except ValueError as error:
        if len(samples) == 1:
            return [Result(None, reason=str(error))]
        return [evaluate_samples(statistic, [sample], options)[0] for sample in samples]


def compute_least_ci_high(data: CellSample, options: Options) -> float | None:
    """Return `CellResult.least_ci_high` for `data`, or None if it is not one 0/1 rate."""
    is_rate = data.statistic in MEANS and data.sample.binary and data.sample.weights == (1.0,)
    if not is_rate or data.grouped or options.interval not in ("default", "korn-graubard"):
        return None
    return float(1 - (options.alpha / 2) ** (1 / min(data.clusters)))


def _add_descriptives(result: CellResult, data: CellSample, options: Options) -> CellResult:
    reason, standardised_effect, share_improved = result.reason, None, None
    if data.grouped and min(data.clusters) < MIN_GROUP_CLUSTERS:
        reason = f"a group has fewer than {MIN_GROUP_CLUSTERS} clusters"
    if data.statistic in MEANS and not data.grouped:
        effects = compute_item_effects(data.sample)
        # Rounding error gives equal values a small spread, and zero a sign.
        tolerance = 1e-13 * np.abs(data.sample.values).max()
        spread = effects.std(ddof=1) if len(effects) > 1 else 0.0
        standardised_effect = float(effects.mean() / spread) if spread > tolerance else None
        share_improved = np.count_nonzero(effects > tolerance) / len(effects)
    return replace(
        result,
        n=data.n,
        clusters=min(data.clusters),
        standardised_effect=standardised_effect,
        share_improved=None if share_improved is None else float(share_improved),
        least_ci_high=compute_least_ci_high(data, options),
        random_factors=list(data.random_factors),
        reason=reason,
    )


def _count_concordant_seeds(
    rows: CellRows, seeds: list[Level], data: CellSample, options: Options
) -> int | None:
    """Count the `seeds` whose own estimate is on the same side of the null as that of `data`."""
    seed_means = estimate_seed_means(rows, data, seeds)
    try:
        seed_samples = (
            [rows.build_sample(seed).sample for seed in seeds] if seed_means is None else []
        )
    except UndefinedError:
        return None
    estimate_only = replace(options, interval="none", test="none", thresholds=())
    results = evaluate_samples(data.statistic, [data.sample, *seed_samples], estimate_only)
    nulls = [options.null_value if r.null_value is None else r.null_value for r in results]
    sides = np.sign(np.array([result.estimate for result in results], float) - nulls)
    seed_sides = sides[1:] if seed_means is None else np.sign(seed_means - options.null_value)
    return int(np.sum(seed_sides * sides[0] > 0))
