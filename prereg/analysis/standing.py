"""Decide whether a version of a gate is confirmatory. Standing is computed, never declared.

The invariant: a gate is confirmatory only if its definition, and which rows it reads, were fixed
before the record held any result on its items. It is checked over every attempt and every lock.

1. Definition. The gate was in the lock in force at the first exposure of its items or values.
2. Name. No other version of the gate was tested first, on whichever items.
3. Rows. It reads the first attempt at each run, and no attempt that this lock did not provide for
   could have been a trial for one of them. A replaced attempt supports no pass, and nor does one
   that retried a command whose results were rejected.
4. Sources. No log that it reads may predate the lock.
5. Independence. No pilot and no fit used its items.
6. Every gate that it needs is confirmatory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial

from ledgers.attempts import Attempt
from prereg.analysis.exposures import BEFORE_ANY_LOCK, Exposure, Exposures
from prereg.study.history import History
from prereg.study.locks import Lock


class Standing:
    """The standing of each gate in each lock of `history`. `lock_index` indexes its `locks`."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._locks = [version.lock for version in history.locks]
        self._exposures = Exposures(history)
        self._get_gate_reason = cache(self._find_gate_reason)
        self._get_measures = cache(self._list_measures)

    def has_verdict(self, lock_index: int, gate: str) -> bool:
        """Return False for a version of `gate` that was amended before its items were exposed."""
        if lock_index == len(self._locks) - 1:
            return True
        exposures = (e for e in self._exposures.held_out if e.lock_index <= lock_index)
        return any(self._iter_overlaps(exposures, lock_index, gate))

    def get_exploratory_reason(
        self, lock_index: int, gate: str, attempts: Mapping[str, Attempt], has_passed: bool
    ) -> str | None:
        """Return why `gate` is exploratory on `attempts` (by run), or None if it is confirmatory.

        `has_passed` matters because later entries can withdraw a pass, but never erase a failure.
        """
        history, lock = self._history, self._locks[lock_index]
        for run in lock.list_upstream_runs(lock.list_required_runs(gate)):
            if not (run_attempts := history.list_attempts(lock, run)):
                continue
            first = run_attempts[0]
            attempt = attempts.get(run) or history.find_sealed_attempt(lock, run) or first
            if attempt is not first:
                return f"{history.format_attempt(attempt)} replaces an earlier attempt"
            if has_passed and len(run_attempts) > 1:
                return f"{history.format_attempt(first)} was replaced"
            if has_passed and first.has_rejected_results:
                name = history.format_attempt(first)
                return f"a retry in {name} replaced results that did not match the lock"
        return self._get_gate_reason(lock_index, gate, has_passed)

    def _find_gate_reason(self, lock_index: int, gate: str, has_passed: bool) -> str | None:
        prior = self._select_prior(self._exposures.held_out, lock_index, gate)
        in_hindsight = self._exposures.in_hindsight if has_passed else []
        checks: tuple[Callable[[int, str], str | None], ...] = (
            partial(self._check_definition, prior),
            partial(self._check_definition, in_hindsight),
            partial(self._check_name, prior),
            partial(self._check_other_attempts, prior),
            self._check_sources,
            partial(self._check_name, in_hindsight),
            self._check_independence,
            partial(self._check_prerequisites, has_passed=has_passed),
        )
        return next(filter(None, (check(lock_index, gate) for check in checks)), None)

    def _check_definition(
        self, exposures: list[Exposure], lock_index: int, gate: str
    ) -> str | None:
        if all(self._was_in_force(exposure, lock_index, gate) for exposure in exposures):
            return None
        first = next(self._iter_overlaps(exposures, lock_index, gate), None)
        if first is None or self._was_in_force(first[0], lock_index, gate):
            return None
        exposure, overlap = first
        attempt = self._history.format_attempt(exposure.attempt)
        if exposure.is_seen:
            return f"a lock lists the results of {attempt} in seen_results ({overlap})"
        if exposure.lock_index == BEFORE_ANY_LOCK:
            return f"the results of {attempt} predate the lock ({overlap})"
        return f"it was not in the lock when {attempt} began ({overlap})"

    def _check_name(self, candidates: list[Exposure], lock_index: int, gate: str) -> str | None:
        # Results that may predate their lock tested nothing, so they leave the name unused.
        exposures = [
            exposure
            for exposure in candidates
            if exposure.lock_index != BEFORE_ANY_LOCK
            and gate in self._locks[exposure.lock_index].gates
            and not self._find_source_doubt(exposure.attempt)
        ]
        if all(self._was_in_force(exposure, lock_index, gate) for exposure in exposures):
            return None
        for exposure in exposures:
            for _, overlap in self._iter_overlaps([exposure], exposure.lock_index, gate):
                if self._was_in_force(exposure, lock_index, gate):
                    return None
                attempt = self._history.format_attempt(exposure.attempt)
                return f"it was changed after {attempt} began to test it ({overlap})"
        return None

    def _check_other_attempts(
        self, exposures: list[Exposure], lock_index: int, gate: str
    ) -> str | None:
        """Find an attempt that could have been a trial of the results that `gate` reads."""
        history, lock = self._history, self._locks[lock_index]
        first = next(self._iter_overlaps(exposures, lock_index, gate), None)
        if first is None:
            return None
        planned_lock, runs = self._locks[first[0].lock_index], lock.list_gate_runs(gate)
        fixed_indices = {run: self._get_fixed_index(lock, run) for run in runs}
        last_external = max((fixed_indices[r] for r in runs if lock.runs[r].imported), default=0)

        def is_trial(exposure: Exposure) -> bool:
            attempt = exposure.attempt
            if attempt.run in runs:
                # Attempts at the gate's own runs are replacements, and have a rule of their own.
                if attempt in history.list_attempts(lock, attempt.run):
                    return False
                if exposure.entry_index < fixed_indices[attempt.run]:
                    return True
            if not attempt.imported or exposure.entry_index > last_external:
                return False
            is_locked = attempt.run in planned_lock.runs
            return not (
                is_locked and attempt in history.list_attempts(planned_lock, attempt.run)[:1]
            )

        trials = filter(is_trial, exposures)
        for exposure, overlap in self._iter_overlaps(trials, lock_index, gate):
            attempt = history.format_attempt(exposure.attempt)
            return f"its rows were still open when the unplanned {attempt} gave results ({overlap})"
        return None

    def _check_sources(self, lock_index: int, gate: str) -> str | None:
        lock = self._locks[lock_index]
        for run in lock.list_gate_runs(gate):
            for attempt in self._history.list_attempts(lock, run)[:1]:
                if doubt := self._find_source_doubt(attempt):
                    return doubt
        return None

    def _check_independence(self, lock_index: int, gate: str) -> str | None:
        lock = self._locks[lock_index]
        pilots = self._select_prior(self._exposures.pilots, lock_index, gate)
        for exposure, overlap in self._iter_overlaps(pilots, lock_index, gate):
            return f"{self._history.format_attempt(exposure.attempt)} came first ({overlap})"
        for run in lock.list_gate_runs(gate):
            if lock.runs[run].fits_on_test_items:
                return f'the run "{run}" fits on the items that it tests'
        return None

    def _check_prerequisites(self, lock_index: int, gate: str, has_passed: bool) -> str | None:
        for prerequisite in self._locks[lock_index].gates[gate].needs:
            if self._get_gate_reason(lock_index, prerequisite, has_passed):
                return f'it needs the exploratory gate "{prerequisite}"'
        return None

    def _select_prior(
        self, exposures: list[Exposure], lock_index: int, gate: str
    ) -> list[Exposure]:
        """Return the `exposures` that the record held when the rows of `gate` were fixed."""
        lock = self._locks[lock_index]
        last_index = max(self._get_fixed_index(lock, run) for run in lock.list_gate_runs(gate))
        return [exposure for exposure in exposures if exposure.entry_index <= last_index]

    def _iter_overlaps(
        self, exposures: Iterable[Exposure], lock_index: int, gate: str
    ) -> Iterator[tuple[Exposure, str]]:
        """Yield each of `exposures` that disclosed items or values of `gate`, and the evidence."""
        lock, measures = self._locks[lock_index], self._get_measures(lock_index, gate)
        for exposure in exposures:
            for run in measures:
                if (item := self._exposures.find_shared_item(exposure, lock, run)) is not None:
                    yield exposure, f'it has the item "{item}" of "{run}"'
                    break
                attempts = self._history.list_attempts(lock, run)
                if attempts and self._exposures.has_same_values(
                    exposure, attempts[0], measures[run]
                ):
                    yield exposure, f'it has the same values as "{run}"'
                    break

    def _list_measures(self, lock_index: int, gate: str) -> dict[str, set[str]]:
        """Return the stored measures that `gate` tests, by run. A label is not a result."""
        lock = self._locks[lock_index]
        cells = [cell for name in lock.gates[gate].families for cell in lock.families[name].cells]
        measures: dict[str, set[str]] = {run: set() for run in lock.list_gate_runs(gate)}
        for source in (source for cell in cells for source in cell.sources):
            for run in source.runs:
                measures[run].update(lock.runs[run].list_inputs(source.measure))
        return {
            run: {name for stage in lock.runs[run].stages for name in stage.measures} & names
            for run, names in measures.items()
        }

    def _find_source_doubt(self, attempt: Attempt) -> str | None:
        for source in attempt.sources:
            reasons = list(source.predating_reasons)
            if (
                attempt.first.event.kind == "import"
                and source.kind != "table"
                and source.began is None
            ):
                reasons.append("its start time is unknown")
            if reasons:
                return f"the results in {source.name} may predate the lock: {reasons[0]}"
        return None

    def _was_in_force(self, exposure: Exposure, lock_index: int, gate: str) -> bool:
        if exposure.lock_index == BEFORE_ANY_LOCK:
            return False
        digest = self._locks[exposure.lock_index].gate_digests.get(gate)
        return digest == self._locks[lock_index].gate_digests[gate]

    def _get_fixed_index(self, lock: Lock, run: str) -> float:
        """Return the journal index from which the rows of `run` were fixed, or infinity.

        The lock determines the rows of a harness run. Those of another tool are open until sealed.
        """
        for attempt in self._history.list_attempts(lock, run)[:1]:
            index = attempt.seal_index if attempt.imported else attempt.exposure_index
            if index is not None:
                return index
        return math.inf
