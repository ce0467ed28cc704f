"""The means of replay errors that are tested: by gate, by cell, and by arm."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.results.reader import AttemptResults
from harness.spec.layout import ITEMS, Indices, StageLayout
from ledgers.errors import RecordError
from prereg.analysis.columns import Columns, Mask
from prereg.audit.bias import RELATIVE_BIAS, BiasTest, find_biased
from prereg.audit.contrasts import CellContrast, Discrepancy, StageReplay
from prereg.audit.gated_cells import GatedCell, GateEntry
from prereg.study.locks import Run
from stats.sample import Floats

# The significance level of each family. An honest audit fails with at most their sum.
FAMILY_ALPHAS = {"arms": 0.001, "paired arms": 0.004, "gates": 0.002, "cells": 0.001}


@dataclass(frozen=True)
class SignedError:
    """The mean of (stored - replayed) / max(1, |replayed|), for one measure in one arm."""

    run: str
    measure: str
    at: str
    rows: int
    mean: float
    biased: bool = False


class BiasFamilies:
    """Collects the tests of one audit."""

    def __init__(self) -> None:
        self.signed_errors: list[SignedError] = []
        self.families: dict[str, list[BiasTest]] = defaultdict(list)

    def add_gates(
        self, entries: Sequence[GateEntry], discrepancies: Mapping[CellContrast, Discrepancy]
    ) -> None:
        """Test each cell of `entries`, each entry's cells together, and each gate's together."""
        pools: dict[tuple[str, Hashable], dict[CellContrast, GatedCell]] = defaultdict(dict)
        cells: dict[CellContrast, GatedCell] = {}
        for entry in entries:
            result, gate = entry.result, f'the gate "{entry.result.name}"'
            for cell in entry.cells:
                if len(discrepancies[cell.contrast].errors):
                    cells[cell.contrast], is_paired = cell, discrepancies[cell.contrast].is_paired
                    key = result.lock, *result.attempts.values(), cell.units, is_paired
                    for subject in {gate, gate + _format_at(result.at)}:
                        pools[subject, key][cell.contrast] = cell
        for (subject, _), pool in pools.items():
            subject = f"the effect in favor of {subject}"
            self.families["gates"].append(_pool_cells(subject, [*pool.values()], discrepancies))
        for cell in cells.values():
            subject = f'the test "{cell.result.test}"{_format_at(cell.result.at)}'
            self.families["cells"].append(_pool_cells(subject, [cell], discrepancies, False))

    def add_stage(
        self, run: Run, results: AttemptResults, stage: StageLayout, replayed: StageReplay
    ) -> None:
        """Test each measure of `stage` in each arm: alone, and paired with the other arms."""
        items, conditions = np.divmod(replayed.rows, stage.grid.size)
        groups = np.unique([items, replayed.input_keys], axis=1, return_inverse=True)[1]
        clusters = _get_clusters(run, results, stage, items)
        name, dtype = results.attempt.run, get_coarsest_dtype([run])
        arms = list(_iter_arms(stage, conditions))

        def add_test(subject: str, pair: Floats, codes: Indices, is_paired: bool) -> None:
            test = BiasTest(subject, pair[0], codes, abs(float(pair[1].mean())), dtype, is_paired)
            self.families["paired arms" if is_paired else "arms"].append(test)

        for measure, values in zip(stage.measures, replayed.values.T, strict=True):
            errors = results.read_values(measure).flat[replayed.rows] - values
            both, is_defined = np.array([errors, values]), np.isfinite(errors)
            for arm, in_arm in arms:
                selected, others = in_arm & is_defined, ~in_arm & is_defined
                subject = f'{measure} at {arm} in the run "{name}"'
                if count := int(selected.sum()):
                    mean = float(np.mean((errors / np.maximum(1, np.abs(values)))[selected]))
                    self.signed_errors.append(SignedError(name, measure, arm, count, mean))
                    add_test(subject, both[:, selected], clusters[:, selected], is_paired=False)
                if (paired := selected & np.isin(groups, groups[others])).any():
                    differences = [_subtract_group_means(v, groups, paired, others) for v in both]
                    add_test(subject, np.array(differences), items[None, paired], is_paired=True)

    def check(self) -> None:
        """Run the tests.

        Raises:
            RecordError: if the mean of some errors is more than rounding explains.
        """
        for family, alpha in FAMILY_ALPHAS.items():
            for test in find_biased(self.families[family], alpha):
                raise RecordError(
                    f"Stored less replayed, {test.subject} is {test.errors.mean():+.2g} on average "
                    f"over {len(test.errors):,} samples. Rounding explains at most "
                    f"{test.allowance:.2g}."
                )


def get_coarsest_dtype(runs: Sequence[Run]) -> str:
    """Return the dtype with the lowest precision among the models of `runs`."""
    dtypes = (model.dtype for run in runs for model in run.models.values())
    return max(dtypes, key=RELATIVE_BIAS.__getitem__)


def _pool_cells(
    subject: str,
    cells: Sequence[GatedCell],
    discrepancies: Mapping[CellContrast, Discrepancy],
    is_directed: bool = True,
) -> BiasTest:
    selected = [discrepancies[cell.contrast] for cell in cells]
    signs = np.array([cell.direction if is_directed else 1 for cell in cells])
    estimates = np.array([cell.result.estimate or 0.0 for cell in cells])
    runs = [cell.contrast.lock.runs[run] for cell in cells for run in cell.contrast.cell.runs]
    return BiasTest(
        subject,
        errors=np.concatenate([sign * d.errors for sign, d in zip(signs, selected, strict=True)]),
        clusters=np.hstack([discrepancy.clusters for discrepancy in selected]),
        magnitude=abs(float(np.mean(signs * estimates))),
        dtype=get_coarsest_dtype(runs),
        is_paired=selected[0].is_paired,
    )


def _iter_arms(stage: StageLayout, conditions: Indices) -> Iterator[tuple[str, Mask]]:
    """Yield each level of `arm`, or of every factor of a stage without arms, with its rows."""
    factors = stage.grid.factors
    if not factors:
        yield "all", np.ones(len(conditions), dtype=np.bool_)
    for factor in ["arm"] if "arm" in factors else factors:
        codes = stage.grid.codes[factor][conditions]
        for code in np.unique(codes):
            yield f"{factor}={factors[factor][code]}", codes == code


def _get_clusters(run: Run, results: AttemptResults, stage: StageLayout, items: Indices) -> Indices:
    """Return margins x `items`, which are indices into the items of `stage`."""
    if stage.over != ITEMS or not run.items.cluster:
        return items[None]
    columns, indices = Columns(run, results.design), results.get_item_indices(stage)[items]
    return np.array([columns.get_codes(name)[indices] for name in run.items.cluster])


def _subtract_group_means(values: Floats, groups: Indices, selected: Mask, others: Mask) -> Floats:
    """Return `values[selected]`, each less the mean of `values[others]` in its own group."""
    sums, counts = np.bincount(groups[others], values[others]), np.bincount(groups[others])
    return np.asarray(values[selected] - sums[groups[selected]] / counts[groups[selected]])


def _format_at(at: Mapping[str, object]) -> str:
    return "".join(f", {name}={level}" for name, level in at.items())
