"""`amend`: add a changed plan to the record as a new lock."""

from pathlib import Path

from harness.errors import InputError
from prereg.api.lock import LockResult, commit_lock
from prereg.plan.compiler import compile_plan
from prereg.study.history import History, StrPath
from prereg.study.locks import diff_locks


def amend(
    study: StrPath = ".", *, reason: str, timestamp: str | None = None, sign: StrPath | None = None
) -> LockResult:
    """Freeze the changed plan as a new lock, chained to the last.

    `reason` says what changed and why. `timestamp` and `sign` are as in `lock`.

    Raises:
        InputError: if `reason` is empty, or the plan is invalid or unchanged.
        RecordError: if the study has no lock, or its record fails verification.
    """
    if not reason.strip():
        raise InputError("An amendment needs a reason. Say what changed, and why.")
    history = History.from_study(Path(study))
    current = history.current.lock
    compiled = compile_plan(Path(study), history, hash_models=True)
    if not diff_locks(current, compiled.lock):
        raise InputError("The plan, its data and its models match the lock: nothing to amend.")
    return commit_lock(history, compiled, "amend", reason, timestamp, sign)
