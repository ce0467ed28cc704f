"""The hash chain. Each entry names the one before it, and the SHA-256 of each file it adds.

An entry's file is named after its own digest, so that the last entry is covered too.
"""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal

from ledgers.canonical_json import compute_digest, hash_bytes
from ledgers.errors import RecordError
from ledgers.formats import JOURNAL_DECODERS, decode_versioned

MAX_ENTRY_BYTES = 2**24

type EventKind = Literal[
    "pilot",
    "lock",
    "amend",
    "start",
    "part",
    "fit",
    "train",
    "stop",
    "seal",
    "import",
    "invoke",
    "output",
]
type Scalar = bool | int | float | str
type Cause = Literal["interrupted", "failed", "rule", "no_output", "rejected", "held_out_items"]


@dataclass(frozen=True)
class RowRange:
    """Rows `start` up to `stop` of one stage."""

    stage: str
    start: int
    stop: int


@dataclass(frozen=True)
class ImportSource:
    """A file that results were imported from.

    Attributes:
        began: The start time that the file states.
        predating_reasons: Why its results may be older than `began`.
        levels: The factor levels that all of its rows have.
        metadata: The settings that a log states, such as `model` and `num_fewshot`.
        row_count: How many rows of the run it supplied. Format 1 does not record it.
    """

    name: str
    kind: str
    sha256: str | None
    began: datetime | None = None
    fingerprints: tuple[str, ...] = ()
    predating_reasons: tuple[str, ...] = ()
    levels: dict[str, Scalar] = field(default_factory=dict)
    metadata: dict[str, Scalar] = field(default_factory=dict)
    row_count: int | None = None


@dataclass(frozen=True)
class PlanOrder:
    """The order in which the plan was written. It is kept out of the lock's digest."""

    runs: tuple[str, ...]
    families: tuple[tuple[str, tuple[int, ...]], ...]
    gates: tuple[str, ...]


@dataclass(frozen=True)
class Event:
    """What a journal entry records. docs/record.md lists the fields of each `kind`."""

    kind: EventKind
    lock: str | None = None
    order: PlanOrder | None = None
    attempt: int | None = None
    run: str | None = None
    stage: str | None = None
    spans: tuple[RowRange, ...] = ()
    sources: tuple[ImportSource, ...] = ()
    cause: Cause | None = None
    reason: str | None = None
    # The factor levels of an `invoke` or `output` event, and the exit status of its program.
    levels: dict[str, Scalar] = field(default_factory=dict)
    exit_status: int | None = None


@dataclass(frozen=True)
class Entry:
    """One link of the chain. `files` maps each path that it adds to that file's SHA-256."""

    format: int
    index: int
    previous: str | None
    time: datetime
    event: Event
    files: dict[str, str]

    @cached_property
    def digest(self) -> str:
        return compute_digest(self)

    @property
    def name(self) -> str:
        return f"journal/{self.index:06d}-{self.digest[:16]}.json"


def parse_next_entry(last: Entry | None, name: str, content: bytes) -> Entry:
    """Parse `content`, the file `name`, as the entry that follows `last`.

    Raises:
        RecordError: if the file has changed, is malformed, or does not continue the chain.
    """
    digest = hash_bytes(content)
    if not name.endswith(f"-{digest[:16]}.json"):
        raise RecordError(f"{name} has changed, or is no journal entry: its hash is not its name.")
    entry = decode_versioned(JOURNAL_DECODERS, content, Entry, name)
    # The digest is that of the stored bytes, whatever fields a later release adds.
    entry.__dict__["digest"] = digest
    index, previous = (last.index + 1, last.digest) if last else (0, None)
    if entry.index > index:
        raise RecordError(f"journal/{index:06d}-*.json is missing, before {name}.")
    if (entry.index, entry.previous, entry.name) != (index, previous, name):
        raise RecordError(f"{name} does not follow from the entry before it.")
    if entry.time.tzinfo is None or not entry.files:
        raise RecordError(f"{name} is malformed: it lacks a time zone, or adds no file.")
    return entry
