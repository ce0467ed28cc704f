"""`pack`: write a record and its verdict into one archive."""

import os
import zipfile
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import msgspec

from harness.errors import InputError
from ledgers.paths import HEAD_SIGNATURE, HEAD_STAMP, RECORD, VERDICT_FILE
from ledgers.storage import ARCHIVED_RECORD, write_archive
from ledgers.writer import GITATTRIBUTES
from prereg.analysis.verdict import VerdictBuilder
from prereg.study.history import History, StrPath
from prereg.study.signatures import sign_digest
from prereg.study.timestamps import fetch_timestamp


@dataclass(frozen=True)
class PackResult:
    """The path of the `archive`, and the digest of the `record` in it."""

    archive: str
    record: str


def pack(
    path: StrPath = ".",
    *,
    output: StrPath | None = None,
    timestamp: str | None = None,
    sign: StrPath | None = None,
) -> PackResult:
    """Write the record at `path` into one archive for reviewers.

    output:    the archive's path, by default under `report/`
    timestamp: the URL of an RFC 3161 authority that should timestamp the journal's head
    sign:      the file of an SSH key that should sign the journal's head

    Raises:
        InputError: if `output` cannot be replaced, or the timestamp or signature fails.
        RecordError: if the record is not intact.
    """
    history = History.from_path(Path(path))
    record, verdict = history.record, VerdictBuilder(history).build_verdict()
    target = Path(output or get_report_directory(Path(path)) / f"record-{verdict.record[:12]}.zip")
    if (target.exists() and not zipfile.is_zipfile(target)) or is_inside_record(history, target):
        raise InputError(
            f"{target} exists and is not an archive, or is inside the record. Change --output."
        )
    sidecars = {VERDICT_FILE: to_json(verdict), f"{ARCHIVED_RECORD}.gitattributes": GITATTRIBUTES}
    if sign:
        sidecars[HEAD_SIGNATURE] = sign_digest(sign, verdict.record)
    if timestamp:
        sidecars[HEAD_STAMP] = fetch_timestamp(timestamp, verdict.record)
    files = ((ARCHIVED_RECORD + name, record.read_stored(name)) for name in record.list_contents())
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with temporary_path.open("wb") as file:
            write_archive(file, chain(sidecars.items(), files))
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
    return PackResult(str(target), verdict.record)


def get_report_directory(path: Path) -> Path:
    """Return the `report/` directory beside the record at `path`."""
    return (path if (path / RECORD).is_dir() else path.resolve().parent) / "report"


def is_inside_record(history: History, path: Path) -> bool:
    root = getattr(history.record.storage, "root", None)
    return root is not None and path.resolve().is_relative_to(root.resolve())


def to_json(result: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(result)) + b"\n"
