"""Refuse, before a plan is locked, what a harness run would refuse or silently get wrong."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from harness.errors import InputError
from harness.models.pool import PrompterPool
from harness.models.validation import validate_checkpoint
from harness.runner.validation import validate_requests
from harness.spec.models import MAIN, Checkpoint
from harness.task_api.context import Context
from harness.task_api.task import Task
from harness.task_api.templates import reject_unfilled_slots
from prereg.plan.compiler import CompiledPlan
from prereg.plan.weights import create_checkpoint, is_harness_installed
from prereg.study.history import History


def validate_new_runs(history: History, plan: CompiledPlan, *, with_models: bool) -> None:
    """Validate each harness run of `plan` that is not locked already in `history`.

    `with_models` also builds every request and validates the checkpoints and adapters, if the
    harness extra is installed. It needs a `plan` that was compiled with its models.

    Raises:
        InputError: naming the run and the first fault.
    """
    locked_runs = history.current.lock.runs if history.locks else {}
    for name, compiled in plan.runs.items():
        if compiled.task is None or locked_runs.get(name) == plan.lock.runs[name]:
            continue
        with add_run_to_errors(name):
            tables = compiled.design.tables.values()
            columns = {column for table in tables for column in table.columns.column_names}
            for template in compiled.task.list_templates():
                reject_unfilled_slots(template, columns)
            if with_models and is_harness_installed():
                _validate_with_models(plan, name, compiled.task)


def list_checkpoints(plan: CompiledPlan, name: str) -> dict[str, Checkpoint]:
    """Return each model of the run `name`, whose models `plan` must have located."""
    directories = plan.runs[name].directories
    return {
        model_name: create_checkpoint(model, directories["models", model_name])
        for model_name, model in plan.lock.runs[name].models.items()
    }


def create_initial_context(plan: CompiledPlan, name: str, models: PrompterPool) -> Context:
    """Return the context of the run `name` before it, or any run that it needs, has results."""
    seed, dependencies = plan.lock.seed, plan.lock.runs[name].after
    earlier_runs = {other: Context(plan.runs[other].design, seed) for other in dependencies}
    return Context(plan.runs[name].design, seed, None, models.prompter, earlier_runs)


@contextmanager
def add_run_to_errors(name: str) -> Iterator[None]:
    """Prefix the message of any InputError with the run `name`."""
    try:
        yield
    except InputError as error:
        raise InputError(f'The run "{name}": {error}') from None


def _validate_with_models(plan: CompiledPlan, name: str, task: Task) -> None:
    checkpoints, directories = list_checkpoints(plan, name), plan.runs[name].directories
    adapters = {key: directories["adapters", key] for key in plan.lock.runs[name].adapters}
    for model_name, checkpoint in checkpoints.items():
        validate_checkpoint(checkpoint, adapters if model_name == MAIN else {})
    models = PrompterPool(checkpoints)
    _validate_template_options(checkpoints[MAIN].template_options, models)
    validate_requests(task, create_initial_context(plan, name, models), models, adapters)


def _validate_template_options(options: Mapping[str, object], models: PrompterPool) -> None:
    templates = [models.prompter(name).template for name in models.checkpoints]
    for option in options:
        if not any(template and template.has_variable(option) for template in templates):
            raise InputError(
                f'`template_options` sets "{option}", which no chat template of the run reads. '
                "Check its spelling and `chat`, or remove it."
            )
