"""Descriptive charts, chosen by the statistics and factors of a plan's tests."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from harness.spec.layout import StageLayout
from prereg.analysis.columns import Columns
from prereg.analysis.samples import CellRows, CellSample
from prereg.analysis.selection import UndefinedError
from prereg.reports.axes import Axis
from prereg.reports.formatting import format_levels
from prereg.study.history import LockVersion
from prereg.study.item_pairs import SIDES
from prereg.study.locks import Cell
from stats.sample import Floats

MAX_CHARTS = 12
MAX_SERIES = 10
MAX_POINTS = 1000
MAX_TILES = 2500

type Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Points]
    joined: bool = True

    @cached_property
    def x(self) -> Axis:
        return Axis.from_values(x for points in self.series.values() for x, _ in points)

    @cached_property
    def y(self) -> Axis:
        return Axis.from_values(y for points in self.series.values() for _, y in points)


@dataclass(frozen=True)
class HeatMap:
    title: str
    sources: list[str]
    bystanders: list[str]
    values: Mapping[tuple[str, str], float]

    @cached_property
    def shades(self) -> Axis:
        return Axis.from_values(self.values.values())


class Charts:
    """The charts of the lock `version`, from the finished `runs`."""

    def __init__(self, version: LockVersion, runs: Mapping[str, Columns]) -> None:
        self.runs = runs
        self.cells = [
            (name, cell)
            for name, order in version.order.families
            for cell in map(version.lock.families[name].cells.__getitem__, order)
            if runs.keys() >= set(cell.runs)
        ]

    def group_by_heading(self) -> dict[str, list[Chart]]:
        kinds = {
            "Dose response": self._iter_dose_charts(),
            "ROC curves": self._iter_roc_charts(),
            "Predictors": self._iter_scatter_charts(),
        }
        selected = {heading: list(islice(charts, MAX_CHARTS)) for heading, charts in kinds.items()}
        return {heading: charts for heading, charts in selected.items() if charts}

    def build_heat_maps(self) -> list[HeatMap]:
        maps: dict[str, HeatMap] = {}
        for _, cell in self.cells:
            source = cell.terms[0].source
            title, table = f"{source.measure} in {source.runs[0]}", self.runs[source.runs[0]].table
            is_unfiltered = cell.cluster == SIDES and len(cell.terms) == 1 and not source.where
            if (
                is_unfiltered
                and title not in maps
                and len(table) <= MAX_TILES
                and (data := self._build_sample(cell))
            ):
                pairs = [
                    (str(table.items[n][SIDES[0]]), str(table.items[n][SIDES[1]]))
                    for n in data.items
                ]
                values = dict(zip(pairs, data.sample.values[0].mean(axis=0).tolist(), strict=True))
                sides = (list(dict.fromkeys(side)) for side in zip(*pairs, strict=True))
                maps[title] = HeatMap(title, next(sides), next(sides), values)
        return list(maps.values())[:MAX_CHARTS]

    def _iter_dose_charts(self) -> Iterator[Chart]:
        means = (
            cell for _, cell in self.cells if cell.statistic == "mean" and cell.method != "none"
        )
        for run, measure in dict.fromkeys((s.runs[0], s.measure) for c in means for s in c.sources):
            columns = self.runs[run]
            stage = columns.design.measures.get(measure)
            doses = stage.grid.factors.get("dose", ()) if stage else ()
            if stage and len(doses) > 2 and not any(isinstance(dose, str) for dose in doses):
                for block, series in _compute_dose_means(columns, stage, measure).items():
                    yield Chart(f"{run} {block}", "dose", measure, series)

    def _iter_roc_charts(self) -> Iterator[Chart]:
        families: dict[str, dict[str, Points]] = defaultdict(dict)
        for family, cell in self.cells:
            has_curve = cell.statistic == "auc" and len(cell.terms) == 1
            if (
                has_curve
                and len(families[family]) < MAX_SERIES
                and (data := self._build_sample(cell))
            ):
                scores, labels = data.sample.values[0, 0], data.sample.columns["label"][0, 0]
                if 0 < labels.mean() < 1:
                    name = " ".join(map(str, cell.at.values())) or cell.test
                    families[family][name] = _compute_roc(scores, labels)
        for family, curves in families.items():
            if curves:
                yield Chart(family, "false-positive rate", "true-positive rate", curves)

    def _iter_scatter_charts(self) -> Iterator[Chart]:
        for family, cell in self.cells:
            source = cell.terms[0].source
            is_unfiltered = (
                cell.statistic == "spearman" and len(cell.terms) == 1 and not source.where
            )
            if is_unfiltered and (data := self._build_sample(cell)):
                x, y = data.sample.columns["against"][0, 0], data.sample.values[0, 0]
                items, series = self.runs[source.runs[0]].table.items, defaultdict(list)
                for index in range(0, len(x), -(-len(x) // MAX_POINTS)):
                    band = items[data.items[index]]["band"]
                    series[str(band or "")].append((float(x[index]), float(y[index])))
                title = f"{family} {format_levels(cell.at)}"
                yield Chart(title, source.against or "", source.measure, series, joined=False)

    def _build_sample(self, cell: Cell) -> CellSample | None:
        with suppress(UndefinedError):
            return CellRows(cell, self.runs).build_sample()
        return None


def _compute_dose_means(
    columns: Columns, stage: StageLayout, measure: str
) -> dict[str, dict[str, Points]]:
    """Return, for each block and arm, the mean of `measure` over items and other factors."""
    assert columns.results is not None
    values = columns.results.read_values(measure)
    totals: dict[tuple[str, str, float], Floats] = defaultdict(lambda: np.zeros(2))
    sums = np.column_stack([np.nansum(values, axis=0), np.isfinite(values).sum(axis=0)])
    for condition, pair in enumerate(sums):
        at = stage.grid.get_levels(condition)
        totals[str(at.get("block", "")), str(at.get("arm", "")), float(at["dose"])] += pair
    charts: dict[str, dict[str, Points]] = defaultdict(lambda: defaultdict(list))
    for (block, arm, dose), (total, count) in sorted(totals.items(), key=lambda pair: pair[0][2]):
        if count:
            charts[block][arm].append((dose, total / count))
    return charts


def _compute_roc(scores: Floats, labels: Floats) -> Points:
    """Return the ROC curve of `scores` against 0/1 `labels`. Tied scores make one step."""
    _, ranks = np.unique(-scores, return_inverse=True)
    x, y = (np.append(0, np.bincount(ranks, w).cumsum()) / w.sum() for w in (1 - labels, labels))
    indices = np.unique(np.linspace(0, len(x) - 1, min(len(x), MAX_POINTS)).round().astype(int))
    return list(zip(x[indices].tolist(), y[indices].tolist(), strict=True))
