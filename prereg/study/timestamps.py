"""Request and verify the RFC 3161 timestamps of each lock and of the journal's head."""

from dataclasses import dataclass
from datetime import datetime

from harness.errors import InputError
from ledgers.errors import RecordError
from ledgers.paths import HEAD_STAMP, get_timestamp_path
from prereg.study.history import History
lazy from ledgers.timestamps import TimestampError, request_timestamp, verify_timestamp


@dataclass(frozen=True)
class Anchors:
    """The timestamp of each lock, by digest, and of the head. None means that there is none."""

    locks: dict[str, datetime | None]
    head: datetime | None


def fetch_timestamp(url: str, digest: str) -> bytes:
    """Return a token for `digest` from the authority at `url`, or raise InputError."""
    try:
        return request_timestamp(url, digest)
    except TimestampError as error:
        raise InputError(str(error)) from None


def verify_anchors(history: History, trust_root: bytes) -> Anchors:
    """Return the timestamps of `history`, verified against the PEM `trust_root`.

    Raises:
        RecordError: if a token is invalid.
    """
    record = history.record

    def verify_token(name: str, token: bytes | None, digest: str) -> datetime | None:
        try:
            return None if token is None else verify_timestamp(token, digest, trust_root)
        except TimestampError as error:
            raise RecordError(f"{name} is invalid: {error}") from None

    locks = {}
    for version in history.locks:
        name = get_timestamp_path(version.digest)
        token = record.read(name) if name in record.files else None
        locks[version.digest] = verify_token(name, token, version.digest)
    return Anchors(
        locks, verify_token(HEAD_STAMP, record.storage.read_sidecar(HEAD_STAMP), record.head or "")
    )
