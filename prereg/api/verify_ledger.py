"""`verify_ledger`: audit a record, level by level."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from harness.errors import InputError
from prereg.api.progress import show_progress_bars
from prereg.audit.levels import (
    Audit,
    audit_completeness,
    audit_consistency,
    locate_expected_digest,
    normalize_digest,
    require_signatures,
    require_timestamps,
)
from prereg.audit.model_files import ModelFinder, find_model_directories
from prereg.audit.replayer import replay_record
from prereg.study.history import History, StrPath, find_record
from prereg.study.signatures import verify_signatures
from prereg.study.timestamps import verify_anchors

MIN_DIGEST_LENGTH = 16


def verify_ledger(
    path: StrPath = ".",
    *,
    replay: int | Literal["all"] | None = None,
    expect: str | None = None,
    models: Sequence[StrPath] = (),
    tolerance: float | None = None,
    trust_root: StrPath | None = None,
    allowed_signers: StrPath | None = None,
    trust_task_code: bool = False,
) -> Audit:
    """Audit the study, record or archive at `path`. Nothing is written.

    replay:          how many rows to sample and run through the model again
    expect:          a published digest of the journal's head, an earlier entry, or a lock
    models:          directories that may contain the record's models and adapters
    tolerance:       a relative logit error tighter than the verifier's cap
    trust_root:      a PEM file of the timestamp authorities that you trust
    allowed_signers: an OpenSSH allowed-signers file of the keys that you trust
    trust_task_code: whether the record's own task file may run

    Raises:
        InputError: if an option is invalid. A fault of the record is a finding of the result.
    """
    _check_options(replay, expect, tolerance)
    path, root = Path(path), Path(trust_root).read_bytes() if trust_root else None
    if allowed_signers and not Path(allowed_signers).is_file():
        raise InputError(f"--allowed-signers must name a file, got {allowed_signers}.")
    options = {"replayed": replay, "anchored": trust_root, "signed": allowed_signers}
    audit = Audit(asked=[level for level, option in options.items() if option])
    with audit.check_level("intact"):
        record = find_record(path)
        audit.record = record.head
        audit.expect = locate_expected_digest(record, expect) if expect is not None else None
    if audit.levels["intact"] != "shown":
        return audit

    history = None
    with audit.check_level("complete"):
        history = History(record)
        audit_completeness(audit, history, trust_task_code)
    if history is None or audit.levels["complete"] != "shown":
        return audit
    with audit.check_level("consistent"):
        audit_consistency(audit, history, trust_task_code)
    if replay:
        with audit.check_level("replayed"):
            study = path if (path / "prereg.yaml").is_file() else path.resolve().parent
            finder = ModelFinder([*map(Path, models), *find_model_directories(study)])
            count = None if replay == "all" else replay
            with show_progress_bars() as progress:
                audit.replay = replay_record(
                    history, count, finder, tolerance, trust_task_code, progress
                )
    if allowed_signers:
        with audit.check_level("signed"):
            audit.signers = verify_signatures(history, Path(allowed_signers))
            require_signatures(history, audit.signers)
    if root is not None:
        with audit.check_level("anchored"):
            audit.anchors = verify_anchors(history, root)
            require_timestamps(history, audit.anchors)
    return audit


def _check_options(replay: int | str | None, expect: str | None, tolerance: float | None) -> None:
    if not (replay in (None, "all") or (isinstance(replay, int) and replay > 0)):
        raise InputError(f'--replay must be a count above 0 or "all", got {replay}.')
    if tolerance is not None and not tolerance > 0:
        raise InputError(f"--tolerance must be above 0, got {tolerance}.")
    if expect is not None and (
        len(digest := normalize_digest(expect)) < MIN_DIGEST_LENGTH
        or digest.strip("0123456789abcdef")
    ):
        raise InputError(
            f"--expect must be at least {MIN_DIGEST_LENGTH} hex digits of a digest, got {expect!r}."
        )
