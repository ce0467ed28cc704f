"""Choose the rows to replay, with the verifier's randomness and never the record's."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice

import numpy as np

from harness.spec.layout import Indices

type RowKey = tuple[int, str, int]
"""An attempt number, a stage name, and a row index in that stage."""

CONFIDENCE = 0.95
# The share of a sample that is drawn from the input rows of the fits.
FIT_SHARE = 0.05
# Bounds the search for another pair, in tries per sampled row, once the cells are exhausted.
MAX_TRIES_PER_ROW = 4


@dataclass(frozen=True, eq=False)
class Stratum:
    """The rows `first_row + condition` of a stage, for each of `first_rows` and `conditions`.

    items: for each of `first_rows`, an item number that is the same in every stratum of a cell
    """

    attempt: int
    stage: str
    items: Indices
    first_rows: Indices
    conditions: Indices

    @property
    def size(self) -> int:
        return len(self.first_rows) * len(self.conditions)

    def get_row(self, index: int) -> RowKey:
        item, condition = divmod(index, len(self.conditions))
        return self.attempt, self.stage, int(self.first_rows[item] + self.conditions[condition])

    def list_rows(self) -> Indices:
        return (self.first_rows[:, None] + self.conditions).ravel()

    def find_items(self, rows: Indices) -> Indices:
        """Return the item number of each of `rows`, or -1 for a row outside the stratum."""
        indices = self.first_rows.searchsorted(rows, side="right") - 1
        is_member = (indices >= 0) & np.isin(rows - self.first_rows[indices], self.conditions)
        return np.where(is_member, self.items[indices], -1)


@dataclass(frozen=True)
class ReplaySample:
    """The sampled `rows`, out of `population`.

    If `detectable_share` of all rows were altered, in any arrangement, the sample contains one of
    them with a probability of at least CONFIDENCE.
    """

    rows: list[RowKey]
    population: int
    detectable_share: float


def compute_detectable_share(draw_count: int) -> float:
    """Return the share that `draw_count` uniform draws hit with probability CONFIDENCE."""
    return float(1 - (1 - CONFIDENCE) ** (1 / draw_count))


def count_missable_rows(size: int, sampled_count: int) -> int:
    """Return the most rows out of `size` that a uniform sample misses with over 1 - CONFIDENCE."""
    altered = np.arange(size - sampled_count)
    miss_probabilities = np.cumprod(1 - sampled_count / (size - altered))
    return int(np.count_nonzero(miss_probabilities > 1 - CONFIDENCE))


def draw_sample(
    count: int | None,
    stages: Sequence[Stratum],
    cells: Sequence[Sequence[Stratum]],
    deciding_cells: Sequence[Sequence[Stratum]],
    fit_rows: Sequence[RowKey],
    rng: random.Random,
) -> ReplaySample:
    """Draw `count` rows of `stages`, or every row if `count` is None.

    Half are uniform. A few come from `fit_rows`, and one from each stage that the uniform half
    missed. The remainder completes pairs: one row of the same item in each stratum of a cell.
    Every one of `cells` gets a pair first, and `deciding_cells` get half of the further pairs.
    """
    population = sum(stage.size for stage in stages)
    if count is None or count >= population:
        rows = [stage.get_row(index) for stage in stages for index in range(stage.size)]
        return ReplaySample(rows, population, 0.0)
    uniform_count = (count + 1) // 2
    uniform = [_get_row(stages, index) for index in rng.sample(range(population), uniform_count)]
    sampled_stages = {row[:2] for row in uniform}
    missed = [s for s in stages if s.size and (s.attempt, s.stage) not in sampled_stages]
    single_rows = [stage.get_row(rng.randrange(stage.size)) for stage in missed]
    single_rows += rng.sample(fit_rows, min(int(FIT_SHARE * count), len(fit_rows)))
    selected = {*uniform, *single_rows[: count - uniform_count]}

    pairs = _PairSampler(uniform, selected, rng)
    deciding, others = (rng.sample(group, len(group)) for group in (deciding_cells, cells))
    alternating = chain.from_iterable(zip(cycle(others), cycle(deciding or others)))
    for cell in islice(
        chain(deciding, others, alternating), len(cells) + MAX_TRIES_PER_ROW * count
    ):
        if len(selected) == count:
            break
        if len(selected) + len(rows := pairs.draw_pair(cell)) <= count:
            selected.update(rows)
    while len(selected) < count:
        selected.add(_get_row(stages, rng.randrange(population)))
    return ReplaySample(sorted(selected), population, compute_detectable_share(uniform_count))


class _PairSampler:
    """Completes a pair around a uniform row where it can, which halves the cost of the pair."""

    def __init__(self, uniform: Sequence[RowKey], selected: set[RowKey], rng: random.Random):
        self._selected, self._rng = selected, rng
        self._uniform: dict[tuple[int, str], list[int]] = defaultdict(list)
        for attempt, stage, row in uniform:
            self._uniform[attempt, stage].append(row)
        self._item_orders: dict[int, Iterator[int]] = {}

    def draw_pair(self, cell: Sequence[Stratum]) -> list[RowKey]:
        """Return the rows that the next item of `cell` lacks: at most one in each stratum."""
        if id(cell) not in self._item_orders:
            self._item_orders[id(cell)] = self._order_items(cell)
        item, rows = next(self._item_orders[id(cell)]), []
        for stratum in cell:
            for first_row in stratum.first_rows[stratum.items == item]:
                indices = (first_row + stratum.conditions).tolist()
                candidates = [(stratum.attempt, stratum.stage, row) for row in indices]
                if self._selected.isdisjoint(candidates):
                    rows.append(self._rng.choice(candidates))
        return rows

    def _order_items(self, cell: Sequence[Stratum]) -> Iterator[int]:
        """Yield the items that have a uniform row in `cell`, and then random items."""
        uniform_items = {
            int(item)
            for stratum in cell
            for item in stratum.find_items(
                np.array(self._uniform[stratum.attempt, stratum.stage], dtype=np.int64)
            )
        } - {-1}
        yield from self._rng.sample(sorted(uniform_items), len(uniform_items))
        items = np.unique(np.concatenate([stratum.items for stratum in cell]))
        while True:
            yield int(items[self._rng.randrange(len(items))])


def _get_row(strata: Sequence[Stratum], index: int) -> RowKey:
    ends = np.cumsum([stratum.size for stratum in strata])
    stratum_index = int(ends.searchsorted(index, side="right"))
    stratum = strata[stratum_index]
    return stratum.get_row(index - int(ends[stratum_index]) + stratum.size)
