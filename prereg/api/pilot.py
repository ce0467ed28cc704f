"""`pilot`: explore freely on the clusters that are set aside. It needs no lock."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from prereg import readers
from prereg.analysis.families import CellResult
from prereg.analysis.frames import CELL_COLUMNS, Tabular
from prereg.analysis.verdict import VerdictBuilder
from prereg.api.attempts import AttemptSummary, require_pilot_items, require_run
from prereg.api.import_results import ResultsArgument, import_compiled_plan, select_imported_run
from prereg.api.lock import list_labelled
from prereg.api.run import run_compiled_plan
from prereg.plan.compiler import CompiledPlan, compile_plan
from prereg.study.history import History, StrPath


@dataclass(frozen=True)
class Pilot(Tabular):
    """`items` has the ids that each run sets aside. The cells are exploratory.

    labelled: by run and measure, the pilot's clusters that were drawn to get reference labels
    """

    items: dict[str, tuple[str, ...]]
    attempts: list[AttemptSummary]
    cells: list[CellResult]
    labelled: dict[str, dict[str, tuple[str, ...]]]

    tables: ClassVar = {"cells": CELL_COLUMNS}


def pilot(
    study: StrPath = ".",
    *results: ResultsArgument,
    run: str | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    decimal: str = ".",
    rows_at: str | None = None,
) -> Pilot:
    """Run the harness or the command on the pilot items, or import `results` for them.

    For an imported run without results, it only lists the ids to produce results for. `run`
    limits the pilot to one run. The other options are those of `import_results`.

    Raises:
        InputError: if the plan or `results` are invalid, or a run sets no items aside.
        RecordError: if the pilot would use items that the lock holds out.
    """
    history = History.from_study(Path(study))
    compiled = compile_plan(
        Path(study), history, hash_models=False if results else [run] if run else True, pilot=True
    )
    runs, attempts = compiled.lock.runs, []
    if results:
        names = [select_imported_run(compiled, run)]
    elif run:
        require_run(compiled.lock, run, imported=run in runs and runs[run].task == "import")
        names = [run]
    else:
        names = [name for name in compiled.order.runs if runs[name].set_aside] or [
            compiled.order.runs[0]
        ]
    for name in names:
        require_pilot_items(history, compiled, name)
    if results:
        dialect = readers.Dialect(encoding, delimiter, decimal, rows_at)
        attempts = import_compiled_plan(history, compiled, names[0], results, dialect).attempts
    elif executed_names := [name for name in names if runs[name].task != "import"]:
        attempts = run_compiled_plan(history, compiled, executed_names).attempts
    items = {name: runs[name].set_aside for name in names}
    return Pilot(items, attempts, _evaluate_pilot_cells(history, compiled), list_labelled(compiled))


def _evaluate_pilot_cells(history: History, compiled: CompiledPlan) -> list[CellResult]:
    """Evaluate the cells of `compiled` on the latest pilot of each run."""
    attempts_by_run = {
        name: history.list_attempts(compiled.lock, name) for name in compiled.lock.runs
    }
    latest = {name: attempts[-1] for name, attempts in attempts_by_run.items() if attempts}
    cells = VerdictBuilder(history).evaluate_cells(compiled.lock, latest) if latest else {}
    return [
        cells[name][index] for name, order in compiled.order.families if cells for index in order
    ]
