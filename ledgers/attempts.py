"""The state of each attempt at a run, derived from the journal."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ledgers.errors import RecordError
from ledgers.journal import Entry, ImportSource, RowRange
from ledgers.paths import get_attempt_directory, get_lock_path


def build_manifest(lock: str, files: Mapping[str, str]) -> bytes:
    """Return the input of `sha256sum --check` for the digest `lock` and the digests in `files`."""
    digests = [(get_lock_path(lock), lock), *sorted(files.items())]
    return "".join(f"{digest}  {name}\n" for name, digest in digests).encode()


@dataclass
class Attempt:
    """One attempt at a run. `number` counts the attempts of the whole record, from 1.

    `number_in_run` counts those at the name `run`, and counts pilots separately.
    An `open` attempt can resume. A `stopped` one was ended by a locked rule, and its rows support
    no verdict. Nothing can be added to a `sealed` one.
    """

    number: int
    run: str
    lock: str
    first: Entry
    number_in_run: int
    state: Literal["open", "stopped", "sealed"] = "open"
    spans: list[RowRange] = field(default_factory=list)
    fitted: set[str] = field(default_factory=set)
    files: dict[str, str] = field(default_factory=dict)
    sources: list[ImportSource] = field(default_factory=list)
    # Whether the command of this pilot also wrote results for items that were not set aside.
    has_held_out_results: bool = False
    # Whether its command wrote results that contradicted the lock, so that none was stored.
    has_rejected_results: bool = False
    # The journal index from which results may have been known. It is None while every execution
    # has ended without a result.
    exposure_index: int | None = None
    # The journal indices of the entry that sealed it, and of its latest entry.
    seal_index: int | None = None
    last_index: int | None = None

    @property
    def directory(self) -> str:
        return get_attempt_directory(self.number, self.run)

    @property
    def imported(self) -> bool:
        """Whether another tool computed the rows, whether or not prereg started that tool."""
        return self.first.event.kind in ("import", "invoke")

    @property
    def has_omitted_rows(self) -> bool:
        """Whether this is an import whose files lacked rows of the grid. Format 1 does not say."""
        row_counts = [source.row_count for source in self.sources if source.row_count is not None]
        if self.first.event.kind != "import" or not row_counts:
            return False
        return sum(row_counts) < sum(span.stop - span.start for span in self.spans)

    def list_parts(self, stage: str) -> list[RowRange]:
        """Return the written row ranges of `stage`, in row order."""
        return sorted((s for s in self.spans if s.stage == stage), key=lambda span: span.start)


def apply_entry(attempts: list[Attempt], entry: Entry, pilot_locks: set[str]) -> None:
    """Update the attempt in `attempts` that `entry` belongs to, or append a new one.

    `pilot_locks` has the digests of the pilots' locks so far, and is updated too.

    Raises:
        RecordError: if the attempt never started or has ended, or a file is outside its directory.
    """
    event = entry.event
    if event.kind == "pilot" and event.lock:
        pilot_locks.add(event.lock)
    if event.kind in ("pilot", "lock", "amend"):
        return
    if event.attempt == len(attempts) + 1 and event.kind in ("start", "import", "invoke"):
        if event.run is None or event.lock is None:
            raise RecordError(f"{entry.name} starts an attempt without a run or a lock.")
        key = (event.run, event.lock in pilot_locks)
        earlier = (a for a in reversed(attempts) if (a.run, a.lock in pilot_locks) == key)
        number_in_run = next((attempt.number_in_run for attempt in earlier), 0) + 1
        attempts.append(Attempt(event.attempt, event.run, event.lock, entry, number_in_run))
    if event.attempt is None or not 1 <= event.attempt <= len(attempts):
        raise RecordError(f"{entry.name} belongs to an attempt that never started.")
    attempt = attempts[event.attempt - 1]
    if attempt.state != "open" or not _are_inside(attempt.directory, entry.files):
        raise RecordError(f"{entry.name} adds to an attempt that has ended, or outside it.")
    attempt.spans += event.spans
    attempt.files |= entry.files
    attempt.sources += event.sources
    attempt.has_held_out_results |= event.cause == "held_out_items"
    attempt.has_rejected_results |= event.cause == "rejected"
    _update_exposure_index(attempt, entry)
    attempt.last_index = entry.index
    if event.kind == "fit" and event.stage:
        attempt.fitted.add(event.stage)
    if event.cause == "rule":
        attempt.state = "stopped"
    elif event.kind in ("seal", "import"):
        attempt.state, attempt.seal_index = "sealed", entry.index


def _update_exposure_index(attempt: Attempt, entry: Entry) -> None:
    """Count an execution from its start, unless its next `entry` says that it had no result."""
    event = entry.event
    has_no_result = event.cause == "no_output" or (event.kind == "stop" and event.cause != "rule")
    if not has_no_result:
        if attempt.exposure_index is None:
            attempt.exposure_index = entry.index
    elif attempt.exposure_index == attempt.last_index:
        attempt.exposure_index = None


def _are_inside(directory: str, names: Iterable[str]) -> bool:
    return all(name.startswith(directory + "/") for name in names)
