"""`status`: list a record's history."""

from pathlib import Path

from prereg.analysis.status import Status, build_status
from prereg.plan.document import PLAN
from prereg.study.history import History, StrPath


def status(path: StrPath = ".") -> Status:
    """Return the history and the attempts of `path`: a study, a record or an archive.

    Raises:
        InputError: if `path` does not exist.
        RecordError: if the record fails verification.
    """
    study = Path(path)
    is_study = (study / PLAN).is_file()
    return build_status(History.from_study(study) if is_study else History.from_path(study))
