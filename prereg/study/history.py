"""A verified record, read as locks and the attempts made under them. It runs no task code."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from harness.errors import InputError
from harness.results.reader import AttemptResults
from harness.spec.items import RunDesign, Table
from harness.spec.layout import ITEMS
from ledgers.attempts import Attempt
from ledgers.canonical_json import compute_digest, hash_bytes
from ledgers.errors import RecordError
from ledgers.formats import LOCK_DECODERS, decode_versioned, is_supported_version
from ledgers.journal import Entry, PlanOrder
from ledgers.paths import RECORD, get_lock_path
from ledgers.record import Record
from ledgers.storage import DirectoryStorage, ZipStorage
from prereg.study.item_identity import ItemSet
from prereg.study.item_tables import build_design, read_table
from prereg.study.item_text import ItemText
from prereg.study.locks import MAX_CELLS, DataFile, Lock, Run, sort_topologically
from stats import catalog
from stats.corrections import CORRECTIONS

type StrPath = str | PathLike[str]
FIRST_EVENT_KINDS = {"import": "import", "command": "invoke"}
MAX_LOCK_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class LockVersion:
    """A lock, or a pilot's copy of the plan, with the entry that added it."""

    digest: str
    lock: Lock
    order: PlanOrder
    entry: Entry


class History:
    """The locks and attempts of the verified `record`.

    locks:        the study's locks in order, without the pilots' copies of the plan
    by_digest:    every lock, including those copies
    seen_results: each hash that any lock lists there, with the first such journal index

    Raises:
        RecordError: if a lock is malformed, or an attempt is not under the lock in force.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self.locks: list[LockVersion] = []
        self.by_digest: dict[str, LockVersion] = {}
        self.seen_results: dict[str, int] = {}
        self._attempts_by_digest: dict[str, list[Attempt]] = {}
        self._texts: dict[DataFile, ItemText] = {}
        self._item_sets: dict[tuple[ItemText, tuple[str, ...], bool], ItemSet] = {}
        self._tables: dict[str, Table] = {}
        self._designs: dict[str, RunDesign] = {}
        self._results: dict[int, AttemptResults] = {}
        self._applied_count = 0
        self._apply_new_entries()

    @classmethod
    def from_study(cls, study: Path) -> History:
        """Open the record in the directory `study`. It is empty before the first write."""
        return cls(Record(DirectoryStorage(study / RECORD)))

    @classmethod
    def from_path(cls, path: Path) -> History:
        """Open the record at `path`: a study directory, a record directory or an archive."""
        return cls(find_record(path))

    @property
    def current(self) -> LockVersion:
        """The lock in force. Raises RecordError before the first lock."""
        if not self.locks:
            raise RecordError("There is no lock. Run `prereg lock` first.")
        return self.locks[-1]

    def load_new_entries(self) -> None:
        """Read the entries that were written since the record was opened."""
        self.record.load_new_entries()
        self._apply_new_entries()

    def _apply_new_entries(self) -> None:
        for entry in self.record.entries[self._applied_count :]:
            self._apply_entry(entry)
        self._applied_count = len(self.record.entries)

    def _apply_entry(self, entry: Entry) -> None:
        """Index `entry`. An attempt must start under the lock in force, or as a pilot."""
        event = entry.event
        if event.kind in ("pilot", "lock", "amend"):
            version = self._read_lock(entry)
            self.by_digest[version.digest] = version
            for fingerprint in version.lock.seen_results:
                self.seen_results.setdefault(fingerprint, entry.index)
            if event.kind != "pilot":
                self.locks.append(version)
        elif event.attempt and (attempt := self.record.attempts[event.attempt - 1]).first is entry:
            started_under = self.by_digest.get(attempt.lock)
            if not (
                started_under
                and (started_under.lock.purpose == "pilot" or started_under is self.locks[-1])
                and (run := started_under.lock.runs.get(attempt.run))
                and event.kind == FIRST_EVENT_KINDS.get(run.task, "start")
            ):
                raise RecordError(f"{entry.name} starts a run that the lock in force lacks.")
            digest = started_under.lock.get_run_digest(attempt.run)
            self._attempts_by_digest.setdefault(digest, []).append(attempt)

    def get_lock(self, attempt: Attempt) -> Lock:
        """Return the lock that `attempt` started under."""
        return self.by_digest[attempt.lock].lock

    def get_run(self, attempt: Attempt) -> Run:
        """Return the definition of the run that `attempt` started."""
        return self.get_lock(attempt).runs[attempt.run]

    def is_pilot(self, attempt: Attempt) -> bool:
        """Return whether `attempt` ran on items that were set aside."""
        return self.get_lock(attempt).purpose == "pilot"

    def format_attempt(self, attempt: Attempt) -> str:
        """Return the name of `attempt` in messages, such as `attempt 1 of "eval"`."""
        noun = "pilot" if self.is_pilot(attempt) else "attempt"
        return f'{noun} {attempt.number_in_run} of "{attempt.run}"'

    def list_attempts(self, lock: Lock, run: str) -> list[Attempt]:
        """Return every attempt, under any lock, at `run` as `lock` defines it."""
        return list(self._attempts_by_digest.get(lock.get_run_digest(run), ()))

    def find_sealed_attempt(self, lock: Lock, run: str) -> Attempt | None:
        """Return the first sealed attempt at `run` in `lock`, which later runs build on."""
        return next((a for a in self.list_attempts(lock, run) if a.state == "sealed"), None)

    def get_design(self, lock: Lock, name: str) -> RunDesign:
        """Return the tables, item roles and stages of the run `name` in `lock`."""
        run, key = lock.runs[name], lock.get_run_digest(name)
        if key not in self._designs:
            try:
                tables = {table: self._get_table(run, table) for table in run.tables}
                self._designs[key] = build_design(run, tables, lock.purpose == "pilot")
            except InputError as error:
                raise RecordError(f'The locked run "{name}" is invalid: {error}') from None
        return self._designs[key]

    def get_results(self, attempt: Attempt) -> AttemptResults:
        """Return the reader of the ledger of `attempt`."""
        if attempt.number not in self._results:
            design = self.get_design(self.get_lock(attempt), attempt.run)
            if attempt.first.format == 1:
                design = design.to_legacy()
            self._results[attempt.number] = AttemptResults(self.record, attempt, design)
        return self._results[attempt.number]

    def get_items(self, lock: Lock, name: str, whole_file: bool = False) -> ItemSet:
        """Return the items that the run `name` uses, or with `whole_file` all in its file."""
        run, design = lock.runs[name], self.get_design(lock, name)
        table = design.tables[ITEMS]
        text = self._texts.setdefault(run.items, ItemText(table, run.items))
        indices = np.arange(len(table)) if whole_file else design.roles["all"]
        key = (text, (), False) if whole_file else (text, run.set_aside, lock.purpose == "pilot")
        return self._item_sets.setdefault(key, ItemSet(text, indices))

    def list_piloted_items(self) -> list[ItemSet]:
        """Return the items of every pilot."""
        pilots = filter(self.is_pilot, self.record.attempts)
        return list(dict.fromkeys(self.get_items(self.get_lock(a), a.run) for a in pilots))

    def restore_line_endings(self, name: str, content: bytes) -> bytes:
        """Return the locked file `name` if `content` differs only in line endings, or `content`."""
        runs = self.locks[-1].lock.runs.values() if self.locks else ()
        paths = {f.sha256: f.stored for run in runs for f in run.stored_files if f.name == name}
        if not paths or hash_bytes(content) in paths:
            return content
        lines = content.splitlines()
        candidates = map(self.record.read, paths.values())
        return next((locked for locked in candidates if locked.splitlines() == lines), content)

    def _get_table(self, run: Run, name: str) -> Table:
        file, fields = run.tables[name], run.fields if name == ITEMS else {}
        key = compute_digest([file, fields])
        if key not in self._tables:
            if self.record.files.get(file.stored, file.sha256) != file.sha256:
                raise RecordError(f"{file.stored} is not the file that the lock names.")
            self._tables[key] = read_table(file, self.record.read(file.stored), fields)
        return self._tables[key]

    def _read_lock(self, entry: Entry) -> LockVersion:
        digest, order = entry.event.lock or "", entry.event.order
        name = get_lock_path(digest)
        if entry.files.get(name) != digest or order is None:
            raise RecordError(f"{entry.name} does not add the lock that it names, {name}.")
        lock = decode_versioned(LOCK_DECODERS, self.record.read(name, MAX_LOCK_BYTES), Lock, name)
        previous = self.locks[-1].digest if self.locks else None
        kind = "pilot" if lock.purpose == "pilot" else "amend" if previous else "lock"
        if entry.event.kind != kind or lock.previous != (None if kind == "pilot" else previous):
            raise RecordError(f"{name} is not chained to the lock before it.")
        if not is_supported_version(version := lock.methods.get("statistics"), catalog.VERSION):
            raise RecordError(
                f"{name} names version {version} of the statistical methods, and this release has "
                f"version {catalog.VERSION}. Install a newer prereg-audit."
            )
        try:
            _check_references(lock, order)
        except (KeyError, ValueError) as error:
            raise RecordError(f"{name} is malformed: {error}") from None
        return LockVersion(digest, lock, order, entry)


def find_record(path: Path) -> Record:
    """Open the record at `path`: a study directory, a record directory or an archive.

    Raises:
        InputError: if `path` does not exist.
        RecordError: if it contains no record, or one that fails verification.
    """
    if path.is_file():
        record = Record(ZipStorage(path))
    elif path.is_dir():
        is_record_directory = (path / "journal").is_dir() or (path / "locks").is_dir()
        record = Record(
            DirectoryStorage(
                path if is_record_directory and not (path / RECORD).is_dir() else path / RECORD
            )
        )
    else:
        raise InputError(f"{path} does not exist. Name a study, its record, or an archive.")
    if not record.entries:
        raise RecordError(f"{path} contains no record. Run `prereg lock` first.")
    return record


def _check_references(lock: Lock, order: PlanOrder) -> None:
    """Raise KeyError or ValueError if the untrusted `lock` or `order` names a missing part."""
    if sum(len(family.cells) for family in lock.families.values()) > MAX_CELLS:
        raise ValueError(f"it has more than {MAX_CELLS:,} cells.")
    families = {name: sorted(cells) for name, cells in order.families}
    if (sorted(order.runs), sorted(order.gates), len(order.families), families) != (
        sorted(lock.runs),
        sorted(lock.gates),
        len(lock.families),
        {name: list(range(len(family.cells))) for name, family in lock.families.items()},
    ):
        raise ValueError("its journal entry orders other runs, cells or gates than it has.")
    for name in sort_topologically({name: run.after for name, run in lock.runs.items()}):
        lock.get_run_digest(name)
        lock.runs[name].sort_derived()
        if ITEMS not in lock.runs[name].tables:
            raise ValueError(f'the run "{name}" has no items.')
    for family in lock.families.values():
        statistics = {cell.statistic for cell in family.cells}
        if family.correction not in CORRECTIONS or not statistics <= catalog.STATISTICS.keys():
            raise ValueError("it names an unknown statistic or correction.")
    for name in lock.gate_digests:
        lock.list_gate_runs(name)
