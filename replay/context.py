"""The two views of an attempt that replay gives to task code: stored, and replayed."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from harness.results.reader import AttemptResults
from harness.spec.items import Item
from harness.spec.layout import Level, StageLayout
from harness.spec.requests import Reading
from harness.task_api.context import Context
from replay.sampling import RowKey
lazy from harness.models.prompter import Prompter

type Prompters = Callable[[str], Prompter]


class TrackingContext(Context):
    """Returns stored results, and adds each row that task code reads to `accessed_rows`."""

    def __init__(
        self,
        results: AttemptResults,
        seed: int,
        prompters: Prompters,
        runs: Mapping[str, Context],
        accessed_rows: set[RowKey],
    ) -> None:
        super().__init__(results.design, seed, results, prompters, runs)
        self.accessed_rows, self.has_read_fit = accessed_rows, False

    def verify_fit(self, stage: str) -> None:
        self.has_read_fit = True

    def verify_row(self, stage: StageLayout, row: int) -> None:
        self.accessed_rows.add((self.results.attempt.number, stage.name, row))


class ReplayContext(Context):
    """Returns the replayed results of the rows that have them. Fits are the stored ones."""

    def __init__(
        self, results: AttemptResults, seed: int, prompters: Prompters, runs: Mapping[str, Context]
    ) -> None:
        super().__init__(results.design, seed, results, prompters, runs)
        self.replayed_readings: dict[tuple[str, int], Sequence[Reading]] = {}
        # By stage and row, in the order of the stage's measures.
        self.replayed_measures: dict[str, dict[int, NDArray[np.float64]]] = {
            name: {} for name in results.design.stages
        }

    def measure(self, name: str, item: Item, /, **at: Level) -> float:
        stage = self.design.measures[name]
        values = self.replayed_measures[stage.name].get(self._locate_row(stage, item, at))
        if values is None:
            return super().measure(name, item, **at)
        return float(values[stage.measures.index(name)])

    def readings(self, stage: str, item: Item, /, **at: Level) -> Sequence[Reading]:
        row = self._locate_row(self.design.stages[stage], item, at)
        return self.replayed_readings.get((stage, row)) or super().readings(stage, item, **at)
