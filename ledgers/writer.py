"""Append to a record. Files are staged, synced and renamed; their journal entry is renamed last."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from ledgers.canonical_json import encode_canonical_json, hash_bytes
from ledgers.errors import RecordError
from ledgers.formats import JOURNAL_DECODERS, get_current_format
from ledgers.journal import Entry, Event
from ledgers.record import PENDING, STAGING, Record
from ledgers.storage import MAX_FILE_BYTES, DirectoryStorage

type Files = Iterable[tuple[str, bytes]]
type Summary = Callable[[Mapping[str, str]], Files]

WRITER_LOCK = ".writer"
COMMIT_LOCK = ".turn"
# Without this, git on Windows rewrites line endings and so every hash.
GITATTRIBUTES = b"* -text\n"


class Writer:
    """Appends to `record`, which must be in a directory. Use `acquire_writer` to create one."""

    def __init__(self, record: Record) -> None:
        if not isinstance(record.storage, DirectoryStorage):
            raise RecordError("An archive is read-only. Unpack it to add to its record.")
        self.record, self.root = record, record.storage.root

    def commit(
        self,
        event: Event,
        files: Files,
        summary: Summary | None = None,
    ) -> Entry:
        """Atomically add `files` and a journal entry for `event`, and return the entry.

        `summary` builds further files, such as a manifest, from the digests of `files`.

        Raises:
            RecordError: if a file is already in the record, or exceeds the size limit.
        """
        # The processes of a distributed run commit one at a time.
        with FileLock(self.root / COMMIT_LOCK):
            self.record.load_new_entries()
            return self._commit(event, files, summary)

    def _commit(self, event: Event, files: Files, summary: Summary | None) -> Entry:
        staging = self.root / STAGING
        staging.mkdir(exist_ok=True)
        digests: dict[str, str] = {}
        try:
            self._write_staged_files(files, digests)
            self._write_staged_files(summary(dict(digests)) if summary else (), digests)
            index, head = len(self.record.entries), self.record.head
            entry = Entry(
                get_current_format(JOURNAL_DECODERS), index, head, datetime.now(UTC), event, digests
            )
            _write_file(self.root / PENDING, encode_canonical_json(entry))
            _sync_directory(staging)
            for position, name in enumerate(digests):
                self._move_file(staging / str(position), name)
            self._move_file(self.root / PENDING, entry.name)
            self.record.append(entry)
        except BaseException:
            # An interrupt can occur before or after the last rename.
            self.record.load_new_entries()
            self.quarantine_files(digests.keys() - self.record.files.keys())
            raise
        return entry

    def quarantine_files(self, names: Iterable[str]) -> None:
        """Move the files `names`, which an unfinished write left, out of the record."""
        for name in names:
            if (self.root / name).exists():
                self._move_file(self.root / name, f".set-aside/{name}")
        shutil.rmtree(self.root / STAGING, ignore_errors=True)

    def _write_staged_files(self, files: Files, digests: dict[str, str]) -> None:
        for name, content in files:
            if name in self.record.files or name in digests:
                raise RecordError(f"{name} is sealed, and is never rewritten.")
            if len(content) > MAX_FILE_BYTES:
                raise RecordError(f"{name} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
            _write_file(self.root / STAGING / str(len(digests)), content)
            digests[name] = hash_bytes(content)

    def _move_file(self, source: Path, name: str) -> None:
        target = self.root / name
        new_directories = [directory for directory in target.parents if not directory.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
        for path in (target, *new_directories):
            _sync_directory(path.parent)


@contextmanager
def acquire_writer(record: Record) -> Iterator[Writer]:
    """Yield the only writer of `record`.

    Raises:
        RecordError: if another process is writing, or has written since `record` was opened.
    """
    writer, head = Writer(record), record.head
    writer.root.mkdir(exist_ok=True)
    try:
        file_lock = FileLock(writer.root / WRITER_LOCK).acquire(blocking=False)
    except Timeout:
        raise RecordError(
            "Another command is writing to this record. Wait until it ends. If none is running, "
            f"one was killed on a file system without flock: delete {writer.root / WRITER_LOCK}."
        ) from None
    with file_lock:
        # Without flock a lock is the file's existence, so a killed writer leaves this one locked.
        (writer.root / COMMIT_LOCK).unlink(missing_ok=True)
        record.load_new_entries()
        if record.head != head:
            raise RecordError("Another command has just written to this record. Try again.")
        writer.quarantine_files(record.storage.list_sizes().keys() - record.list_contents())
        attributes = writer.root / ".gitattributes"
        if not attributes.exists() or not attributes.stat().st_size:
            _write_file(attributes, GITATTRIBUTES)
        yield writer


def _write_file(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync_directory(directory: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
