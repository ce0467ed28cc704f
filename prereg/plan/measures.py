"""Compile the keys of a run that define measures: `derive`, `ranges` and `stacks`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from harness.errors import InputError
from harness.spec.layout import Level
from prereg.analysis.columns import Columns
from prereg.analysis.derived import COUNTING_OPERATIONS, has_text_labels, infer_range, parse_labels
from prereg.study.item_tables import RESERVED_NAMES
from prereg.study.locks import Derivation, Run


def add_derived_measures(run: Run, specs: Mapping[str, Any]) -> Run:
    """Return `run` with the derivations in `specs`, and the ranges and labels that they imply."""
    run = replace(run, derived={name: _parse_derivation(spec) for name, spec in specs.items()})
    ranges, labels = dict(run.ranges), dict(run.labels)
    try:
        names = run.sort_derived()
    except ValueError as error:
        raise InputError(str(error)) from None
    for name in names:
        derivation = run.derived[name]
        low, high = infer_range(derivation, ranges.get(derivation.measure, (None, None)))
        is_measure = any(run.list_inputs(name)[0] in stage.measures for stage in run.stages)
        if is_measure and low != high:
            ranges.setdefault(name, (low, high))
        is_imported = run.imported and derivation.measure in run.stages[0].measures
        if is_imported and has_text_labels(derivation):
            known = labels.get(derivation.measure, ())
            labels[derivation.measure] = tuple(sorted({*known, *derivation.values}))
    return replace(run, ranges=ranges, labels=labels)


def check_derived_measure(columns: Columns, name: str) -> None:
    """Raise InputError if the derived measure `name` cannot be computed from `columns`."""
    run, derivation = columns.run, columns.run.derived[name]
    source = derivation.measure
    attributes = columns.table.columns.column_names
    if name in (*columns.design.measures, *columns.factors, *attributes, *RESERVED_NAMES):
        raise InputError(f'the name "{name}" is already in use. Choose another.')
    keys: dict[Level, str] = {}
    for label, key in zip(derivation.values, parse_labels(derivation.values), strict=True):
        if derivation.values[keys.setdefault(key, label)] != derivation.values[label]:
            raise InputError(
                f'the keys "{keys[key]}" and "{label}" of `values` match the same rows, but give '
                "different numbers. Remove one."
            )
    if columns.get_kind(source) == "factor" or source in run.stacks:
        raise InputError(f'the input must be a measure or an attribute, got "{source}".')
    if columns.get_kind(source) == "attribute":
        if derivation.over:
            raise InputError(f'a reduction needs a measure, got the attribute "{source}".')
        columns.get_numbers(name)
        return
    columns.find_stages([name])
    if source in run.labels:
        if derivation.operation != "map" or derivation.values.keys() != set(run.labels[source]):
            raise InputError(
                f'"{source}" holds the labels {", ".join(run.labels[source])}. Derive from it '
                "with a `map` whose `values` list them all."
            )
    elif has_text_labels(derivation):
        raise InputError(f'"{source}" holds numbers, so the keys of `values` must be numbers.')


def _parse_derivation(spec: Mapping[str, Any]) -> Derivation:
    if "log" in spec:
        return Derivation("log", spec["log"])
    if "map" in spec:
        values = {label: float(value) for label, value in sorted(spec["values"].items())}
        return Derivation("map", spec["map"], values=values)
    for operation in COUNTING_OPERATIONS:
        if operation in spec:
            return Derivation(operation, spec["measure"], spec["over"], int(spec[operation]))
    return Derivation(spec["reduce"], spec["measure"], spec["over"])


def parse_range(low: float | None, high: float | None) -> tuple[float | None, float | None]:
    """Return `low` and `high` as floats. None means unbounded."""
    return None if low is None else float(low), None if high is None else float(high)


def check_ranges(columns: Columns) -> None:
    """Raise InputError for an empty range, or one that names no measure of `columns`."""
    for name, (low, high) in columns.run.ranges.items():
        if (kind := columns.get_kind(name)) != "measure":
            raise InputError(f'`ranges` takes measures, got the {kind} "{name}". Remove it.')
        if low is not None and high is not None and low >= high:
            raise InputError(
                f'the range of "{name}" must be [minimum, maximum] with minimum < maximum, got '
                f"[{low:g}, {high:g}]."
            )


def check_stacks(columns: Columns) -> None:
    """Raise InputError for a stack that cannot be computed from `columns`."""
    for name, parts in columns.run.stacks.items():
        if name in (*columns.design.measures, *columns.factors, *columns.run.derived):
            raise InputError(f'"{name}" is already in use. Give the stack another name.')
        for part in parts:
            if (
                part in (*columns.run.stacks, *columns.run.labels)
                or columns.get_kind(part) == "factor"
            ):
                raise InputError(f'a stack sums measures and attributes, and "{part}" is neither.')
        columns.find_stages([name])
