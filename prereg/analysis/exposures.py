"""Which items and values each attempt disclosed, and which lock was in force at that time."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from harness.spec.layout import ITEMS
from ledgers.attempts import Attempt
from prereg.study.history import History
from prereg.study.item_identity import ItemSet, ItemSetIndex, match_items
from prereg.study.item_rows import match_rows
from prereg.study.locks import Lock
from prereg.study.result_identity import (
    MAX_FINGERPRINT_ROWS,
    Floats,
    fingerprint_rows,
    fingerprint_values,
)

BEFORE_ANY_LOCK = -1
# Each condition has a fingerprint of its own only in a grid of at most this size.
MAX_FINGERPRINT_CONDITIONS = 1000


@dataclass(frozen=True, eq=False)
class Exposure:
    """The start of `attempt`, from which its results may have been known.

    entry_index: the journal index of that start
    lock_index:  the lock that was in force then, as an index into `History.locks`
    is_seen:     whether a lock lists its results in `seen_results`
    """

    attempt: Attempt
    entry_index: int
    lock_index: int
    is_seen: bool = False


class Exposures:
    """The exposures of `history`. An attempt that failed before its first result has none.

    held_out:     the attempts that are not `pilots`, in the order in which results became known
    in_hindsight: the same, but with results that only a later lock listed as seen moved first
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._lock_entry_indices = [version.entry.index for version in history.locks]
        self.pilots: list[Exposure] = []
        self.held_out: list[Exposure] = []
        self.in_hindsight: list[Exposure] = []
        for attempt in history.record.attempts:
            if (entry_index := attempt.exposure_index) is None:
                continue
            if history.is_pilot(attempt):
                self.pilots.append(Exposure(attempt, entry_index, BEFORE_ANY_LOCK))
                continue
            seen = Exposure(attempt, entry_index, BEFORE_ANY_LOCK, is_seen=True)
            dated = self._build_exposure(attempt, entry_index)
            listed_at = self._find_listing_index(attempt)
            self.held_out.append(seen if listed_at < entry_index else dated)
            self.in_hindsight.append(seen if listed_at < math.inf else dated)
        for exposures in (self.held_out, self.in_hindsight):
            exposures.sort(key=lambda exposure: (exposure.lock_index, exposure.entry_index))
        self._run_items: dict[str, ItemSet] = {}
        self._find_match = cache(self._find_first_match)
        self._find_row_match = cache(_find_first_row_match)
        self._get_candidates = cache(self._find_candidates)
        self._get_fingerprints = cache(self._compute_fingerprints)

    def find_shared_item(self, exposure: Exposure, lock: Lock, run: str) -> str | None:
        """Return the id of a held-out item of `run` in `lock` that `exposure` disclosed."""
        history, attempt = self._history, exposure.attempt
        if (digest := lock.get_run_digest(run)) not in self._run_items:
            self._run_items[digest] = history.get_items(lock, run)
        items = self._run_items[digest]
        is_same_file = lock.runs[run].items.sha256 == history.get_run(attempt).items.sha256
        if is_same_file and not history.is_pilot(attempt):
            index = 0 if len(items.indices) else None
        else:
            exposed_items = self._exposed_items[attempt.number]
            index = self._find_match(items, exposed_items)
            if index is None and not (items.text.has_text and exposed_items.text.has_text):
                sides = ((items, lock.runs[run]), (exposed_items, history.get_run(attempt)))
                # A harness run builds its prompts from its file. An import may list only labels.
                references = (s for s, spec in sides if s.text.has_text or not spec.imported)
                index = self._find_row_match(items, exposed_items, *references)
        if index is None:
            return None
        return str(history.get_design(lock, run).tables[ITEMS].ids[items.indices[index]].as_py())

    def has_same_values(
        self, exposure: Exposure, attempt: Attempt, measures: Iterable[str]
    ) -> bool:
        """Return whether `exposure` disclosed the values of one of `measures` in `attempt`."""
        other = exposure.attempt
        if not (self._has_external_results(attempt) and self._has_external_results(other)):
            return False
        return any(
            not self._get_fingerprints(attempt.number, measure).isdisjoint(
                self._get_fingerprints(other.number, other_measure)
            )
            for measure in measures
            for other_measure in self._history.get_results(other).design.measures
        )

    def _build_exposure(self, attempt: Attempt, entry_index: int) -> Exposure:
        lock_index = bisect_right(self._lock_entry_indices, entry_index) - 1
        if start_times := [source.began.timestamp() for source in attempt.sources if source.began]:
            lock_times = [version.entry.time.timestamp() for version in self._history.locks]
            lock_index = bisect_right(lock_times, min(start_times), hi=lock_index + 1) - 1
        return Exposure(attempt, entry_index, lock_index)

    def _find_listing_index(self, attempt: Attempt) -> float:
        """Return the first journal index that lists `attempt` in `seen_results`, or infinity."""
        seen_results = self._history.seen_results
        hashes = self._iter_all_hashes(attempt) if seen_results else ()
        return min((seen_results[h] for h in hashes if h in seen_results), default=math.inf)

    def _iter_all_hashes(self, attempt: Attempt) -> Iterator[str]:
        """Yield every hash by which `seen_results` can name the results of `attempt`."""
        for source in attempt.sources:
            yield from filter(None, (source.sha256, *source.fingerprints))
        if not self._has_external_results(attempt):
            return
        results = self._history.get_results(attempt)
        for measure, stage in results.design.measures.items():
            if results.count_rows(stage) <= MAX_FINGERPRINT_ROWS:
                ids = results.design.tables[ITEMS].ids.take(results.get_item_indices(stage))
                for values in self._iter_value_blocks(attempt, measure):
                    row_ids = ids.take(np.arange(len(ids)).repeat(values.shape[1])).to_pylist()
                    yield fingerprint_rows(row_ids, values.ravel())
                    yield from fingerprint_values(values)

    def _compute_fingerprints(self, attempt_number: int, measure: str) -> set[str]:
        blocks = self._iter_value_blocks(self._history.record.attempts[attempt_number - 1], measure)
        return {fingerprint for values in blocks for fingerprint in fingerprint_values(values)}

    def _iter_value_blocks(self, attempt: Attempt, measure: str) -> Iterator[Floats]:
        """Yield the values of `measure` as items x conditions, and then each condition alone."""
        values = self._history.get_results(attempt).read_values(measure)
        yield values
        if 1 < values.shape[1] <= MAX_FINGERPRINT_CONDITIONS:
            yield from np.hsplit(values, values.shape[1])

    def _has_external_results(self, attempt: Attempt) -> bool:
        return attempt.state == "sealed" and attempt.imported

    def _find_first_match(self, items: ItemSet, exposed_items: ItemSet) -> int | None:
        if exposed_items not in self._get_candidates(items):
            return None
        indices = np.flatnonzero(match_items(items, [exposed_items]))
        return int(indices[0]) if len(indices) else None

    def _find_candidates(self, items: ItemSet) -> set[ItemSet]:
        return self._index.find_candidates(items)

    @cached_property
    def _index(self) -> ItemSetIndex:
        return ItemSetIndex(list(dict.fromkeys(self._exposed_items.values())))

    @cached_property
    def _exposed_items(self) -> dict[int, ItemSet]:
        """A held-out attempt exposes its whole file: the set-aside items were free to explore."""
        history = self._history
        return {
            attempt.number: history.get_items(
                history.get_lock(attempt),
                attempt.run,
                whole_file=attempt.has_held_out_results or not history.is_pilot(attempt),
            )
            for attempt in history.record.attempts
        }


def _find_first_row_match(items: ItemSet, others: ItemSet, *references: ItemSet) -> int | None:
    for reference in references:
        if len(indices := np.flatnonzero(match_rows(items, others, reference))):
            return int(indices[0])
    return None
