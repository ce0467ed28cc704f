"""Look up one run's factors, measures and attributes by name.

Without results, every measure reads as zero. `check` uses that to validate cells before the lock.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.errors import InputError, suggest_name
from harness.results.reader import AttemptResults
from harness.spec.items import RunDesign
from harness.spec.layout import ITEMS, Indices, Level, StageLayout
from prereg import readers
from prereg.analysis.derived import parse_labels, reduce_stage, reduce_values, transform_values
from prereg.analysis.level_index import LevelIndex
from prereg.study.item_tables import read_required_texts
from prereg.study.locks import Cell, RowSource, Run, Selection, Selector, ValueFilter, to_tuple
from stats.sample import Floats

type Mask = NDArray[np.bool_]


class Columns:
    """The columns of `run`. A stack or a derived measure is read like a stored one."""

    def __init__(self, run: Run, design: RunDesign, results: AttemptResults | None = None) -> None:
        self.run, self.design, self.results = run, design, results
        self.table = design.tables[ITEMS]
        self.factors = {name for stage in design.stages.values() for name in stage.grid.factors}
        self.find_attribute = cache(partial(readers.find_column, self.table.columns))
        self.get_codes, self.get_numbers = cache(self._encode_column), cache(self._parse_column)
        self.match_selector = cache(self._match_selector)
        self._get_stack, self._get_derived = cache(self._compute_stack), cache(self._derive_values)
        self._get_stage = cache(self._find_stage)
        self._get_attribute_index = cache(self._build_attribute_index)
        self._factor_indexes: dict[tuple[int, str], LevelIndex] = {}
        self._get_stages = cache(self._find_stages)

    def get_kind(self, name: str) -> Literal["factor", "measure", "attribute"]:
        """Return what `name` refers to. Raise InputError if the run has no such column."""
        if name in self.factors:
            return "factor"
        if name in self.run.derived and name not in self.design.measures:
            return self.get_kind(self.run.derived[name].measure)
        if name in self.design.measures or name in self.run.stacks:
            return "measure"
        if name == "item" or self.is_attribute(name):
            return "attribute"
        attributes = ["item", *self.table.columns.column_names]
        known = [*sorted(self.factors), *self.design.measures, *self.run.stacks, *attributes]
        raise InputError(
            f'"{name}" is not a factor, measure or attribute. '
            f"{suggest_name(name, [*known, *self.run.derived])}"
        )

    def is_attribute(self, name: str) -> bool:
        """Return whether `name` selects a column of the items file, or a dotted path in one."""
        if name in self.table.columns.column_names:
            return True
        if name in self.run.derived:
            return self.get_kind(name) == "attribute"
        is_defined = name in ("run", "item", *self.factors, *self.design.measures, *self.run.stacks)
        return not is_defined and self.find_attribute(name) is not None

    def is_binary_average(self, name: str) -> bool:
        """Return whether `name` is derived as the mean or the median of a 0/1 measure."""
        derivation = self.run.derived.get(name)
        if not (self.results and derivation and derivation.operation in ("mean", "median")):
            return False
        values = self._read_measure(derivation.measure)
        is_binary = np.all((values == 0) | (values == 1), where=~np.isnan(values))
        return bool(is_binary) or self.is_binary_average(derivation.measure)

    def list_columns_read(self, cell: Cell, source: RowSource) -> list[str]:
        """Return the columns that `cell` reads from `source`, then the measures that filter it."""
        selecting = [name for name in (*source.where, *cell.statistic_per) if name != "run"]
        names = [
            *cell.list_columns(source),
            *(n for n in selecting if self.get_kind(n) == "measure"),
        ]
        for name in names:
            self.get_kind(name)
            if name in self.run.labels:
                raise InputError(
                    f'"{name}" holds labels, and a test needs numbers. Name the measure that '
                    "`derive` maps it to."
                )
        return list(dict.fromkeys(names))

    def find_stages(self, names: Iterable[str]) -> list[StageLayout]:
        """Return the layouts of the measures in `names`. The first has every other's factors."""
        return self._get_stages(tuple(names))

    def _find_stages(self, names: tuple[str, ...]) -> list[StageLayout]:
        parts = [part for name in names for part in self.run.stacks.get(name, (name,))]
        layouts = [self._get_stage(part) for part in parts if self.get_kind(part) == "measure"]
        if not layouts:
            raise InputError(
                f"a test needs a measure. {suggest_name(parts[0], self.design.measures)}"
            )
        distinct = {(stage.name, *stage.grid.factors): stage for stage in layouts}
        stages = sorted(distinct.values(), key=lambda stage: -len(stage.grid.factors))
        for stage in stages:
            if stage.over != ITEMS:
                raise InputError(f'the stage "{stage.name}" has no row for each item to test.')
            if not stage.grid.factors.keys() <= stages[0].grid.factors.keys():
                raise InputError(f'"{stage.name}" and "{stages[0].name}" have different factors.')
        return stages

    def find_items(self, stages: Sequence[StageLayout]) -> Indices:
        """Return the indices of the items that have rows in all of `stages`."""
        get_items = (
            self.results.get_item_indices if self.results else self.design.get_candidate_items
        )
        items = get_items(stages[0])
        for stage in stages[1:]:
            items = np.intersect1d(items, get_items(stage), assume_unique=True)
        return items

    def select_conditions(
        self, stage: StageLayout, where: Selection, among: Indices | None = None
    ) -> Indices:
        """Return the conditions of `stage` that match `where`, as indices into `among` if given."""
        lookups = {}
        for name, selector in where.items():
            if self.get_kind(name) == "factor":
                if name not in stage.grid.factors:
                    raise InputError(f'"{name}" is not a factor of these measures. Remove it.')
                index = self._get_factor_index(stage, name)
                lookups[name] = index, index.get_code(selector)
        conditions = among
        if conditions is None:
            groups = [index.get_rows(code) for index, code in lookups.values() if code is not None]
            conditions = min(groups, key=len) if groups else np.arange(stage.grid.size)
        keep = np.ones(len(conditions), dtype=np.bool_)
        for name, (index, code) in lookups.items():
            codes = index.codes[conditions]
            if code is None:
                keep &= build_level_mask(name, stage.grid.factors[name], where[name])[codes]
            else:
                keep &= codes == code
        return conditions[keep] if among is None else np.flatnonzero(keep)

    def select_items(self, stages: Sequence[StageLayout], where: Selection) -> Indices:
        """Return the items that have rows in all of `stages`, and match `where`'s attributes."""
        items = self.find_items(stages)
        attributes = {k: v for k, v in where.items() if self.get_kind(k) == "attribute"}
        groups = {}
        for name, selector in attributes.items():
            index = self._get_attribute_index(name)
            if (code := index.get_code(selector)) is not None:
                groups[name] = index.get_rows(code)
        if groups and len(items):
            candidates = min(groups.values(), key=len)
            items = candidates[
                items.take(items.searchsorted(candidates), mode="clip") == candidates
            ]
        for name, selector in attributes.items():
            items = items[self.match_items(name, selector, items)]
        return items

    def match_items(self, name: str, selector: Selector, items: Indices) -> Mask:
        """Return which of `items` have a value of the attribute `name` that matches `selector`."""
        index = self._get_attribute_index(name)
        if (code := index.get_code(selector)) is None:
            return self.match_selector(name, selector)[items]
        return np.asarray(index.codes[items] == code)

    def build_item_mask(self, where: Selection) -> Mask:
        """Return which items of the file match the attributes in `where`."""
        keep = np.ones(len(self.table), dtype=np.bool_)
        for name, selector in where.items():
            if self.get_kind(name) == "attribute":
                keep &= self.match_selector(name, selector)
        return keep

    def build_labelled_mask(self, names: Iterable[str]) -> Mask:
        """Return which items of the file were drawn to have every `labelled` input of `names`."""
        keep = np.ones(len(self.table), dtype=np.bool_)
        for stored in (stored for name in names for stored in self.run.list_inputs(name)):
            if clusters := self.run.labelled.get(stored):
                keep &= np.asarray(pc.is_in(self.table.clusters, pa.array(clusters)))
        return keep

    def read_values(
        self, name: str, stage: StageLayout, items: Indices, conditions: Indices
    ) -> Floats:
        """Return `name` as `items` x `conditions` of `stage`, repeated over factors it lacks."""
        shape = len(items), len(conditions)
        if self.get_kind(name) == "factor":
            raise InputError(f'"{name}" is a factor, expected a measure or an attribute.')
        if self.get_kind(name) == "attribute":
            return np.broadcast_to(self.get_numbers(name)[items, None], shape)
        stages = self.find_stages([name])
        if stages[0].grid is not stage.grid:
            conditions = _project_conditions(conditions, stage, stages[0])
        if self.results is None:
            return np.broadcast_to(0.0, shape)
        values = self._get_stack(name) if name in self.run.stacks else self._read_measure(name)
        return values[self.find_items(stages).searchsorted(items)[:, None], conditions]

    def list_levels(self, name: str, where: Selection) -> list[Level]:
        """Return the distinct values of the attribute `name` in the test items matching `where`."""
        tested = self.design.roles["test"]
        attributes = {k: v for k, v in where.items() if self.is_attribute(k)}
        values = self._get_column(name).take(tested[self.build_item_mask(attributes)[tested]])
        return _list_distinct(name, values)

    def describe_item(self, item: int) -> str:
        """Return the location of the item at index `item`, for a message."""
        return f'{self.table.file}, item "{self.table.ids[item]}"'

    def _get_factor_index(self, stage: StageLayout, name: str) -> LevelIndex:
        # A grid is not hashable. Its id is stable, because this object keeps its stage alive.
        if (key := (id(stage.grid), name)) not in self._factor_indexes:
            self._factor_indexes[key] = LevelIndex(stage.grid.factors[name], stage.grid.codes[name])
        return self._factor_indexes[key]

    def _build_attribute_index(self, name: str) -> LevelIndex:
        column = self._get_column(name)
        levels = _list_distinct(name, column)
        return LevelIndex(levels, readers.to_codes(column, levels, f'"{name}"'))

    def _find_stage(self, name: str) -> StageLayout:
        """Return the layout of the stored or derived measure `name`."""
        if name in self.design.measures:
            return self.design.measures[name]
        derivation = self.run.derived[name]
        stage = self._get_stage(derivation.measure)
        return reduce_stage(derivation, stage) if derivation.over else stage

    def _read_measure(self, name: str) -> Floats:
        assert self.results is not None
        is_stored = name in self.design.measures
        return self.results.read_values(name) if is_stored else self._get_derived(name)

    def _derive_values(self, name: str) -> Floats:
        derivation = self.run.derived[name]
        values = self._read_measure(derivation.measure)
        if derivation.over:
            stage = self._get_stage(derivation.measure)
            return reduce_values(derivation, values, stage, self._get_stage(name))
        return transform_values(derivation, values, self.run.labels.get(derivation.measure, ()))

    def _derive_attribute(self, name: str) -> Floats:
        derivation = self.run.derived[name]
        source, labels = derivation.measure, tuple(derivation.values)
        is_empty = np.asarray(readers.to_texts(self._get_column(source), source).is_null())
        inputs = self._match_labels(source, labels) if labels else self.get_numbers(source)
        values = transform_values(derivation, inputs, labels)
        if (is_invalid := np.isnan(values) & ~is_empty).any():
            index = int(np.argmax(is_invalid))
            expected = f"one of {', '.join(labels)}" if labels else "a number above 0"
            raise InputError(
                f'{self.describe_item(index)}: "{source}" is "{self._get_column(source)[index]}", '
                f"expected {expected}."
            )
        return values

    def _match_labels(self, name: str, labels: Sequence[str]) -> Floats:
        """Return the index in `labels` of each item's value of the attribute `name`, or -1."""
        column = self._get_column(name)
        return readers.to_codes(column, parse_labels(labels), f'"{name}"').astype(np.float64)

    def _get_column(self, name: str) -> pa.Array:
        if name in self.run.derived:
            return pa.array(self._derive_attribute(name), from_pandas=True)
        return self.table.ids if name == "item" else self.find_attribute(name)

    def _encode_column(self, name: str) -> Indices:
        """Code the attribute `name` by the rank of its text, which row order does not change."""
        if self.get_kind(name) != "attribute":
            raise InputError(f'"{name}" is no column of {self.table.file}, and must be one.')
        texts = read_required_texts(
            pa.table({name: self._get_column(name)}), self.describe_item, name
        )
        encoded = pc.dictionary_encode(texts)
        ranks = pc.rank(encoded.dictionary).take(encoded.indices)
        return np.asarray(ranks, dtype=np.int64) - 1

    def _parse_column(self, name: str) -> Floats:
        decimal = self.run.items.decimal
        column = self._get_column(name)
        return readers.to_numbers(
            column, self.describe_item, name, allow_missing=True, decimal=decimal
        )

    def _match_selector(self, name: str, selector: Selector) -> Mask:
        named = selector.excluded if isinstance(selector, ValueFilter) else to_tuple(selector)
        levels = [str(level) for level in named] if name == "item" else named
        column, decimal = self._get_column(name), self.run.items.decimal
        codes = readers.to_codes(column, levels, f'"{name}"', decimal=decimal)
        if unused := sorted(set(range(len(levels))) - set(np.unique(codes).tolist())):
            level = levels[unused[0]]
            raise InputError(
                f'no item has {name} "{level}". {suggest_name(level, self.list_levels(name, {}))}'
            )
        if not isinstance(selector, ValueFilter):
            return codes >= 0
        bounded = selector.above is not None or selector.below is not None
        return (codes < 0) & (
            _is_within_bounds(self.get_numbers(name), selector) if bounded else True
        )

    def _compute_stack(self, name: str) -> Floats:
        """Return the sum of the parts of the stack `name`, each z-scored over the run's rows."""
        stages = self.find_stages([name])
        grid = self.find_items(stages), np.arange(stages[0].grid.size)
        is_drawn = self.build_labelled_mask([name])[grid[0], None]
        parts = (
            np.where(is_drawn, self.read_values(part, stages[0], *grid), np.nan)
            for part in self.run.stacks[name]
        )
        scores = [(part - np.nanmean(part)) / (np.nanstd(part) or 1.0) for part in parts]
        return np.asarray(np.sum(scores, axis=0))


def is_same_level(a: Level, b: Level) -> bool:
    """Return whether `a` and `b` name one level. A mapping's keys are text, so "1" names 1."""
    if isinstance(a, str) == isinstance(b, str):
        return _normalize_level(a) == _normalize_level(b) if isinstance(a, str) else a == b
    text, other = (a, b) if isinstance(a, str) else (b, a)
    with suppress(ValueError):
        return float(text) == other
    return isinstance(other, bool) and str(text).lower() == str(other).lower()


def build_level_mask(name: str, levels: Sequence[Level], selector: Selector) -> Mask:
    """Return which `levels` of the factor `name` match `selector`."""
    rule = selector if isinstance(selector, ValueFilter) else None
    named = np.zeros(len(levels), dtype=np.bool_)
    for level in rule.excluded if rule else to_tuple(selector):
        named[find_level_index(name, levels, level)] = True
    if rule is None:
        return named
    numbers = np.array([np.nan if isinstance(level, str) else level for level in levels], float)
    return ~named & _is_within_bounds(numbers, rule)


def find_level_index(name: str, levels: Sequence[Level], requested: Level) -> int:
    """Return the index of `requested` in `levels` of the factor `name`, or raise InputError."""
    if requested in levels:
        return levels.index(requested)
    matches = [index for index, level in enumerate(levels) if is_same_level(level, requested)]
    if len(matches) != 1:
        raise InputError(f'{name} has no level "{requested}". {suggest_name(requested, levels)}')
    return matches[0]


def build_value_mask(name: str, values: Floats, selector: Selector) -> Mask:
    """Return which `values` of the measure `name` match `selector`."""
    rule = selector if isinstance(selector, ValueFilter) else None
    try:
        named = np.isin(values, [float(v) for v in (rule.excluded if rule else to_tuple(selector))])
    except ValueError:
        raise InputError(f'"{name}" is a measure, so only numbers select from it.') from None
    return ~named & _is_within_bounds(values, rule) & ~np.isnan(values) if rule else named


def _list_distinct(name: str, values: pa.Array) -> list[Level]:
    is_exact = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)
    distinct = pc.unique(values if is_exact else readers.to_texts(values, f'"{name}"'))
    return list(distinct.drop_null().to_pylist())


def _is_within_bounds(values: Floats, rule: ValueFilter) -> Mask:
    keep = np.ones(values.shape, dtype=np.bool_)
    if rule.above is not None:
        keep &= values > rule.above
    if rule.below is not None:
        keep &= values < rule.below
    return keep


def _project_conditions(conditions: Indices, wide: StageLayout, narrow: StageLayout) -> Indices:
    codes, known = {}, np.ones(len(conditions), dtype=np.bool_)
    for name, levels in narrow.grid.factors.items():
        indices = [levels.index(v) if v in levels else -1 for v in wide.grid.factors[name]]
        codes[name] = np.array(indices, dtype=np.int32)[wide.grid.codes[name][conditions]]
        known &= codes[name] >= 0
    projected = narrow.grid.find(codes, len(conditions))
    if not (known & (projected >= 0)).all():
        raise InputError(f'the stage "{narrow.name}" has no rows for some of the selected levels.')
    return projected


def _normalize_level(level: Level) -> str:
    return unicodedata.normalize("NFC", str(level).strip())
