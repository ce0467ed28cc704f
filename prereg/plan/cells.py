"""Expand a test into its cells. Every factor is fixed, expanded or averaged over by name."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from harness.errors import InputError, suggest_name
from harness.spec.layout import ITEMS, Level
from ledgers.canonical_json import encode_canonical_json
from prereg.analysis.columns import Columns, find_level_index
from prereg.plan.references import check_reference, find_reference
from prereg.study.locks import (
    Cell,
    RowSource,
    Selection,
    Selector,
    Term,
    ValueFilter,
    to_tuple,
)
from stats.catalog import STATISTICS

STATISTIC_KEYS = sorted(
    {key for s in STATISTICS.values() for key in (*s.required, *s.optional, *s.parameters)}
)
READ_KEYS = ("measure", "against")
_CLASS_STATISTICS = ("f1", "mcc")


def parse_selection(where: Mapping[str, Any]) -> Selection:
    """Convert `where`, a plan's mapping from names to selectors, to the lock's types."""
    return {name: _parse_selector(value) for name, value in where.items()}


@dataclass(frozen=True)
class Expansion:
    """Expands one `test` of a family that reads `runs`, and may name a `cluster`."""

    test: Mapping[str, Any]
    cluster: Any
    runs: Mapping[str, Columns]
    _compatible_runs: set[tuple[str, str]] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        if "corrected_by" in self.test and self.test["statistic"] in ("mean", "proportion"):
            object.__setattr__(self, "test", {**self.test, "statistic": "corrected_mean"})

    @cached_property
    def for_each_levels(self) -> dict[str, tuple[Level, ...]]:
        """Return the levels of each name in the test's `for_each`.

        Raises:
            InputError: the test has an invalid key, or names an unknown level.
        """
        self._check_keys()
        return self._expand_levels("for_each")

    def count_cells(self) -> int:
        """Return the number of cells that the test expands to."""
        return math.prod(map(len, (*self.for_each_levels.values(), *self._minus_levels.values())))

    def iter_cells(self, levels: dict[str, Level]) -> Iterator[Cell]:
        """Yield the cells at `levels` of `for_each`: one for each level that `minus` lists.

        Raises:
            InputError: a cell selects no row, or pools a factor that the test does not name.
        """
        minus = self.test.get("minus", {})
        for subtracted in _list_combinations(self._minus_levels):
            at = levels | {f"minus_{k}" if k in levels else k: v for k, v in subtracted.items()}
            weighted = list(self._apply_contrast(parse_selection(self.test["where"]) | levels))
            if minus:
                replaced = parse_selection(minus | subtracted)
                weighted += [(-w, self._replace_levels(where, replaced)) for w, where in weighted]
            yield self._build_cell(at, weighted)

    @cached_property
    def _minus_levels(self) -> dict[str, list[Level]]:
        return {k: v for k, v in self.test.get("minus", {}).items() if isinstance(v, list)}

    @cached_property
    def _factor_levels(self) -> dict[str, dict[Level, Level]]:
        """Map each level of each factor to itself, so that 1.0 finds the level 1."""
        levels: dict[str, dict[Level, Level]] = defaultdict(dict)
        for columns in self.runs.values():
            for stage in columns.design.stages.values():
                for name, values in stage.grid.factors.items():
                    for level in values:
                        levels[name].setdefault(level, level)
        return levels

    def _build_cell(self, at: dict[str, Level], weighted: list[tuple[float, Selection]]) -> Cell:
        test, statistic = self.test, STATISTICS[self.test["statistic"]]
        other = test.get("over", test.get("against"))
        if "over" in test and isinstance(other, str):
            other = {"measure": other}
        over = parse_selection(other) if isinstance(other, dict) else None
        terms = tuple(
            Term(
                float(weight),
                self._build_source(where),
                self._build_source(self._replace_levels(where, over)) if over else None,
            )
            for weight, where in weighted
        )
        if len({encode_canonical_json((term.source, term.over)) for term in terms}) < len(terms):
            raise InputError("it subtracts a selection from itself. Name another level in `minus`.")
        is_balanced = math.isclose(sum(term.weight for term in terms), 0, abs_tol=1e-12)
        missing = test["missing"]
        cell = Cell(
            test=test["name"],
            at=at,
            statistic=test["statistic"],
            terms=terms,
            average_over=tuple(sorted(to_tuple(test["average_over"]))),
            statistic_per=self._expand_levels("statistic_per", terms[0].source),
            cluster=to_tuple(
                test.get("cluster") or self.cluster or self._get_default_cluster(terms)
            ),
            missing=float(missing["fill"]) if isinstance(missing, dict) else missing,
            null_value=float(test.get("null_value", statistic.get_null_value(is_balanced))),
            alternative=test["alternative"],
            interval=test["interval"],
            method=test["test"],
            label=test.get("label"),
            predictors=to_tuple(test.get("predictors", ())),
            baseline=to_tuple(test.get("baseline", ())),
            folds_by=test.get("folds_by"),
            fixed=tuple(sorted(to_tuple(test["fixed"]))),
            fit_where=parse_selection(test["fit_where"]) if "fit_where" in test else None,
            parameters=statistic.select_parameters(test),
            equivalence_margin=test.get("equivalence_margin"),
            reference=find_reference(test["corrected_by"], self.runs)
            if "corrected_by" in test
            else None,
        )
        self._check_rows(cell)
        if cell.reference:
            check_reference(cell, cell.reference, self.runs)
        return replace(cell, statistic_per=dict(sorted(cell.statistic_per.items())))

    def _replace_levels(self, where: Selection, levels: Selection) -> Selection:
        """Replace `levels` in `where`, and remove the factors that the new source lacks."""
        source = self._build_source(where | levels)
        source_factors = {
            name
            for columns in map(self.runs.__getitem__, source.runs)
            for name in columns.find_stages(filter(None, (source.measure, source.against)))[
                0
            ].grid.factors
        }
        absent_factors = {
            name for columns in self.runs.values() for name in columns.factors
        } - source_factors
        return {name: level for name, level in where.items() if name not in absent_factors} | levels

    def _get_default_cluster(self, terms: tuple[Term, ...]) -> tuple[str, ...]:
        return self.runs[terms[0].source.runs[0]].run.items.cluster or ("item",)

    def _build_source(self, where: Selection) -> RowSource:
        column_names = {key: where.get(key, self.test.get(key)) for key in READ_KEYS}
        required = {"measure", *STATISTICS[self.test["statistic"]].required}
        if isinstance(column_names["against"], dict):
            column_names["against"], required = None, required - {"against"}
        for key, name in column_names.items():
            if (key in required or name is not None) and not (
                key in required and isinstance(name, str)
            ):
                raise InputError(
                    f'{self.test["statistic"]} takes {"one" if key in required else "no"} "{key}".'
                )
        runs = to_tuple(where.get("run", tuple(self.runs)))
        for run in runs:
            if run not in self.runs:
                raise InputError(f'the family reads no run "{run}". {suggest_name(run, self.runs)}')
        filters = {key: value for key, value in where.items() if key not in ("run", *READ_KEYS)}
        against = column_names["against"] and str(column_names["against"])
        return RowSource(
            tuple(sorted(runs)), filters, str(column_names["measure"]), against or None
        )

    def _apply_contrast(self, where: Selection) -> Iterator[tuple[float, Selection]]:
        """Yield each weighted selection. Weights of several factors multiply: an interaction."""
        contrast = {
            name: sorted(
                (
                    (weight, self._resolve_level(name, level))
                    for level, weight in weights.items()
                    if weight
                ),
                key=lambda pair: (-pair[0], str(pair[1])),
            )
            for name, weights in sorted(self.test.get("contrast", {}).items())
        }
        for name, weights in contrast.items():
            if name in where or name in self.test.get("minus", {}) or not weights:
                raise InputError(
                    f'the contrast needs weights for "{name}", and no other key may set it.'
                )
        for combination in product(*contrast.values()):
            levels = {name: level for name, (_, level) in zip(contrast, combination, strict=True)}
            yield math.prod(weight for weight, _ in combination), where | levels

    def _expand_levels(
        self, key: str, within: RowSource | None = None
    ) -> dict[str, tuple[Level, ...]]:
        """Return the levels that the test's `key` lists, or else all the levels of each name."""
        spec = self.test[key]
        for name in spec if isinstance(spec, dict) else to_tuple(spec):
            if key == "for_each" and name in self.test["where"]:
                raise InputError(f'"{name}" is in both `where` and `for_each`. Keep one.')
        if isinstance(spec, dict):
            return {k: tuple(self._resolve_level(k, level) for level in v) for k, v in spec.items()}
        return {name: tuple(self._list_levels(name, within)) for name in to_tuple(spec)}

    def _list_levels(self, name: str, within: RowSource | None = None) -> list[Level]:
        if name == "run":
            return list(within.runs if within else self.runs)
        columns = self.runs[within.runs[0]] if within else next(iter(self.runs.values()))
        if name in READ_KEYS or columns.get_kind(name) == "measure":
            raise InputError(f'list the levels of "{name}", as in {{{name}: [...]}}.')
        if columns.get_kind(name) == "attribute":
            return columns.list_levels(
                name, within.where if within else parse_selection(self.test["where"])
            )
        measure = within.measure if within else self.test.get("measure")
        stages = [s for s in columns.design.stages.values() if name in s.grid.factors]
        stage = next((s for s in stages if measure in s.measures), stages[-1])
        where = within.where if within else parse_selection(self.test["where"])
        stage_filters = {key: value for key, value in where.items() if key in stage.grid.factors}
        codes = np.unique(stage.grid.codes[name][columns.select_conditions(stage, stage_filters)])
        return [stage.grid.factors[name][code] for code in codes]

    def _resolve_level(self, name: str, level: Level) -> Level:
        """Return `level` with the type and spelling that the factor `name` declares."""
        if not (levels := self._factor_levels.get(name)):
            return level
        if level in levels:
            return levels[level]
        return list(levels)[find_level_index(name, list(levels), level)]

    def _check_keys(self) -> None:
        test, name = self.test, self.test["statistic"]
        if name not in STATISTICS:
            raise InputError(f'"{name}" is not a statistic. {suggest_name(name, STATISTICS)}')
        statistic = STATISTICS[name]
        for key in STATISTIC_KEYS:
            if key in test and key not in (
                *statistic.required,
                *statistic.optional,
                *statistic.parameters,
            ):
                raise InputError(f'the statistic {name} takes no "{key}". Remove it.')
            if key in statistic.required and key not in (*test, *READ_KEYS):
                raise InputError(f'the statistic {name} needs "{key}". Add it.')
        if "equivalence_margin" in test and (test["alternative"], test["test"]) != (
            "two-sided",
            "default",
        ):
            raise InputError(
                "equivalence_margin takes neither `alternative` nor `test`. Remove it."
            )
        for key, choices in (("interval", statistic.intervals), ("test", statistic.tests)):
            if test[key] not in choices:
                raise InputError(
                    f'{name} has no {key} "{test[key]}". {suggest_name(test[key], choices)}'
                )

    def _check_rows(self, cell: Cell) -> None:
        first = self.runs[cell.runs[0]]
        for name in cell.fit_where or ():
            if first.get_kind(name) != "attribute":
                raise InputError(f'fit_where selects items, so "{name}" must be an attribute.')
        factors = {"run", *(name for run in cell.runs for name in self.runs[run].factors)}
        for name in set(cell.fixed) - {*cell.average_over, *cell.statistic_per}:
            raise InputError(
                f'`fixed` takes factors of `average_over` or `statistic_per`, got "{name}". '
                f"{suggest_name(name, [*cell.average_over, *cell.statistic_per])}"
            )
        for source in cell.sources:
            for run in source.runs:
                _check_fill_value(cell.missing, source.measure, self.runs[run])
        for name in set(cell.average_over) - factors:
            raise InputError(
                f'average_over takes factors, not "{name}". {suggest_name(name, factors)}'
            )
        source = cell.terms[0].source
        stage_factors = first.find_stages(first.list_columns_read(cell, source))[0].grid.factors
        for name in (cell.statistic_per.keys() & factors) - {"run", *stage_factors}:
            raise InputError(f'"{name}" is not a factor of these measures. Remove it.')
        for run in cell.runs[1:]:
            if (cell.runs[0], run) in self._compatible_runs:
                continue
            if _get_held_out_ids(self.runs[run]) != _get_held_out_ids(first):
                raise InputError(f'the runs "{cell.runs[0]}" and "{run}" do not share their items.')
            explicit_cluster = self.test.get("cluster") or self.cluster
            if not explicit_cluster and _get_item_clusters(self.runs[run]) != _get_item_clusters(
                first
            ):
                raise InputError(
                    f'the runs "{cell.runs[0]}" and "{run}" cluster their items differently. '
                    "Make them agree, or give the family a `cluster`."
                )
            self._compatible_runs.add((cell.runs[0], run))
        for source in cell.sources:
            if pooled := sorted(
                self._find_varying_factors(cell, source) - {*cell.average_over, *cell.statistic_per}
            ):
                raise InputError(
                    f'the selected rows have several levels of "{pooled[0]}". Fix it in `where`, '
                    "expand it in `for_each`, or name it in `average_over`."
                )
            if cell.statistic in _CLASS_STATISTICS and (
                averaged := self._find_varying_factors(cell, source) - cell.statistic_per.keys()
            ):
                raise InputError(
                    f"{cell.statistic} compares classes, which have no average. Move "
                    f'"{min(averaged)}" from `average_over` to `statistic_per`.'
                )

    def _find_varying_factors(self, cell: Cell, source: RowSource) -> set[str]:
        varying = {"run"} if len(source.runs) > 1 else set()
        for columns in (self.runs[run] for run in source.runs):
            stage = columns.find_stages(columns.list_columns_read(cell, source))[0]
            conditions = columns.select_conditions(stage, source.where)
            if not len(conditions):
                raise InputError(
                    f"no row has the levels {encode_canonical_json(source.where).decode()}."
                )
            varying |= {
                name for name, codes in stage.grid.codes.items() if np.ptp(codes[conditions])
            }
        return varying


def _get_held_out_ids(columns: Columns) -> set[str]:
    return set(columns.design.tables[ITEMS].ids.take(columns.design.roles["all"]).to_pylist())


def _get_item_clusters(columns: Columns) -> dict[str, str]:
    items, indices = columns.design.tables[ITEMS], columns.design.roles["all"]
    ids, clusters = (column.take(indices).to_pylist() for column in (items.ids, items.clusters))
    return dict(zip(ids, clusters, strict=True))


def _check_fill_value(missing: str | float, measure: str, columns: Columns) -> None:
    low, high = columns.run.ranges.get(measure, (None, None))
    if isinstance(missing, float) and (
        (low is not None and missing < low) or (high is not None and missing > high)
    ):
        raise InputError(
            f'the fill value must be within the range of "{measure}", [{low}, {high}], got '
            f"{missing:g}. Change `missing` or `ranges`."
        )


def _list_combinations(levels: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        dict(zip(levels, combination, strict=True)) for combination in product(*levels.values())
    ]


def _parse_selector(value: Any) -> Selector:
    if isinstance(value, dict):
        bounds = [
            None if value.get(key) is None else float(value[key]) for key in ("above", "below")
        ]
        return ValueFilter(to_tuple(value.get("not", ())), *bounds)
    return tuple(value) if isinstance(value, list) else value
