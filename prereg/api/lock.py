"""`lock`: add the compiled plan to the record, and refuse later steps that differ from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ledgers.canonical_json import encode_canonical_json
from ledgers.errors import RecordError
from ledgers.journal import Event, EventKind
from ledgers.paths import get_lock_path, get_signature_path, get_timestamp_path
from ledgers.writer import Writer, acquire_writer
from prereg.plan.compiler import CompiledPlan, compile_plan
from prereg.plan.harness_checks import validate_new_runs
from prereg.study.history import History, StrPath
from prereg.study.locks import diff_locks
from prereg.study.signatures import sign_digest
from prereg.study.timestamps import fetch_timestamp

MAX_SHOWN_DIFFERENCES = 12


@dataclass(frozen=True)
class LockResult:
    """The digests of the `lock` and the `record`, and the `changes` from the previous lock.

    labelled: by run and measure, the clusters that were drawn to get reference labels
    """

    lock: str
    record: str
    changes: list[str]
    labelled: dict[str, dict[str, tuple[str, ...]]]


def lock(
    study: StrPath = ".", *, timestamp: str | None = None, sign: StrPath | None = None
) -> LockResult:
    """Freeze the plan in `study`.

    timestamp: the URL of an RFC 3161 authority that should timestamp the lock
    sign:      the file of an SSH key that should sign the lock

    Raises:
        InputError: if the plan or its data is invalid, or the timestamp or signature fails.
        RecordError: if the study is locked already, with a different plan.
    """
    history = History.from_study(Path(study))
    compiled = compile_plan(Path(study), history, hash_models=True)
    if not history.locks:
        return commit_lock(history, compiled, "lock", None, timestamp, sign)
    require_match(history, compiled)
    current = history.current.digest
    if timestamp and get_timestamp_path(current) not in history.record.files:
        raise RecordError("The plan is locked already. Use `prereg pack --timestamp URL`.")
    if sign and get_signature_path(current) not in history.record.files:
        raise RecordError("The plan is locked already. Sign the record with `prereg pack --sign`.")
    return LockResult(current, history.record.head or "", [], list_labelled(compiled))


def require_match(history: History, compiled: CompiledPlan) -> None:
    """Raise a RecordError that lists the differences if `compiled` is not the current lock."""
    if changes := diff_locks(history.current.lock, compiled.lock):
        lines = changes[:MAX_SHOWN_DIFFERENCES]
        if len(changes) > len(lines):
            lines.append(f"and {len(changes) - len(lines)} more")
        raise RecordError(
            "The plan, data or model differs from the lock:\n"
            + "".join(f"  {line}\n" for line in lines)
            + "Restore it, or record the change with `prereg amend --reason TEXT`."
        )


def add_lock(
    writer: Writer,
    history: History,
    compiled: CompiledPlan,
    kind: EventKind,
    reason: str | None = None,
    attestations: Mapping[str, bytes] | None = None,
) -> None:
    """Write `compiled`, its data files and its `attestations` (by path) as one entry of `kind`."""
    files = {
        name: data for name, data in compiled.copies.items() if name not in history.record.files
    }
    files[get_lock_path(compiled.digest)] = encode_canonical_json(compiled.lock)
    files.update(attestations or {})
    event = Event(kind, lock=compiled.digest, order=compiled.order, reason=reason)
    writer.commit(event, files.items())
    history.load_new_entries()


def commit_lock(
    history: History,
    compiled: CompiledPlan,
    kind: EventKind,
    reason: str | None,
    timestamp_url: str | None,
    key_file: StrPath | None,
) -> LockResult:
    """Add `compiled` as a lock, timestamped by `timestamp_url` and signed with `key_file`."""
    validate_new_runs(history, compiled, with_models=True)
    changes = diff_locks(history.current.lock, compiled.lock) if history.locks else []
    attestations = {}
    if key_file:
        attestations[get_signature_path(compiled.digest)] = sign_digest(key_file, compiled.digest)
    if timestamp_url:
        attestations[get_timestamp_path(compiled.digest)] = fetch_timestamp(
            timestamp_url, compiled.digest
        )
    with acquire_writer(history.record) as writer:
        add_lock(writer, history, compiled, kind, reason, attestations)
    return LockResult(compiled.digest, history.record.head or "", changes, list_labelled(compiled))


def list_labelled(compiled: CompiledPlan) -> dict[str, dict[str, tuple[str, ...]]]:
    """Return the clusters that `compiled` draws for reference labels, by run and measure."""
    return {name: run.labelled for name, run in compiled.lock.runs.items() if run.labelled}
