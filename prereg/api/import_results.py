"""`import`: seal results that another tool produced."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path

lazy import pandas as pd

from harness.errors import InputError
from harness.spec.layout import Level
from ledgers.attempts import Attempt
from ledgers.errors import RecordError
from ledgers.journal import Event
from ledgers.paths import get_attempt_directory
from ledgers.writer import acquire_writer
from prereg import readers
from prereg.analysis.columns import Columns
from prereg.analysis.stopping import get_stop_reason
from prereg.api.attempts import (
    AttemptSummary,
    RunResult,
    build_manifest_file,
    require_reason,
    require_run,
)
from prereg.api.lock import add_lock, require_match
from prereg.api.progress import print_stderr
from prereg.importers.grid import GridImporter
from prereg.importers.ledger_parts import Values, find_missing_rows, serialize_parts, split_rows
from prereg.importers.results_files import (
    ResultsFile,
    add_results_file,
    check_distinct_results,
    list_results_files,
    open_results_file,
)
from prereg.plan.compiler import CompiledPlan, compile_plan
from prereg.study.history import History, StrPath

type ResultsArgument = str | PathLike[str] | pd.DataFrame | Mapping[str, Level]


def import_results(
    study: StrPath,
    *results: ResultsArgument,
    run: str | None = None,
    replace: str | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    decimal: str = ".",
    rows_at: str | None = None,
) -> RunResult:
    """Seal files, directories of logs or data frames as the rows of a run.

    Args:
        study: The study directory.
        results: Paths and data frames. A word such as "model=a", or a mapping such as
            {"model": "a"}, sets that factor for the results after it.
        run: The run's name, which is optional if the plan imports only one.
        replace: The reason for a new attempt at a run that has one. Its gates are exploratory.
        encoding: The encoding of text files.
        delimiter: The delimiter of CSV files, if their header does not determine it.
        decimal: The decimal mark of CSV files.
        rows_at: The dotted path of the rows in JSON files.

    Raises:
        InputError: The results are unreadable or incomplete, or do not match the lock.
        RecordError: The plan differs from the lock, or the run is sealed and `replace` is None.
    """
    history = History.from_study(Path(study))
    lock = history.current.lock
    require_reason(replace)
    plan = compile_plan(Path(study), history, hash_models=False)
    require_match(history, plan)
    name = select_imported_run(plan, run)
    attempts = history.list_attempts(lock, name)
    if attempts and not replace:
        raise RecordError(
            f'The run "{name}" is sealed, and is never rewritten. '
            "`--replace REASON` adds another attempt, whose gates are exploratory."
        )
    if replace and not attempts:
        raise InputError(f'The run "{name}" has no attempt to replace.')
    dialect = readers.Dialect(encoding, delimiter, decimal, rows_at)
    return import_compiled_plan(history, plan, name, results, dialect, replace)


def select_imported_run(plan: CompiledPlan, name: str | None) -> str:
    """Return `name`, or if it is None the only run of `plan` whose task is `import`.

    Raises:
        InputError: There is no such run, or there are several.
    """
    names = [other for other, run in plan.lock.runs.items() if run.task == "import"]
    if name is None and len(names) != 1 and len(plan.lock.runs) > 1:
        raise InputError(
            f"Name the run with --run. The plan imports: {', '.join(names) or 'none'}."
        )
    name = name or next(iter(names or plan.lock.runs))
    require_run(plan.lock, name, imported=True)
    return name


def import_compiled_plan(
    history: History,
    plan: CompiledPlan,
    name: str,
    results: Sequence[ResultsArgument],
    dialect: readers.Dialect,
    replace: str | None = None,
) -> RunResult:
    """Read `results` in `dialect`, and seal them as a new attempt at the run `name` of `plan`."""
    design = plan.runs[name].design
    importer, sources, notes = GridImporter(plan.lock, name, design), [], []
    for file in _iter_results_files(results):
        rows = open_results_file(importer, file, dialect)
        sources.append(add_results_file(importer, file, rows, has_seen_results(history, plan)))
        notes += [rows.notes[measure] for measure in importer.values if measure in rows.notes]
    importer.require_complete()
    check_distinct_results(importer, sources)

    record, is_pilot = history.record, plan.lock.purpose == "pilot"
    with acquire_writer(record) as writer:
        if is_pilot and plan.digest not in history.by_digest:
            add_lock(writer, history, plan, "pilot")
        number = len(record.attempts) + 1
        lock_digest = plan.digest if is_pilot else history.current.digest
        directory = get_attempt_directory(number, name)
        event = Event(
            "import",
            lock=lock_digest,
            attempt=number,
            run=name,
            spans=split_rows(design),
            sources=tuple(sources),
            reason=replace,
        )
        parts = serialize_parts(design, directory, importer.values)
        writer.commit(event, parts, partial(build_manifest_file, directory, lock_digest))
        history.load_new_entries()
    for note in dict.fromkeys(notes):
        print_stderr(f"note: {note}")
    summary = summarize_imported_attempt(history, record.attempts[-1], importer.values)
    return RunResult(record.head or "", [summary])


def has_seen_results(history: History, plan: CompiledPlan) -> bool:
    """Return whether `plan` or any lock lists seen results, so that files need fingerprints."""
    return any(lock.seen_results for lock in (plan.lock, *(v.lock for v in history.locks)))


def summarize_imported_attempt(
    history: History, attempt: Attempt, values: Values
) -> AttemptSummary:
    """Return the summary of the sealed `attempt`, whose measures are `values`."""
    results, is_missing = history.get_results(attempt), find_missing_rows(values.values())
    reason = get_stop_reason(Columns(history.get_run(attempt), results.design, results))
    missing_count = int(is_missing.sum())
    return AttemptSummary(
        run=attempt.run,
        attempt=attempt.number,
        state="stopped" if reason else "sealed",
        rows=len(is_missing) - missing_count,
        reason=reason,
        missing_rows=missing_count,
        number_in_run=attempt.number_in_run,
    )


def _iter_results_files(results: Sequence[ResultsArgument]) -> Iterator[ResultsFile]:
    """Yield each file of `results` with the levels that the words before it set."""
    levels: dict[str, Level] = {}
    needs_file = True
    for argument in results:
        if isinstance(argument, str) and "=" in argument and not Path(argument).exists():
            argument = dict([argument.split("=", 1)])
        needs_file = isinstance(argument, Mapping)
        if isinstance(argument, Mapping):
            levels = levels | dict(argument)
        elif not isinstance(argument, str | PathLike):
            if not hasattr(argument, "columns"):
                raise InputError(
                    f"`results` takes paths and data frames, got a {type(argument).__name__}."
                )
            yield ResultsFile(argument, None, levels)
        elif not Path(argument).is_dir():
            yield ResultsFile(Path(argument), None, levels)
        elif files := list_results_files(Path(argument), levels):
            yield from files
        else:
            raise InputError(
                f"{argument} has no log or table below it. lm-eval writes per-item results only "
                "with --log_samples."
            )
    if needs_file:
        raise InputError("Name a results file that exists. A word such as model=a goes before it.")
