"""A cell's rows, averaged within each item, as the arrays that a statistic takes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from harness.errors import InputError
from harness.spec.layout import Indices, Level
from prereg.analysis.averages import ItemSums, SourceRows, merge_ties
from prereg.analysis.columns import Mask
from prereg.analysis.references import build_reference_mask
from prereg.analysis.selection import CellSelection, UndefinedError
from prereg.study.locks import Cell, RowSource
from stats.sample import Floats, RandomFactor, Range, Sample
lazy from stats.estimators.corrected_mean import MIN_LABELLED_CLUSTERS

MEANS = ("mean", "proportion")
SEED = "seed"
# The levels of these factors are independent draws within each item, such as Inspect's epochs.
REPEAT_FACTORS = ("epoch", "repeat", "sample", "completion", "rollout")
# Factors with these words in their names are also random in `statistic_per`, whose other factors
# define the estimate.
_REPLICATE_WORDS = re.compile("seed|replica", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class CellSample:
    """A cell's sample and its counts.

    n:              the number of items that are scored
    clusters:       the number of clusters in each margin, in the smallest group
    grouped:        terms or levels contain different items, which `sample.membership` marks
    items:          the sample's items, as indices into the first run's item table
    random_factors: the factors with several levels that count as random
    """

    statistic: str
    sample: Sample
    n: int
    clusters: tuple[int, ...]
    grouped: bool
    items: Indices
    random_factors: tuple[str, ...] = ()

    def describe_label_shortage(self) -> str | None:
        """Return why a corrected mean has too few labelled clusters for an interval, or None."""
        if "labelled" not in self.sample.columns:
            return None
        count = len(np.unique(self.sample.clusters[0, self.sample.columns["labelled"][0, 0] == 1]))
        if count >= MIN_LABELLED_CLUSTERS:
            return None
        return f"it needs {MIN_LABELLED_CLUSTERS} labelled clusters, and the draw gives it {count}"


def compute_item_effects(sample: Sample) -> Floats:
    """Return the value of each item of `sample`, whose mean is the estimate of a paired `mean`."""
    return np.asarray(np.asarray(sample.weights) @ sample.values.mean(axis=1))


def list_random_factors(cell: Cell) -> list[str]:
    """Return the factors of `cell` that are random samples wherever they have several levels."""
    per_level = (name for name in cell.statistic_per if _REPLICATE_WORDS.search(name))
    names = dict.fromkeys((*cell.average_over, *per_level))
    return [name for name in names if name not in cell.fixed]


class CellRows(CellSelection):
    """Builds the sample of a cell. Its arrays have one entry for each of `self.items`."""

    def list_seeds(self) -> list[Level]:
        """Return the seeds that the estimate pools, if its rows have any."""
        rows = self.sources[0][0]
        is_compared = len({source.where.get(SEED) for source in self.cell.sources}) > 1
        if SEED not in rows.stage.grid.factors or SEED in self.cell.at or is_compared:
            return []
        codes = np.unique(rows.stage.grid.codes[SEED][rows.conditions])
        return [rows.stage.grid.factors[SEED][code] for code in codes]

    def build_sample(self, seed: Level | None = None, exact_ties: bool = False) -> CellSample:
        """Return the cell's sample, or that of one `seed` without random factors.

        exact_ties: averages that differ only by rounding stay distinct

        Raises:
            UndefinedError: a term has no item, or a value is outside its declared range.
        """
        cell = self.cell
        per_level = cell.statistic_per | ({} if seed is None else {SEED: (seed,)})
        levels = [dict(zip(per_level, at, strict=True)) for at in product(*per_level.values())]
        sources = [
            SourceRows.from_runs(cell.list_row_values(source), runs, levels, len(self.items))
            for source, runs in zip(cell.sources, self.sources, strict=True)
        ]
        sums = [source.sum_rows() for source in sources]
        has_rows, grouped = np.array([s.counts > 0 for s in sums]), self._is_grouped()
        selected = has_rows.any(axis=(0, 1)) if grouped else has_rows.all(axis=(0, 1))
        scored = selected & self._build_scored_mask()
        if not (has_rows & scored).any(axis=2).all():
            raise UndefinedError("no item has the rows that the cell selects")

        columns = self._arrange_columns([s.compute_means() for s in sums], selected)
        merges_ties = cell.statistic not in (*MEANS, "ratio") and not exact_ties
        if merges_ties and max(s.counts.max() for s in sums) > 1:
            magnitudes = [source.sum_rows(absolute=True).sums for source in sources]
            columns |= _merge_column_ties(columns, self._arrange_columns(magnitudes, selected))
        values = columns.pop("values")
        for key, column in self._iter_item_columns(selected, scored):
            columns[key] = np.broadcast_to(column[selected], values.shape)

        codes = np.array([self.first.get_codes(name)[self.items] for name in cell.cluster])
        groups = has_rows.reshape(-1, has_rows.shape[2]) if grouped else [scored]
        value_range = self._find_value_range(sources)
        factors = [] if seed is not None else list(self._iter_factor_levels(sources))
        sample = Sample(
            values,
            np.array([np.unique(margin[selected], return_inverse=True)[1] for margin in codes]),
            tuple(term.weight for term in cell.terms),
            columns,
            self._is_binary(sources, value_range),
            value_range,
            has_rows[:, :, selected] if grouped else None,
            parameters=cell.parameters,
        )
        if self.first.results is not None:
            random_factors = tuple(
                _build_per_level_factor(name, terms, levels)
                if name in cell.statistic_per
                else self._build_factor(name, terms, factor_levels, sources, sums, selected)
                for name, terms, factor_levels in factors
            )
            sample = replace(sample, random_factors=random_factors)
        return CellSample(
            cell.statistic,
            sample,
            int(scored.sum()),
            tuple(min(len(np.unique(margin[group])) for group in groups) for margin in codes),
            grouped,
            self.items[selected],
            tuple(dict.fromkeys(name for name, _, _ in factors)),
        )

    def _list_source_indices(self, terms: Sequence[int]) -> list[int]:
        """Return the indices in `cell.sources` of `terms`, which have one or two sources each."""
        step = len(self.cell.sources) // len(self.cell.terms)
        return [step * term + offset for term in terms for offset in range(step)]

    def _arrange_columns(
        self, means: Sequence[Mapping[str, Floats]], selected: Mask, terms: Sequence[int] = ()
    ) -> dict[str, Floats]:
        """Return `values` and the statistic's columns, from the `means` of each source.

        terms: the terms that those sources belong to; by default all
        """
        cell = self.cell
        indices = self._list_source_indices(terms or range(len(cell.terms)))
        sources = [cell.sources[index] for index in indices]

        def stack_terms(names: Sequence[str | None]) -> Floats:
            arrays = [
                source_means[str(name)][..., selected]
                for source_means, name in zip(means, names, strict=True)
            ]
            return np.stack(arrays, axis=-3)

        measured = stack_terms([source.measure for source in sources])
        columns = {"values": measured}
        if cell.terms[0].over:
            second = "over" if cell.statistic == "ratio" else "against"
            columns = {"values": measured[..., ::2, :, :], second: measured[..., 1::2, :, :]}
        if cell.terms[0].source.against:
            columns["against"] = stack_terms([source.against for source in sources])
        if cell.reference:
            columns["corrected_by"] = stack_terms([cell.reference.measure] * len(sources))
        if cell.label:
            columns["label"] = stack_terms([cell.label] * len(sources))
        for key, names in (("predictors", cell.predictors), ("baseline", cell.baseline)):
            if names:
                arrays = [stack_terms([name] * len(sources)) for name in names]
                columns[key] = np.stack(arrays, axis=-4)
        return columns

    def _iter_item_columns(self, selected: Mask, scored: Mask) -> Iterator[tuple[str, Floats]]:
        """Yield the statistic's columns that have one value for each item."""
        if reference := self.cell.reference:
            labels = self._runs[reference.run]
            is_labelled = build_reference_mask(labels, reference.measure, self.first, self.items)
            yield "labelled", is_labelled.astype(float)
        if self.cell.folds_by:
            yield "folds_by", self.first.get_codes(self.cell.folds_by)[self.items].astype(float)
        if self.cell.fit_where is not None:
            is_fitted = self.first.build_item_mask(self.cell.fit_where)[self.items]
            if not (is_fitted & selected).any():
                raise UndefinedError("no item is selected by fit_where")
            yield "fit_where", np.where(is_fitted, 1.0 + scored, 0.0)

    def _iter_factor_levels(
        self, sources: Sequence[SourceRows]
    ) -> Iterator[tuple[str, tuple[int, ...], list[Level]]]:
        """Yield each random factor with a set of its levels, and the terms that average those."""
        for name in list_random_factors(self.cell):
            terms_by_levels = defaultdict(list)
            for term in range(len(self.cell.terms)):
                source_levels = [
                    sources[i].list_levels(name) for i in self._list_source_indices([term])
                ]
                levels = {level for levels in source_levels if len(levels) > 1 for level in levels}
                if levels:
                    terms_by_levels[tuple(sorted(levels, key=repr))].append(term)
            for shared_levels, terms in terms_by_levels.items():
                yield name, tuple(terms), list(shared_levels)

    def _build_factor(
        self,
        name: str,
        terms: tuple[int, ...],
        levels: Sequence[Level],
        sources: Sequence[SourceRows],
        sums: Sequence[ItemSums],
        selected: Mask,
    ) -> RandomFactor:
        means = [
            sums[index].compute_means_without(sources[index].sum_by_level(name, levels))
            for index in self._list_source_indices(terms)
        ]
        columns = self._arrange_columns(means, selected, terms)
        values = columns.pop("values")
        return RandomFactor(name, terms, values, columns, is_repeat=name in REPEAT_FACTORS)

    def _list_measured(self, source: RowSource) -> list[str]:
        """Return the measure of `source`, and any reference labels, which share its scale."""
        reference = self.cell.reference
        return [source.measure, reference.measure] if reference else [source.measure]

    def _find_value_range(self, sources: Sequence[SourceRows]) -> Range:
        """Return the smallest range that contains the declared ranges of all the measures."""
        lows, highs = [], []
        for source, source_rows in zip(self.cell.sources, sources, strict=True):
            for _, rows in source_rows.parts:
                declared = rows.columns.run.ranges.get(source.measure, (None, None))
                low = -math.inf if declared[0] is None else declared[0]
                high = math.inf if declared[1] is None else declared[1]
                if declared != (None, None) and rows.columns.results is not None:
                    for name in self._list_measured(source):
                        _check_range(name, rows.values[name][rows.keep], low, high)
                lows.append(low)
                highs.append(high)
        return min(lows), max(highs)

    def _is_binary(self, sources: Sequence[SourceRows], value_range: Range) -> bool:
        """Return whether every row is 0 or 1, and `value_range` declares no wider scale."""
        if any(math.isfinite(end) and not 0 <= end <= 1 for end in value_range):
            return False
        return all(
            np.all((rows.values[name] == 0) | (rows.values[name] == 1), where=rows.keep)
            or rows.columns.is_binary_average(name)
            for source, source_rows in zip(self.cell.sources, sources, strict=True)
            for _, rows in source_rows.parts
            for name in self._list_measured(source)
        )

    def _build_scored_mask(self) -> Mask:
        if self.cell.fit_where is None:
            return np.ones(len(self.items), dtype=np.bool_)
        return self.first.build_item_mask(self.cell.terms[0].source.where)[self.items]

    def _is_grouped(self) -> bool:
        """Return whether terms or levels differ in an attribute or measure, and are unpaired."""
        wheres = [source.where for source in self.cell.sources]
        varying = {
            k for where in wheres for k in where if any(where[k] != w.get(k) for w in wheres)
        }
        keys = sorted((varying | self.cell.statistic_per.keys()) - {"run"})
        runs = [parts[0].columns for parts in self.sources]
        groups = [key for key in keys if not any(key in columns.factors for columns in runs)]
        if groups and self.cell.statistic not in MEANS:
            raise InputError(
                f'"{groups[0]}" is no factor, so its levels hold different items. Only a mean or a '
                "proportion compares or averages such groups. Give each a cell with for_each."
            )
        return bool(groups)


def _check_range(name: str, values: Floats, low: float, high: float) -> None:
    if (invalid := values[(values < low) | (values > high)]).size:
        raise UndefinedError(
            f'"{name}" must be within its range [{low:g}, {high:g}], got {invalid[0]:g}'
        )


def _build_per_level_factor(
    name: str, terms: tuple[int, ...], levels: Sequence[Mapping[str, Level]]
) -> RandomFactor:
    codes: dict[Level, int] = {}
    level_codes = np.array([codes.setdefault(level[name], len(codes)) for level in levels])
    return RandomFactor(name, terms, level_codes=level_codes)


def _merge_column_ties(
    columns: Mapping[str, Floats], magnitudes: Mapping[str, Floats]
) -> dict[str, Floats]:
    """Return the columns that are ranked or compared, with their equal averages tied.

    magnitudes: the sums of the absolute values behind each average, which bound its rounding error
    """
    keys = [key for key in ("values", "against") if key in columns]
    tolerances = np.finfo(float).eps * np.array([magnitudes[key] for key in keys])
    merged = merge_ties(np.array([columns[key] for key in keys]), tolerances)
    return dict(zip(keys, merged, strict=True))
