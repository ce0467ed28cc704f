"""Build the scenario of each gated cell, from stated figures or from a pilot's rows."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from harness.errors import InputError
from prereg.analysis.columns import Columns
from prereg.analysis.conditions import Condition, get_claimed_sign, parse_conditions
from prereg.analysis.cross_fitting import compute_inflation
from prereg.analysis.families import build_options, evaluate_samples
from prereg.analysis.gate_levels import Member, collect_thresholds, group_gate_cells
from prereg.analysis.samples import MEANS, CellRows, CellSample, compute_item_effects
from prereg.analysis.scenarios import PilotScenario, Scenario, StatedScenario, compute_binary_rates
from prereg.analysis.selection import UndefinedError
from prereg.analysis.worst_case import restore_rows
from prereg.study.locks import Cell, Lock
from stats.sample import Options, Result

type ValueKind = Literal["normal", "binary"]

MIN_PILOT_CLUSTERS = 3
# These put the minimum p well below the strictest corrected alpha. More would only cost time.
RESAMPLES_PER_THRESHOLD = 8
MIN_RESAMPLES = 1000
# A plan does not say which measures are 0/1. Evaluation tools give these names to such measures.
_BINARY_MEASURE = re.compile(
    r"(^|_)(correct|acc|accuracy|match|pass|passed|success|flip|choice)($|_)", re.IGNORECASE
)


@dataclass(frozen=True)
class StatedFigures:
    """An item's standard deviation, its intraclass correlation, and its kind if that is known."""

    spread: float
    icc: float
    values: ValueKind | None


class ScenarioBuilder:
    """Builds scenarios for the cells of `lock`.

    Args:
        lock: the compiled plan.
        planned: each run's design.
        pilots: the results of each run that has a sealed pilot. They are used without `stated`.
        effect: the distance of every cell from its null value, or None for the pilot's own.
        stated: the figures that replace a pilot.
    """

    def __init__(
        self,
        lock: Lock,
        planned: Mapping[str, Columns],
        pilots: Mapping[str, Columns],
        effect: float | None,
        stated: StatedFigures | None,
    ) -> None:
        self.lock, self.planned, self.pilots = lock, planned, pilots
        self.effect, self.stated = effect, stated
        self._thresholds = collect_thresholds(lock)
        self._shared: dict[Hashable, StatedScenario] = {}
        self._conditions: dict[Member, list[Condition]] = defaultdict(list)
        for gate in lock.gates.values():
            for members in group_gate_cells(gate, lock).values():
                for member in members:
                    self._conditions[member] += parse_conditions(gate.require)

    def build_scenario(self, family_name: str, index: int) -> Scenario:
        """Return the scenario of a cell. Cells with equal stated scenarios share one object.

        Raises:
            InputError: neither the stated figures nor the pilot describe the cell.
        """
        family = self.lock.families[family_name]
        cell = family.cells[index]
        rows = CellRows(cell, self.planned)
        design, thresholds = rows.build_sample(), self._thresholds[family_name].get(index, ())
        needed = int(RESAMPLES_PER_THRESHOLD * len(family.cells) / family.alpha)
        family = replace(family, resamples=min(family.resamples, max(MIN_RESAMPLES, needed)))
        seed, inflation = self.lock.seed, compute_inflation(rows)
        options = build_options(cell, family, seed, design, thresholds, inflation)
        if cell.interval == "none":
            # Projecting a p-value needs the interval's standard error.
            options = replace(options, interval="default")
        sign = get_claimed_sign(self._conditions[family_name, index], cell)
        if self.stated:
            return self._build_stated(cell, design, options, sign, self.stated)
        return self._build_from_pilot(cell, design, options, sign)

    def _build_stated(
        self, cell: Cell, design: CellSample, options: Options, sign: int, stated: StatedFigures
    ) -> StatedScenario:
        if design.statistic not in MEANS or design.grouped:
            raise InputError(
                f'--spread does not describe the test "{cell.test}". Run `prereg pilot` for it.'
            )
        if (effect := self._get_effect(cell)) is None:
            raise InputError("Without pilot rows, give both --effect and --spread.")
        is_binary = self._is_binary(cell, cell.null_value + sign * effect, stated)
        if not is_binary and options.interval in ("wilson", "korn-graubard"):
            options = replace(options, interval="default")
        sample = design.sample
        key = (sample.clusters.tobytes(), sample.weights, sample.value_range, options)
        scenario = StatedScenario(
            statistic="mean",
            options=options,
            planned=sample,
            null_value=cell.null_value,
            sign=sign,
            effect=effect,
            spread=stated.spread,
            icc=stated.icc,
            is_binary=is_binary,
        )
        return self._shared.setdefault((key, sign, is_binary), scenario)

    def _get_effect(self, cell: Cell) -> float | None:
        return 0.0 if cell.equivalence_margin else self.effect

    def _is_binary(self, cell: Cell, truth: float, stated: StatedFigures) -> bool:
        """Return whether to simulate 0/1 values, whose exact tests have less power."""
        weights = tuple(term.weight for term in cell.terms)
        gain, loss = compute_binary_rates(truth, stated.spread, len(weights))
        is_possible = weights in ((1,), (1, -1)) and min(gain, loss) >= 0 and gain + loss <= 1
        if stated.values == "binary" and not is_possible:
            raise InputError(
                f'--values binary does not fit the test "{cell.test}": no proportion or paired '
                f"difference of 0/1 values has the mean {truth:g} and the spread {stated.spread:g}."
            )
        if stated.values:
            return stated.values == "binary"
        is_named = bool(_BINARY_MEASURE.search(cell.terms[0].source.measure))
        is_averaged = bool(cell.average_over or cell.statistic_per)
        return is_possible and not is_averaged and (cell.statistic == "proportion" or is_named)

    def _build_from_pilot(
        self, cell: Cell, design: CellSample, options: Options, sign: int
    ) -> PilotScenario:
        if missing := [run for run in cell.runs if run not in self.pilots]:
            raise InputError(
                f'The run "{missing[0]}" has no pilot rows. '
                "Run `prereg pilot`, or give --effect and --spread."
            )
        try:
            rows = CellRows(cell, self.pilots)
            data = rows.build_sample()
            observed, result = _estimate_sample(data, options)
            value = observed
            if rows.removed_rows:
                # A pass must hold in the worst case, so that is what limits the power.
                data = restore_rows(cell, self.pilots, -sign).build_sample()
                value, result = _estimate_sample(data, options)
        except UndefinedError as error:
            raise InputError(
                f'The pilot cannot describe the test "{cell.test}": {error}.'
            ) from None
        null_value = cell.null_value if result.null_value is None else result.null_value
        codes, effect = rows.first.get_codes(cell.cluster[0]), self._get_effect(cell)
        return PilotScenario(
            statistic=data.statistic,
            options=options,
            planned=design.sample,
            null_value=null_value,
            sign=sign,
            effect=sign * (observed - null_value) if effect is None else effect,
            spread=float(compute_item_effects(data.sample).std()) or np.nan,
            sample=data.sample,
            value=value,
            penalty=value - observed,
            cluster_name=cell.cluster[0],
            codes=codes[data.items],
            # Clusters that eligibility emptied stay in the pool, so that the study loses as many.
            pool=np.unique(codes[rows.first.design.roles["test"]]),
        )


def _estimate_sample(data: CellSample, options: Options) -> tuple[float, Result]:
    estimate_only = replace(options, interval="none", test="none", thresholds=())
    (result,) = evaluate_samples(data.statistic, [data.sample], estimate_only)
    if result.estimate is None:
        raise UndefinedError(result.reason)
    if data.clusters[0] < MIN_PILOT_CLUSTERS:
        raise UndefinedError(f"it has fewer than {MIN_PILOT_CLUSTERS} clusters")
    if shortage := data.describe_label_shortage():
        raise UndefinedError(f"{shortage}. Raise `items.pilot` or the share in `labelled`")
    return result.estimate, result
