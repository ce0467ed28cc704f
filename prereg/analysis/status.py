"""Summarize the journal's history and the state of each attempt."""

from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import ClassVar

from ledgers.journal import Entry, ImportSource, Scalar
from prereg.analysis.frames import Tabular
from prereg.study.history import History
from prereg.study.locks import diff_locks


@dataclass(frozen=True)
class Step:
    """One entry of the journal. `changes` are an amendment's, and `sources` an import's.

    `files` has the levels and metadata of each of `sources`. `levels` and `exit_status` belong to
    an invocation of a command.
    """

    index: int
    time: datetime
    kind: str
    digest: str
    lock: str | None
    run: str | None
    attempt: int | None
    number_in_run: int | None
    pilot: bool
    cause: str | None
    reason: str | None
    changes: list[str]
    sources: list[str]
    files: list[ImportSource]
    levels: dict[str, Scalar]
    exit_status: int | None


@dataclass(frozen=True)
class AttemptStatus:
    """`state` is sealed, stopped or open. An open attempt resumes, unless another replaces it.

    `attempt` and `replaced_by` are numbers within the record, and `number_in_run` within `run`.
    """

    attempt: int
    run: str
    state: str
    rows: int
    pilot: bool
    imported: bool
    replaced_by: int | None
    number_in_run: int


@dataclass(frozen=True)
class Status(Tabular):
    """The current `lock`, the `record`'s head, and the runs of that lock with no attempt."""

    lock: str | None
    record: str | None
    history: list[Step]
    attempts: list[AttemptStatus]
    not_started: list[str]

    tables: ClassVar = {
        "history": "time kind run attempt number_in_run reason",
        "attempts": "attempt run number_in_run state rows",
    }


def build_status(history: History) -> Status:
    """Return the steps and attempts of `history`, without the entries for single parts."""
    record = history.record
    changes = {b.digest: diff_locks(a.lock, b.lock) for a, b in pairwise(history.locks)}
    entries = [
        entry for entry in record.entries if entry.event.kind not in ("part", "fit", "train")
    ]
    attempts = []
    for attempt in record.attempts:
        run_attempts = history.list_attempts(history.get_lock(attempt), attempt.run)
        attempts.append(
            AttemptStatus(
                attempt=attempt.number,
                run=attempt.run,
                state=attempt.state,
                rows=sum(span.stop - span.start for span in attempt.spans),
                pilot=history.is_pilot(attempt),
                imported=attempt.imported,
                replaced_by=next(
                    (a.number for a in run_attempts if a.number > attempt.number), None
                ),
                number_in_run=attempt.number_in_run,
            )
        )
    current = history.locks[-1] if history.locks else None
    not_started = (
        [r for r in current.order.runs if not history.list_attempts(current.lock, r)]
        if current
        else []
    )
    steps = [_build_step(history, entry, changes) for entry in entries]
    return Status(current.digest if current else None, record.head, steps, attempts, not_started)


def _build_step(history: History, entry: Entry, changes: dict[str, list[str]]) -> Step:
    event = entry.event
    attempt = history.record.attempts[event.attempt - 1] if event.attempt else None
    return Step(
        index=entry.index,
        time=entry.time,
        kind=event.kind,
        digest=entry.digest,
        lock=event.lock,
        run=attempt.run if attempt else None,
        attempt=event.attempt,
        number_in_run=attempt.number_in_run if attempt else None,
        pilot=history.is_pilot(attempt) if attempt else event.kind == "pilot",
        cause=event.cause,
        reason=event.reason,
        changes=changes.get(event.lock or "", []) if event.kind == "amend" else [],
        sources=[source.name for source in event.sources],
        files=list(event.sources),
        levels=event.levels,
        exit_status=event.exit_status,
    )
