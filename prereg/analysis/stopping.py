"""A run's `stop_if`: it ends when the mean of a measure in a complete group exceeds a limit."""

import numpy as np

from harness.errors import InputError
from prereg.analysis.columns import Columns
from prereg.analysis.conditions import RELATIVE_TOLERANCE


def get_stop_reason(columns: Columns) -> str | None:
    """Return why the run of `columns` must stop, or None. Without results, validate the rule.

    Only complete groups count, so the result does not depend on when the rule is evaluated.

    Raises:
        InputError: the rule names an unknown measure, groups by a measure, or selects no row.
    """
    rule, results = columns.run.stop_if, columns.results
    if rule is None:
        return None
    if rule.measure not in columns.design.measures:
        columns.get_kind(rule.measure)
        raise InputError(f'"{rule.measure}" is not a measure of the run.')
    if measures := [n for n in (*rule.where, *rule.for_each) if columns.get_kind(n) == "measure"]:
        raise InputError(
            f'"{measures[0]}" is a measure. Select and group by factors or attributes.'
        )
    stages = columns.find_stages([rule.measure])
    stage = stages[0]
    if results and not results.list_parts(stage):
        return None
    stage_items = columns.find_items(stages)
    indices = np.flatnonzero(columns.build_item_mask(rule.where)[stage_items])
    items, conditions = stage_items[indices], columns.select_conditions(stage, rule.where)
    if not (results or (len(items) and len(conditions))):
        raise InputError("it selects no row.")

    groups = np.zeros((len(items), len(conditions)), dtype=np.int64)
    for name in rule.for_each:
        is_factor = name in stage.grid.factors
        codes = (
            stage.grid.codes[name][conditions]
            if is_factor
            else columns.get_codes(name)[items, None]
        )
        groups = groups * (codes.max(initial=0) + 1) + codes
    if results is None or not groups.size:
        return None
    _, first_rows, groups = np.unique(groups.ravel(), return_index=True, return_inverse=True)
    rows = (indices[:, None] * stage.grid.size + conditions).ravel()
    values = columns.read_values(rule.measure, stage, items, conditions).ravel()
    is_defined = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        means = np.bincount(groups, np.where(is_defined, values, 0)) / np.bincount(
            groups, is_defined
        )
    for missing_range in results.find_missing_ranges(stage):
        means[groups[(missing_range.start <= rows) & (rows < missing_range.stop)]] = np.nan
    limit = rule.above + RELATIVE_TOLERANCE * abs(rule.above)
    if not (exceeding := np.flatnonzero(means > limit)).size:
        return None

    item, condition = divmod(int(first_rows[exceeding[0]]), len(conditions))
    row = columns.table.items[items[item]]
    levels = {**row.values, "item": row.id, **stage.grid.get_levels(conditions[condition])}
    at = "".join(f", {name}={levels[name]}" for name in rule.for_each)
    return f"the mean of {rule.measure} is {means[exceeding[0]]:.4g}, above {rule.above:g}{at}"
