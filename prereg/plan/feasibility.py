"""Evaluate a cell on the design alone, before there are results."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from harness.errors import InputError
from prereg.analysis.columns import Columns
from prereg.analysis.cross_fitting import compute_inflation
from prereg.analysis.families import (
    MIN_GROUP_CLUSTERS,
    CellResult,
    build_options,
    compute_least_ci_high,
    create_empty_result,
)
from prereg.analysis.samples import CellRows
from prereg.analysis.selection import UndefinedError
from prereg.study.locks import Cell, Family
from stats import catalog
from stats.sample import Options, Sample
lazy from stats.estimators.thresholds import INTERVAL_NAME, bound_quantile
lazy from stats.resampling.clusters import ClusterDesign


def summarize_cell(
    name: str, family: Family, cell: Cell, runs: Mapping[str, Columns]
) -> CellResult:
    """Return the counts and minimum p of `cell`, before eligibility or filters remove items.

    Raises:
        InputError: the design gives the cell no rows.
    """
    try:
        rows = CellRows(cell, runs)
        data = rows.build_sample()
        for seed in rows.list_seeds()[:1]:
            rows.build_sample(seed)
    except UndefinedError as error:
        raise InputError(f"{error}.") from None
    options = build_options(cell, family, 0, data, inflation=compute_inflation(rows))
    has_small_group = data.grouped and min(data.clusters) < MIN_GROUP_CLUSTERS
    summary = replace(
        create_empty_result(name, cell),
        reason=f"each group needs {MIN_GROUP_CLUSTERS} clusters" if has_small_group else None,
        statistic=data.statistic,
        n=data.n,
        clusters=min(data.clusters),
        seeds=len(rows.list_seeds()) or None,
        # Without results, only a proportion is known to be a 0/1 rate.
        least_ci_high=compute_least_ci_high(data, options)
        if data.statistic == "proportion"
        else None,
        random_factors=list(data.random_factors),
        interval=options.interval,
        method=options.test,
        least_p=catalog.compute_min_p(data.statistic, data.clusters, len(cell.terms), options),
    )
    if shortage := data.describe_label_shortage():
        reason = f"{shortage}. Raise the share in `labelled`"
        return replace(summary, interval="none", method="none", reason=reason)
    if data.statistic == "quantile" and not _can_bound_quantile(data.sample, options):
        reason = (
            f"{summary.clusters:,} clusters are too few to bound the "
            f"{cell.parameters['quantile']} quantile. Add clusters, or choose a less extreme one"
        )
        return replace(summary, interval="none", reason=reason)
    return summary


def _can_bound_quantile(sample: Sample, options: Options) -> bool:
    """Return whether any values could give the quantile of `sample` a finite interval."""
    if options.interval not in ("default", INTERVAL_NAME):
        return True
    # With equal values no item lies beyond the quantile, which gives the tightest bound.
    values, level = np.zeros(sample.values.shape[-1]), float(sample.parameters["quantile"])
    bounds = bound_quantile(values, level, ClusterDesign(sample.clusters))(options.alpha / 2)
    return bool(np.isfinite(np.clip(bounds, *sample.value_range)).all())
