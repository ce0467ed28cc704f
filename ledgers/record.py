"""Open a record and verify its hashes.

Opening it enforces four rules:
1. The journal is one unbroken chain.
2. Every file that it lists exists, is listed once, and has its hash.
3. No other file exists, except dotfiles and the files of a write that crashed.
4. Every later read is checked against the same hashes.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ledgers.attempts import Attempt, apply_entry
from ledgers.canonical_json import decode_json, hash_bytes
from ledgers.errors import RecordError
from ledgers.journal import MAX_ENTRY_BYTES, Entry, parse_next_entry
from ledgers.paths import MANIFEST
from ledgers.storage import MAX_FILE_BYTES, DirectoryStorage, Storage, translate_storage_errors

STAGING = ".staging"
PENDING = f"{STAGING}/entry.json"


class Record:
    """The verified journal, attempts and file digests of the record in `storage`.

    Raises:
        RecordError: if one of the module's four rules is violated.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.entries: list[Entry] = []
        self.attempts: list[Attempt] = []
        self.files: dict[str, str] = {}
        self._pilot_locks: set[str] = set()
        # In this order, a file that a writer adds meanwhile is either pending or journalled.
        existing_files, pending_files = storage.list_sizes(), self._read_pending_files()
        self.load_new_entries()
        self._verify_files()
        unlisted_files = sorted(
            name
            for name in existing_files
            if name not in self.files and not name.startswith("journal/")
        )
        open_directories = tuple(f"{a.directory}/" for a in self.attempts if a.state == "open")
        for name in unlisted_files:
            is_torn_part = name.startswith(open_directories) and name.endswith(
                (".parquet", ".safetensors")
            )
            if name not in pending_files and not is_torn_part:
                hint = "Its entry is missing" if name.endswith(MANIFEST) else "It was added"
                raise RecordError(
                    f"{name} is in no journal entry. {hint}, or the journal was truncated."
                )

    @property
    def head(self) -> str | None:
        """The digest of the last journal entry, or None for an empty record."""
        return self.entries[-1].digest if self.entries else None

    def load_new_entries(self) -> None:
        """Read the journal entries that were written since the last call."""
        self._sizes = self.storage.list_sizes()
        names = sorted(name for name in self._sizes if name.startswith("journal/"))
        for name in names[len(self.entries) :]:
            last = self.entries[-1] if self.entries else None
            self.append(parse_next_entry(last, name, self._read_content(name, MAX_ENTRY_BYTES)))

    def append(self, entry: Entry) -> None:
        """Add the verified `entry` to the in-memory state."""
        for name in entry.files:
            if name in self.files or name.startswith("journal/"):
                raise RecordError(f"{entry.name} writes {name} a second time.")
        apply_entry(self.attempts, entry, self._pilot_locks)
        self.entries.append(entry)
        self.files |= entry.files

    def read(self, name: str, limit: int = MAX_FILE_BYTES) -> bytes:
        """Return the content of the journalled file `name`, of at most `limit` bytes.

        Raises:
            RecordError: if the file is not in the journal, is too large, or has changed.
        """
        if name not in self.files:
            raise RecordError(f"{name} is required, and is in no journal entry.")
        content = self._read_content(name, limit)
        self._check_digest(name, hash_bytes(content))
        return content

    def list_contents(self) -> list[str]:
        """Return the paths of all journalled files and journal entries, sorted."""
        return sorted([*self.files, *(entry.name for entry in self.entries)])

    def read_stored(self, name: str) -> bytes:
        """Return the content of `name`, which may be any path of `list_contents`."""
        return self.read(name) if name in self.files else self._read_content(name, MAX_ENTRY_BYTES)

    def _read_content(self, name: str, limit: int) -> bytes:
        if name not in self._sizes:
            self._sizes = self.storage.list_sizes()
        if self._sizes[name] > limit:
            raise RecordError(f"{name} is larger than the limit of {limit:,} bytes.")
        with translate_storage_errors(name), self.storage.open(name) as file:
            return file.read(self._sizes[name])

    def _verify_files(self) -> None:
        if not self.files.keys() <= self._sizes.keys():
            self._sizes = self.storage.list_sizes()
        for name in self.files:
            if name not in self._sizes:
                raise RecordError(f"{name} is in the journal, and is missing.")
            if self._sizes[name] > MAX_FILE_BYTES:
                raise RecordError(f"{name} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        with ThreadPoolExecutor(4) as pool:
            for name, digest in zip(self.files, pool.map(self._hash_file, self.files), strict=True):
                self._check_digest(name, digest)

    def _hash_file(self, name: str) -> str:
        with translate_storage_errors(name), self.storage.open(name) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]

    def _check_digest(self, name: str, digest: str) -> None:
        if digest != self.files[name]:
            raise RecordError(
                f"{name} has changed: its SHA-256 is {digest[:16]}, and the journal has "
                f"{self.files[name][:16]}. Restore the file."
            )

    def _read_pending_files(self) -> dict[str, str]:
        if isinstance(self.storage, DirectoryStorage) and (self.storage.root / PENDING).is_file():
            with suppress(FileNotFoundError, RecordError), self.storage.open(PENDING) as file:
                return decode_json(file.read(MAX_ENTRY_BYTES), Entry, PENDING).files
        return {}
