"""Lock a plan, run it on a language model, and get verdicts that a reviewer can audit.

Every name is imported lazily, so a command loads only the modules that it uses.
"""

from importlib.util import find_spec
from pathlib import Path

lazy from harness.errors import InputError
lazy from harness.spec.items import Item
lazy from harness.spec.layout import Grid
lazy from harness.spec.requests import Edit, Generation, Reading, Request
lazy from harness.spec.rows import Row
lazy from harness.task_api.context import Context
lazy from harness.task_api.task import Stage, Task
lazy from ledgers.errors import RecordError
lazy from prereg.api.amend import amend
lazy from prereg.api.check import check
lazy from prereg.api.demo import demo
lazy from prereg.api.import_results import import_results
lazy from prereg.api.init import init
lazy from prereg.api.lock import lock
lazy from prereg.api.pack import pack
lazy from prereg.api.pilot import pilot
lazy from prereg.api.power import power
lazy from prereg.api.report import report
lazy from prereg.api.rows import export_rows, rows
lazy from prereg.api.run import run
lazy from prereg.api.statistics import (
    adjust,
    auc,
    average_precision,
    cv_r2,
    f1,
    kappa,
    mcc,
    mean,
    pearson,
    proportion,
    quantile,
    ratio,
    residual_sign,
    spearman,
    tpr_at_fpr,
)
lazy from prereg.api.status import status
lazy from prereg.api.verdict import verdict
lazy from prereg.api.verify_ledger import verify_ledger
lazy from prereg.version import __version__

__all__ = [
    "Context",
    "Edit",
    "Generation",
    "Grid",
    "InputError",
    "Item",
    "Reading",
    "RecordError",
    "Request",
    "Row",
    "Stage",
    "Task",
    "__version__",
    "adjust",
    "amend",
    "auc",
    "average_precision",
    "check",
    "cv_r2",
    "demo",
    "export_rows",
    "f1",
    "import_results",
    "init",
    "kappa",
    "lock",
    "mcc",
    "mean",
    "pack",
    "pearson",
    "pilot",
    "power",
    "proportion",
    "quantile",
    "ratio",
    "report",
    "residual_sign",
    "rows",
    "run",
    "spearman",
    "status",
    "tpr_at_fpr",
    "verdict",
    "verify_ledger",
]


def _reject_shadowed_packages() -> None:
    """Raise ImportError if a user's module shadows one of the sibling packages."""
    for package in ("stats", "ledgers", "harness", "replay"):
        spec = find_spec(package)
        if spec and spec.origin and Path(spec.origin).parent != Path(__file__).parents[1] / package:
            raise ImportError(
                f"{spec.origin} hides the package `{package}` of prereg-audit. Rename that file, "
                "or work from another directory or virtual environment."
            )


_reject_shadowed_packages()
