"""Build a task's requests before any attempt starts, so that invalid input costs no attempt."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from harness.errors import InputError, suggest_name
from harness.models.pool import PrompterPool
from harness.spec.requests import Request
from harness.spec.rows import Row
from harness.task_api.context import Context, NotStartedError
from harness.task_api.stage_calls import build_row_requests
from harness.task_api.task import Stage, Task


def validate_requests(
    task: Task, context: Context, models: PrompterPool, adapters: Collection[str]
) -> None:
    """Build every request of `task` that needs no results. `adapters` are the plan's.

    Raises:
        InputError: if the task rejects its settings or an item, or a model rejects a request.
    """
    with suppress(NotStartedError):
        task.check(context)
    stages = task.stages()
    trains_adapters = task.trains_adapters or any(stage.train for stage in stages)
    for stage in stages:
        for _, requests in iter_initial_requests(stage, context, models):
            for name in (request.adapter for request in requests):
                if name is not None and name not in adapters and not trains_adapters:
                    raise InputError(
                        f'the stage "{stage.name}" requests the adapter "{name}", which is not '
                        f"under `adapters`. {suggest_name(name, adapters)}"
                    )


def iter_initial_requests(
    stage: Stage, context: Context, models: PrompterPool
) -> Iterator[tuple[Row, Sequence[Request]]]:
    """Yield each row of `stage` with its requests, until one needs an earlier stage's results."""
    if not stage.reads_a_model:
        return
    items = context.design.tables[stage.over].items
    with suppress(NotStartedError):
        for index in context.design.get_candidate_items(stage):
            for condition in range(stage.grid.size):
                row = Row(items[index], stage.grid.get_levels(condition))
                yield row, build_row_requests(stage, row, context, models)
