"""Select the pilot items and the fit-only items, from the plan's seed and the cluster names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.errors import InputError
from harness.spec.items import Table
from harness.spec.layout import Indices
from harness.spec.rng import assign_folds, shuffle_names
from prereg.analysis.columns import Columns
from prereg.plan.cells import parse_selection
from prereg.study.item_identity import ItemSet, find_duplicate_items, match_items
from prereg.study.item_tables import find_item_indices
from prereg.study.item_text import ItemText
from prereg.study.locks import DataFile, Run


def select_pilot_items(table: Table, share: float | None, seed: int) -> Indices:
    """Return the indices of the items in `share` of the clusters of `table`."""
    item_indices = np.arange(len(table))
    return (
        _sample_clusters(table, item_indices, share, seed, "pilot") if share else item_indices[:0]
    )


def find_set_aside_items(
    table: Table, file: DataFile, pilot: Indices, piloted: list[ItemSet], locked_run: Run | None
) -> Indices:
    """Return the indices of the `pilot` items, their duplicates, and all `piloted` items.

    `locked_run` keeps its split if it lacks only duplicates, which an earlier release missed.

    Raises:
        InputError: no held-out item remains.
    """
    if not len(pilot) and not piloted:
        return pilot
    text = ItemText(table, file)
    other_sets = [*piloted, ItemSet(text, pilot)]
    is_set_aside = match_items(ItemSet(text, np.arange(len(table))), other_sets)
    is_set_aside[pilot] = True
    if locked_run and locked_run.items == file:
        locked = find_item_indices(table, locked_run.set_aside)
        if np.isin(pilot, locked).all() and is_set_aside[locked].all():
            return locked
    if is_set_aside.all():
        raise InputError("pilots have used every item, so none is held out. Add fresh items.")
    return np.flatnonzero(is_set_aside)


def select_fit_items(columns: Columns, rule: Mapping[str, Any], seed: int) -> Indices | None:
    """Return the indices of the items that `rule`, a run's `fit` key, never tests, or None.

    Raises:
        InputError: `rule` cannot separate the training items from the test items.
    """
    table, item_indices = columns.table, columns.design.roles["all"]
    fields = columns.run.fields.values()
    if rule and "run" not in rule and (pair := find_duplicate_items(table, fields, item_indices)):
        raise InputError(
            f'the items "{table.ids[pair[0]]}" and "{table.ids[pair[1]]}" are the same, so one '
            "could fit what the other tests. Remove one, or put both in one cluster."
        )
    clusters = table.clusters.take(item_indices)
    fold_count = rule.get("folds", rule.get("forward", 0))
    if fold_count > (cluster_count := len(pc.unique(clusters))):
        raise InputError(f"{cluster_count} clusters cannot fill {fold_count} folds. Use fewer.")
    if "forward" in rule:
        if columns.run.task_file:
            raise InputError("`forward` is for the built-in tasks. Use `share` or `where`.")
        # These are the folds of Context.get_folds(fold_count, 0). The first is never tested.
        folds = np.array(assign_folds(clusters.to_pylist(), fold_count, seed, "folds", 0))
        first_block: Indices = item_indices[folds == 0]
        return first_block
    if "share" in rule:
        return _sample_clusters(table, item_indices, rule["share"], seed, "fit")
    if "where" not in rule:
        return None
    if non_attributes := [name for name in rule["where"] if columns.get_kind(name) != "attribute"]:
        raise InputError(f'"{non_attributes[0]}" is no column of {table.file}.')
    is_fit_item = columns.build_item_mask(parse_selection(rule["where"]))[item_indices]
    if is_fit_item.all() or not is_fit_item.any():
        raise InputError("it must select some of the items to fit, and leave some to test.")
    shared = set(table.clusters.take(item_indices[is_fit_item]).to_pylist())
    if shared := shared & set(table.clusters.take(item_indices[~is_fit_item]).to_pylist()):
        raise InputError(
            f'the cluster "{min(shared)}" would both fit and be tested. Keep it whole.'
        )
    return item_indices[is_fit_item]


def _sample_clusters(
    table: Table, items: Indices, share: float, seed: int, purpose: str
) -> Indices:
    clusters = table.clusters.take(items)
    names = shuffle_names(clusters.to_pylist(), seed, purpose)
    if len(names) < 2:
        raise InputError(f"one cluster cannot be split into {purpose} items and others.")
    count = min(max(round(share * len(names)), 1), len(names) - 1)
    selected: Indices = items[np.asarray(pc.is_in(clusters, pa.array(names[:count])))]
    return selected
