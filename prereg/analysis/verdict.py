"""Evaluate every cell and every version of every gate, from the record alone."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Literal

import msgspec

from harness.errors import InputError, suggest_name
from harness.spec.layout import Level
from ledgers.attempts import Attempt
from ledgers.errors import RecordError
from prereg.analysis.columns import Columns, is_same_level
from prereg.analysis.conditions import is_descriptive
from prereg.analysis.families import CellResult, evaluate_family
from prereg.analysis.frames import CELL_COLUMNS, Tabular
from prereg.analysis.gate_levels import collect_thresholds
from prereg.analysis.gates import Decision, Outcome, evaluate_gates
from prereg.analysis.standing import Standing
from prereg.analysis.stopping import get_stop_reason
from prereg.study.history import History, LockVersion
from prereg.study.locks import Lock, Run
from stats import catalog

type AttemptsByRun = Mapping[str, Attempt]
type Provenance = Literal["harness", "command", "log", "table"]

WEAKEST_FIRST: tuple[Provenance, ...] = ("table", "log", "command", "harness")


@dataclass(frozen=True)
class GateResult:
    """One version of a gate, at the levels `at`, on the attempts numbered in `attempts`.

    reason:            explains `verdict` by the deciding `cell`
    why:               explains an exploratory `standing`
    provenance:        the weakest origin of rows among the runs that it reads or needs
    runs_without_text: the imported runs whose results are bound to the locked items by id alone
    """

    name: str
    at: dict[str, Level]
    verdict: Outcome
    standing: Literal["confirmatory", "exploratory"]
    reason: str | None
    why: str | None
    borderline: bool
    imported: bool
    provenance: Provenance
    runs_without_text: list[str]
    descriptive: bool
    lock: str
    attempts: dict[str, int]
    cell: CellResult


@dataclass(frozen=True)
class Analysis:
    """The cells of one lock, on one choice of attempts."""

    lock: str
    attempts: dict[str, int]
    cells: list[CellResult]


@dataclass(frozen=True)
class ChangedGate:
    """A gate that a packed verdict of earlier methods decided differently from today's methods."""

    name: str
    at: dict[str, Level]
    packed_verdict: str
    packed_standing: str
    verdict: str | None
    standing: str | None


@dataclass(frozen=True)
class Verdict(Tabular):
    """`cells` are those of the current lock, on each run's first sealed attempt."""

    lock: str
    record: str
    cells: list[CellResult]
    gates: list[GateResult]
    attempts: dict[str, int]
    other_analyses: list[Analysis]
    methods: str
    locked_methods: str
    changed_gates: list[ChangedGate] = field(default_factory=list)

    tables: ClassVar = {
        "cells": CELL_COLUMNS,
        "gates": "name verdict standing provenance descriptive reason why",
    }

    def confirms(self, gate: str) -> bool:
        """Return whether `gate` has a confirmatory pass: `NAME` at all levels, or `NAME:LEVEL`.

        Raises:
            InputError: if the record has no such gate or level.
        """
        name, *levels = gate.split(":")
        entries = [entry for entry in self.gates if entry.name == name]
        if not entries:
            names = dict.fromkeys(entry.name for entry in self.gates)
            raise InputError(f'The record has no gate "{name}". {suggest_name(name, names)}')
        for level in levels:
            entries = [e for e in entries if any(is_same_level(level, v) for v in e.at.values())]
        if not entries:
            raise InputError(f'The gate "{name}" has no entry at {":".join(levels)}.')
        verdicts = [entry.verdict for entry in entries if entry.standing == "confirmatory"]
        return set(verdicts) == {"pass"}


class VerdictBuilder:
    """Evaluates the locks of `history`. Each family is computed once for each set of inputs."""

    def __init__(self, history: History) -> None:
        self.history = history
        self._families: dict[bytes, list[CellResult]] = {}
        self._stops: dict[int, str | None] = {}

    def build_verdict(self) -> Verdict:
        """Return the cells of the current lock, and every version of every gate.

        Raises:
            RecordError: if there is no lock, or a lock is inconsistent with its ledgers.
        """
        history, current = self.history, self.history.current
        try:
            main = self.build_analysis(current, self.select_counted_attempts(current.lock))
            analyses, gates = [main], []
            for version, attempts, entries in self._iter_gate_versions():
                gates += entries
                analysis = self.build_analysis(version, attempts)
                if all(analysis.cells != other.cells for other in analyses):
                    analyses.append(analysis)
        except InputError as error:
            raise RecordError(f"The lock is inconsistent with its ledgers: {error}") from None
        head = history.record.head or ""
        return Verdict(
            current.digest,
            head,
            main.cells,
            gates,
            main.attempts,
            analyses[1:],
            methods=catalog.VERSION,
            locked_methods=current.lock.methods["statistics"],
        )

    def select_counted_attempts(self, lock: Lock) -> AttemptsByRun:
        """Return the first sealed attempt at each run of `lock`, or else its last attempt."""
        attempts_by_run = {run: self.history.list_attempts(lock, run) for run in lock.runs}
        return {
            run: self.history.find_sealed_attempt(lock, run) or a[-1]
            for run, a in attempts_by_run.items()
            if a
        }

    def build_analysis(self, version: LockVersion, attempts: AttemptsByRun) -> Analysis:
        """Return the cells of the lock `version` on `attempts`, in the plan's order."""
        cells = self.evaluate_cells(version.lock, attempts)
        ordered = [cells[name][index] for name, order in version.order.families for index in order]
        return Analysis(version.digest, {run: a.number for run, a in attempts.items()}, ordered)

    def evaluate_cells(self, lock: Lock, attempts: AttemptsByRun) -> dict[str, list[CellResult]]:
        """Return the cells of each family of `lock`, on `attempts`."""
        absence_reasons = {
            run: reason
            for run in lock.runs
            if (reason := self._get_absence_reason(run, attempts.get(run)))
        }
        runs, cells = self.get_finished_runs(lock, attempts), {}
        thresholds = collect_thresholds(lock)
        for name, family in lock.families.items():
            inputs = [
                (attempts[run].number if run in attempts else None, lock.runs[run].analysis_keys)
                for run in family.runs
            ]
            key = msgspec.json.encode(
                [name, family, lock.seed, inputs, [*thresholds[name].items()]]
            )
            if key not in self._families:
                self._families[key] = evaluate_family(
                    name, family, lock.seed, runs, absence_reasons, thresholds[name]
                )
            cells[name] = self._families[key]
        return cells

    def get_finished_runs(self, lock: Lock, attempts: AttemptsByRun) -> dict[str, Columns]:
        """Return the columns of those `attempts` that are sealed and were not stopped."""
        return {
            r: self.get_columns(lock, a)
            for r, a in attempts.items()
            if not self._get_absence_reason(r, a)
        }

    def evaluate_decisions(
        self, version: LockVersion, attempts: AttemptsByRun
    ) -> dict[str, list[Decision]]:
        """Return each gate's entries, in the order in which the plan first names their levels."""
        decisions = evaluate_gates(version.lock, self.evaluate_cells(version.lock, attempts))
        cells = [
            version.lock.families[f].cells[i] for f, order in version.order.families for i in order
        ]

        def sort_decisions(name: str) -> list[Decision]:
            for_each = version.lock.gates[name].for_each
            if not for_each:
                return decisions[name]
            by_levels: dict[tuple[Level | None, ...], Decision] = {
                tuple(decision.at.values()): decision for decision in decisions[name]
            }
            order = dict.fromkeys(tuple(map(cell.get_level, for_each)) for cell in cells)
            return [by_levels[levels] for levels in order if levels in by_levels]

        return {name: sort_decisions(name) for name in version.order.gates}

    def get_columns(self, lock: Lock, attempt: Attempt) -> Columns:
        """Return the rows of `attempt`, with the stacks and ranges that `lock` defines."""
        results = self.history.get_results(attempt)
        return Columns(lock.runs[attempt.run], results.design, results)

    def _iter_gate_versions(self) -> Iterator[tuple[LockVersion, AttemptsByRun, list[GateResult]]]:
        """Yield each lock and choice of attempts, with the gate entries that are new in it."""
        standing, reported = Standing(self.history), set()
        for lock_index, version in enumerate(self.history.locks):
            lock = version.lock
            required_runs = {
                name: lock.list_required_runs(name)
                for name in version.order.gates
                if standing.has_verdict(lock_index, name)
            }
            for attempts in self._iter_attempt_choices(lock):
                new_gates = {}
                for name, runs in required_runs.items():
                    gate_attempts = {run: attempts[run] for run in runs if run in attempts}
                    key = (lock.gate_digests[name], *(a.number for a in gate_attempts.values()))
                    if key not in reported:
                        reported.add(key)
                        new_gates[name] = gate_attempts
                if not new_gates:
                    continue
                decisions, entries = self.evaluate_decisions(version, attempts), []
                for name, gate_attempts in new_gates.items():
                    get_reason = partial(standing.get_exploratory_reason, lock_index, name)
                    entries += self._build_gate_results(
                        version, name, gate_attempts, decisions[name], get_reason
                    )
                yield version, attempts, entries

    def _build_gate_results(
        self,
        version: LockVersion,
        name: str,
        attempts: AttemptsByRun,
        decisions: list[Decision],
        get_reason: Callable[[AttemptsByRun, bool], str | None],
    ) -> list[GateResult]:
        lock = version.lock
        runs = lock.list_required_runs(name)
        imported_runs = [run for run in runs if lock.runs[run].imported]
        provenances = [_get_provenance(lock.runs[run], attempts.get(run)) for run in runs]
        provenance = min(provenances, key=WEAKEST_FIRST.index)
        textless = [r for r in imported_runs if not self.history.get_items(lock, r).text.has_text]
        reasons = {has_passed: get_reason(attempts, has_passed) for has_passed in (False, True)}
        return [
            GateResult(
                name=name,
                at=decision.at,
                verdict=decision.verdict,
                standing="exploratory" if reasons[decision.verdict == "pass"] else "confirmatory",
                reason=decision.reason,
                why=reasons[decision.verdict == "pass"],
                borderline=decision.borderline,
                imported=bool(imported_runs),
                provenance=provenance,
                runs_without_text=textless,
                descriptive=is_descriptive(lock.gates[name]),
                lock=version.digest,
                attempts={run: attempt.number for run, attempt in attempts.items()},
                cell=decision.cell,
            )
            for decision in decisions
        ]

    def _iter_attempt_choices(self, lock: Lock) -> Iterator[AttemptsByRun]:
        """Yield the first attempt at each run of `lock`, then the state after each replacement."""
        per_run = [
            attempts for run in lock.runs if (attempts := self.history.list_attempts(lock, run))
        ]
        selected = {attempts[0].run: attempts[0] for attempts in per_run}
        yield selected
        replacements = [attempt for attempts in per_run for attempt in attempts[1:]]
        for attempt in sorted(replacements, key=lambda attempt: attempt.number):
            selected = selected | {attempt.run: attempt}
            yield selected

    def _get_absence_reason(self, run: str, attempt: Attempt | None) -> str | None:
        if attempt is None:
            return f'the run "{run}" has not started'
        if attempt.state == "open":
            return f'the run "{run}" is unfinished'
        # The rule is evaluated again, so that a seal cannot hide it.
        if attempt.number not in self._stops:
            columns = self.get_columns(self.history.get_lock(attempt), attempt)
            self._stops[attempt.number] = get_stop_reason(columns)
        if (reason := self._stops[attempt.number]) or attempt.state == "stopped":
            return f'the run "{run}" was stopped: {reason or "its rows do not show why"}'
        return None


def _get_provenance(run: Run, attempt: Attempt | None) -> Provenance:
    """Return where the rows of `run` came from. An import is a table until `attempt` shows logs."""
    if not run.imported:
        return "harness"
    if run.command:
        return "command"
    kinds = {source.kind for source in attempt.sources} if attempt else set()
    return "log" if kinds and "table" not in kinds else "table"
