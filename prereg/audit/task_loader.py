"""Rebuild the task of an attempt from the record."""

from pathlib import Path

from harness import tasks
from harness.errors import InputError
from harness.task_api.task import Task
from ledgers.attempts import Attempt
from ledgers.errors import RecordError
from ledgers.formats import is_supported_version
from prereg.plan.document import Document
from prereg.plan.schema import validate_values
from prereg.plan.task_files import load_task
from prereg.study.history import History


class NotCheckedError(Exception):
    """A level cannot be checked here. The message says what is required."""


def load_attempt_task(history: History, attempt: Attempt, trust_task_code: bool) -> Task:
    """Return the task of `attempt`. A custom task file runs only if `trust_task_code` is set.

    Raises:
        NotCheckedError: if the task is untrusted code, or is from a later release.
        RecordError: if the locked settings or stages do not match the task.
    """
    run, design = history.get_run(attempt), history.get_results(attempt).design
    if run.task_file and not trust_task_code:
        raise NotCheckedError(
            f'The run "{attempt.run}" has custom task code. Read {run.task_file.stored} in '
            "the record, and pass --trust-task-code to let it run."
        )
    is_builtin = run.task in tasks.TASKS and is_supported_version(
        history.get_lock(attempt).methods.get("tasks"), tasks.VERSION
    )
    if not (run.task_file or is_builtin):
        raise NotCheckedError(
            f'The task "{run.task}" is from a later release. Install that release.'
        )
    try:
        task_class = (
            load_task(run.task_file, history.record.read(run.task_file.stored))
            if run.task_file
            else tasks.get_builtin_task(run.task)
        )
        schema = {"properties": task_class.schema, "required": list(task_class.required)}
        settings = validate_values(Document(Path(), lines={(): 1}), (), run.settings, schema)
        task = task_class(settings, design.tables)
        layouts = [stage.to_layout(design.stages[stage.name].batch) for stage in task.stages()]
    except (InputError, KeyError) as error:
        raise RecordError(f'The locked settings of "{attempt.run}" are invalid: {error}') from None
    if layouts != list(run.stages) or task.is_cross_fitted() != run.cross_fitted:
        raise RecordError(f'The locked grid of "{attempt.run}" differs from its task definition.')
    return task
