"""What a task can access: the tokenizers, and the results of earlier stages and runs."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError
from harness.results.reader import AttemptResults, NeedsModelError
from harness.spec.items import Item, RunDesign
from harness.spec.layout import ITEMS, Level, StageLayout
from harness.spec.requests import Reading
from harness.spec.rng import assign_folds, create_generator
from harness.spec.rows import ItemRows, Row
from ledgers.tables import Arrays
lazy from harness.models.prompter import Prompter

MAX_CACHE_ENTRIES = 50_000


class NotStartedError(Exception):
    """Results were requested before the attempt started."""


class Context:
    """A task's view of one run. `results` is None until the attempt starts."""

    def __init__(
        self,
        design: RunDesign,
        seed: int,
        results: AttemptResults | None = None,
        prompters: Callable[[str], Prompter] | None = None,
        runs: Mapping[str, Context] | None = None,
    ) -> None:
        self.design, self.seed = design, seed
        self._results, self._prompters, self._runs = results, prompters, runs or {}
        self._cache: dict[Hashable, Any] = {}

    @property
    def results(self) -> AttemptResults:
        """Return the attempt's results, or raise NotStartedError."""
        if self._results is None:
            raise NotStartedError
        return self._results

    def prompter(self, model: str = "model") -> Prompter:
        """Return the tokenizer and dimensions of the run's model named `model`."""
        if self._prompters is None:
            raise NeedsModelError(model)
        return self._prompters(model)

    def run(self, name: str) -> Context:
        """Return the context of the run `name`, one of the task's `get_earlier_runs`."""
        return self._runs[name]

    def items(self, stage: str) -> list[Item]:
        """Return the items that `stage` takes, in file order."""
        layout = self.design.stages[stage]
        items = self.design.tables[layout.over].items
        return [items[index] for index in self.results.get_item_indices(layout)]

    def measure(self, name: str, item: Item, /, **at: Level) -> float:
        """Return an earlier stage's measure `name` for `item` at the levels `at`, or NaN."""
        stage = self.design.measures[name]
        return float(self.results.read_values(name).flat[self._locate_row(stage, item, at)])

    def readings(self, stage: str, item: Item, /, **at: Level) -> Sequence[Reading]:
        """Return the readings of `item` at the levels `at`, with arrays if `stage` keeps them."""
        layout = self.design.stages[stage]
        return self.results.readings(layout, self._locate_row(layout, item, at))

    def fitted(self, stage: str) -> Arrays:
        """Return the arrays that the `fit` function of `stage` computed."""
        return self.call_cached(Context._load_fit, stage)

    def get_adapter_files(self, name: str) -> dict[str, bytes]:
        """Return the files of the adapter `name`, which this run or an earlier one trained."""
        runs = (context.results for context in self._runs.values())
        return next((run for run in runs if run.has_adapter(name)), self.results).read_adapter(name)

    def get_folds(self, count: int, seed: int) -> NDArray[np.int64]:
        """Return each item's fold out of `count`, by `item.index`. No cluster is split."""
        return self.call_cached(Context._assign_folds, count, seed)

    def generator(self, *name: Level) -> np.random.RandomState:
        """Return a random generator that depends only on the plan's seed and `name`."""
        return create_generator(self.seed, *name)

    def call_cached[T](self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Return `function(self, *arguments)`, which is computed once and cached."""
        key = (function, arguments)
        if key not in self._cache:
            if len(self._cache) >= MAX_CACHE_ENTRIES:
                self._cache.clear()
            self._cache[key] = function(self, *arguments)
        return self._cache[key]  # type: ignore[no-any-return]

    def iter_rows(self, stage: StageLayout, start: int, stop: int) -> Iterator[Row]:
        """Yield the rows `start` to `stop` of `stage`."""
        items, size = self.call_cached(Context.items, stage.name), stage.grid.size
        conditions = self.call_cached(Context._list_conditions, stage.name)
        return (Row(items[row // size], conditions[row % size]) for row in range(start, stop))

    def iter_item_rows(self, stage: StageLayout, start: int, stop: int) -> Iterator[ItemRows]:
        """Yield the rows `start` to `stop` of `stage`, grouped by item."""
        items, size = self.call_cached(Context.items, stage.name), stage.grid.size
        for item_start in range(start - start % size, stop, size):
            conditions = np.arange(max(start - item_start, 0), min(stop - item_start, size))
            yield ItemRows(items[item_start // size], conditions)

    def verify_row(self, stage: StageLayout, row: int) -> None:
        """Do nothing. Replay overrides this, to check `row` of `stage` before it is used."""

    def verify_fit(self, stage: str) -> None:
        """Do nothing. Replay overrides this, to check the fit of `stage` before it is used."""

    def _locate_row(self, stage: StageLayout, item: Item, at: dict[str, Level]) -> int:
        offsets = self.call_cached(Context._index_items, stage.name)
        if item.index not in offsets:
            raise InputError(f'The stage "{stage.name}" has no row for the item "{item.id}".')
        row = offsets[item.index] * stage.grid.size + stage.grid.get_condition_index(at)
        self.verify_row(stage, row)
        return row

    def _load_fit(self, stage: str) -> Arrays:
        self.verify_fit(stage)
        return self.results.fitted(stage)

    def _index_items(self, stage: str) -> dict[int, int]:
        return {item.index: offset for offset, item in enumerate(self.items(stage))}

    def _list_conditions(self, stage: str) -> list[dict[str, Level]]:
        grid = self.design.stages[stage].grid
        return [grid.get_levels(condition) for condition in range(grid.size)]

    def _assign_folds(self, count: int, seed: int) -> NDArray[np.int64]:
        table, used = self.design.tables[ITEMS], self.design.roles["all"]
        folds = np.full(len(table), -1)
        clusters = table.clusters.take(used).to_pylist()
        folds[used] = assign_folds(clusters, count, self.seed, "folds", seed)
        return folds
