"""The six levels. None implies another, and each is shown, failed or not checked."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from harness.results.reader import AttemptResults
from harness.task_api.context import Context
from ledgers.attempts import Attempt
from ledgers.errors import RecordError
from ledgers.record import Record
from prereg.analysis.verdict import ChangedGate, VerdictBuilder
from prereg.audit.completeness import check_complete
from prereg.audit.packed_verdict import (
    check_packed_verdict,
    list_changed_gates,
    read_packed_verdict,
)
from prereg.audit.replayer import Replay, find_earlier_attempts
from prereg.audit.task_loader import NotCheckedError, load_attempt_task
from prereg.importers.ledger_parts import find_missing_rows, verify_merged_outputs
from prereg.study.history import History
from prereg.study.signatures import Signers
from prereg.study.timestamps import Anchors
from replay.measures import check_consistent

type Finding = Literal["shown", "failed", "not_checked"]

LEVELS = ("intact", "complete", "consistent", "replayed", "anchored", "signed")


@dataclass(frozen=True)
class Expected:
    """The position of `--expect` in the journal, and the number of entries after it."""

    relation: Literal["head", "ancestor"]
    entry: int
    kind: str
    later_entries: int


@dataclass
class Audit:
    """The finding of each level. `notes` explains each that failed or was not checked.

    asked:              the optional levels that the caller requested
    unfinished:         the numbers of the attempts that are not sealed, named in `unfinished_names`
    has_packed_verdict: whether `consistent` compared a packed `verdict.json` with the ledgers
    """

    levels: dict[str, Finding] = field(default_factory=lambda: dict.fromkeys(LEVELS, "not_checked"))
    notes: dict[str, str] = field(default_factory=dict)
    asked: list[str] = field(default_factory=list)
    record: str | None = None
    lock: str | None = None
    expect: Expected | None = None
    rows: int = 0
    missing_rows: int = 0
    unfinished: list[int] = field(default_factory=list)
    unfinished_names: list[str] = field(default_factory=list)
    imported: list[str] = field(default_factory=list)
    left_to_replay: list[str] = field(default_factory=list)
    has_packed_verdict: bool = False
    changed_gates: list[ChangedGate] = field(default_factory=list)
    replay: Replay | None = None
    anchors: Anchors | None = None
    signers: Signers | None = None

    @property
    def exit_status(self) -> int:
        """1 if a level failed, 2 if a requested level was not checked, and otherwise 0."""
        if "failed" in self.levels.values():
            return 1
        return 2 if any(self.levels[level] != "shown" for level in self.asked) else 0

    @contextmanager
    def check_level(self, level: str) -> Iterator[None]:
        """Record the finding of `level` from the exception, if any, that the block raises."""
        try:
            yield
            self.levels[level] = "shown"
        except RecordError as error:
            self.levels[level], self.notes[level] = "failed", str(error)
        except NotCheckedError as error:
            self.notes[level] = str(error)


def normalize_digest(digest: str) -> str:
    """Return the hex digits of `digest`, which may have the label that a command prints."""
    return re.sub(r"^((lock|record)\s+)?(sha256:)?", "", digest.strip().lower())


def locate_expected_digest(record: Record, expect: str) -> Expected:
    """Find the last entry of `record` whose digest, or whose lock's, starts with `expect`.

    Raises:
        RecordError: if there is none.
    """
    prefix = normalize_digest(expect)
    for entry in reversed(record.entries):
        lock = entry.event.lock if entry.event.kind in ("lock", "amend") else None
        if any(digest and digest.startswith(prefix) for digest in (entry.digest, lock)):
            later_count = len(record.entries) - 1 - entry.index
            relation: Literal["head", "ancestor"] = "ancestor" if later_count else "head"
            return Expected(relation, entry.index, entry.event.kind, later_count)
    raise RecordError(
        f"{prefix} is neither the journal's head nor an ancestor: it is another record."
    )


def audit_completeness(audit: Audit, history: History, trust_task_code: bool) -> None:
    """Check every attempt of `history` against its locked grid, and count its rows in `audit`.

    Raises:
        RecordError: if a locked file, a row or a fit is missing or differs.
    """
    audit.lock = history.locks[-1].digest if history.locks else None
    for version in history.by_digest.values():
        for name, run in version.lock.runs.items():
            history.get_design(version.lock, name)
            for file in (run.task_file, *(run.command.files if run.command else ())):
                if file and history.record.files.get(file.stored) != file.sha256:
                    raise RecordError(f"{file.stored} is not the file that the lock names.")
    for attempt in history.record.attempts:
        audit.rows += check_complete(history.get_results(attempt))
        if attempt.state != "sealed":
            audit.unfinished.append(attempt.number)
            audit.unfinished_names.append(history.format_attempt(attempt))
        if attempt.imported:
            if attempt.state == "sealed":
                _audit_imported_rows(audit, history.get_results(attempt))
            if attempt.run not in audit.imported:
                audit.imported.append(attempt.run)
            continue
        # If the task's code cannot be run, only the lock defines its grid.
        with suppress(NotCheckedError):
            for stage in load_attempt_task(history, attempt, trust_task_code).stages():
                if stage.fit and attempt.state == "sealed":
                    history.get_results(attempt).fitted(stage.name)


def _audit_imported_rows(audit: Audit, results: AttemptResults) -> None:
    """Count the sealed rows that lack a value, and check a command's against its outputs."""
    missing_count = int(find_missing_rows(map(results.read_values, results.design.measures)).sum())
    audit.rows -= missing_count
    audit.missing_rows += missing_count
    if results.attempt.first.event.kind == "invoke":
        verify_merged_outputs(results)


def audit_consistency(audit: Audit, history: History, trust_task_code: bool) -> None:
    """Recompute the packed verdict and the measures of `history`, and note in `audit` what remains.

    Raises:
        RecordError: if a stored value differs from the recomputed one.
        NotCheckedError: if a task is custom code and `trust_task_code` is not set.
    """
    if (packed := read_packed_verdict(history)) is not None:
        verdict = VerdictBuilder(history).build_verdict()
        check_packed_verdict(packed, verdict, history)
        audit.has_packed_verdict = True
        audit.changed_gates = list_changed_gates(history, verdict)

    def build_context(attempt: Attempt) -> Context:
        results = history.get_results(attempt)
        source_contexts = {
            name: build_context(a) for name, a in find_earlier_attempts(history, attempt).items()
        }
        return Context(
            results.design, history.get_lock(attempt).seed, results, None, source_contexts
        )

    harness_attempts = [attempt for attempt in history.record.attempts if not attempt.imported]
    # Untrusted code comes last, so that it hides no failure of a built-in task.
    for attempt in sorted(harness_attempts, key=lambda a: history.get_run(a).task_file is not None):
        unchecked_measures = check_consistent(
            load_attempt_task(history, attempt, trust_task_code), build_context(attempt)
        )
        names = [f"{attempt.run}.{measure}" for measure in unchecked_measures]
        audit.left_to_replay += [name for name in names if name not in audit.left_to_replay]


def require_timestamps(history: History, anchors: Anchors) -> None:
    """Raise NotCheckedError unless `anchors` cover the head and every lock that an attempt used.

    A timestamp on the head is later than the results, so each such lock needs its own.
    """
    used_locks = {a.lock for a in history.record.attempts if not history.is_pilot(a)}
    for lock, time in anchors.locks.items():
        if time is None and (lock in used_locks or not used_locks):
            raise NotCheckedError(f"The lock {lock[:16]} was created without --timestamp.")
    if anchors.head is None and len(history.record.entries) > len(anchors.locks):
        raise NotCheckedError("The head has no timestamp. `prereg pack --timestamp URL` adds one.")


def require_signatures(history: History, signers: Signers) -> None:
    """Require `signers` to cover every journal entry. A signature on the head covers them all."""
    has_only_signed_locks = all(signers.locks.values()) and len(signers.locks) == len(
        history.record.entries
    )
    if signers.head is None and not has_only_signed_locks:
        raise NotCheckedError("The head has no signature. `prereg pack --sign KEY_FILE` adds one.")
