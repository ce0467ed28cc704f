"""`verdict`: evaluate every test and gate from the record."""

from dataclasses import replace
from pathlib import Path

from prereg.analysis.verdict import Verdict, VerdictBuilder
from prereg.audit.packed_verdict import list_changed_gates
from prereg.study.history import History, StrPath


def verdict(path: StrPath = ".") -> Verdict:
    """Evaluate every cell and gate of `path`: a study, a record or an archive. Write nothing.

    Raises:
        InputError: `path` does not exist.
        RecordError: the record has no lock, or fails verification.
    """
    history = History.from_path(Path(path))
    result = VerdictBuilder(history).build_verdict()
    return replace(result, changed_gates=list_changed_gates(history, result))
