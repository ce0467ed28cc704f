"""The preconditions and the final journal entries that `run`, `import` and `pilot` share."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.errors import InputError, suggest_name
from ledgers.attempts import Attempt, build_manifest
from ledgers.canonical_json import encode_canonical_json
from ledgers.errors import RecordError
from ledgers.journal import Cause, Event
from ledgers.paths import MANIFEST
from ledgers.writer import Files, Writer
from prereg.plan.compiler import CompiledPlan
from prereg.study.history import History
from prereg.study.item_identity import match_items
from prereg.study.locks import Lock


@dataclass(frozen=True)
class AttemptSummary:
    """`state` is sealed, or stopped with the `reason` that the run's own rule gave.

    `rows` were written or supplied. An import's `missing_rows` lack a value, under a policy.
    `attempt` numbers it within the record, and `number_in_run` within its run.
    """

    run: str
    attempt: int
    state: str
    rows: int
    reason: str | None = None
    missing_rows: int = 0
    number_in_run: int = 1


@dataclass(frozen=True)
class RunResult:
    """The digest of the `record` after a command, and the `attempts` that it ended."""

    record: str
    attempts: list[AttemptSummary]


def summarize_attempt(attempt: Attempt, reason: str | None = None) -> AttemptSummary:
    """Return the summary of `attempt`, which a stop rule ended for `reason` if that is given."""
    rows = sum(span.stop - span.start for span in attempt.spans)
    return AttemptSummary(
        attempt.run,
        attempt.number,
        attempt.state,
        rows,
        reason,
        number_in_run=attempt.number_in_run,
    )


def require_run(lock: Lock, name: str, imported: bool) -> None:
    """Raise InputError unless `lock` has the run `name`, and `imported` says how it gets rows."""
    if name not in lock.runs:
        raise InputError(f'The plan has no run "{name}". {suggest_name(name, lock.runs)}')
    if (lock.runs[name].task == "import") != imported:
        command = "run" if imported else "import"
        raise InputError(f'The run "{name}" gets its rows from `prereg {command}`.')


def require_pilot_items(history: History, compiled: CompiledPlan, name: str) -> None:
    """Check that the run `name` of `compiled` has pilot items, which `history` does not hold out.

    Raises:
        InputError: if the run sets no items aside.
        RecordError: if the current lock holds out one of them.
    """
    if not compiled.runs[name].run.set_aside:
        raise InputError(f'The run "{name}" sets no items aside. Give its `items` a `pilot` share.')
    if history.locks:
        lock, pilot_items = history.current.lock, compiled.runs[name].select_items("all")
        for locked_run in lock.runs:
            if match_items(history.get_items(lock, locked_run), [pilot_items]).any():
                raise RecordError(
                    f'This pilot would use items that the lock holds out for "{locked_run}". '
                    "Restore the seed and the pilot share, or amend the lock first."
                )


def require_reason(replace: str | None) -> None:
    """Raise InputError if `replace`, the reason for a replacement, is blank."""
    if replace is not None and not replace.strip():
        raise InputError("A replacement needs a reason. Say what went wrong.")


def build_manifest_file(directory: str, lock: str, files: Mapping[str, str]) -> Files:
    """Return the manifest of the attempt in `directory`, from the digests of `lock` and `files`."""
    return [(f"{directory}/{MANIFEST}", build_manifest(lock, files))]


def seal_attempt(writer: Writer, attempt: Attempt) -> None:
    """Write the manifest of `attempt`. Nothing can be added to it afterwards."""
    event = Event("seal", attempt=attempt.number)
    writer.commit(event, build_manifest_file(attempt.directory, attempt.lock, attempt.files))


def stop_attempt(writer: Writer, attempt: Attempt, cause: Cause, reason: str | None) -> None:
    """Record that `attempt` stopped for `cause`. Only the cause `rule` is final."""
    name = f"{attempt.directory}/stop-{len(writer.record.entries):06d}.json"
    event = Event("stop", attempt=attempt.number, cause=cause, reason=reason)
    writer.commit(event, [(name, encode_canonical_json({"cause": cause, "reason": reason}))])
