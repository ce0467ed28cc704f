"""Render one prompt of a harness run, so that a user can read it before locking."""

from dataclasses import dataclass, replace

from harness.models.checkpoint_files import has_chat_template
from harness.models.pool import PrompterPool
from harness.runner.validation import iter_initial_requests
from harness.spec.models import Checkpoint
from prereg.plan.compiler import CompiledPlan
from prereg.plan.harness_checks import add_run_to_errors, create_initial_context
from prereg.plan.weights import create_checkpoint, find_cached_directory, is_harness_installed


@dataclass(frozen=True)
class PromptPreview:
    """The first request of `stage`, for `item`. `answers` has each scored answer's tokens."""

    stage: str
    item: str
    text: str
    token_count: int
    answers: list[list[str]]


def preview_prompt(plan: CompiledPlan, name: str) -> PromptPreview | None:
    """Return a prompt of the run `name`, or None if its tokenizers are not on this machine.

    It is from the last stage that scores answers and needs no results, or else the first stage.

    Raises:
        InputError: if the task or the model rejects the first item of a stage.
    """
    task = plan.runs[name].task
    if task is None or not is_harness_installed():
        return None
    with add_run_to_errors(name):
        if (checkpoints := _find_checkpoints(plan, name)) is None:
            return None
        models, preview = PrompterPool(checkpoints), None
        context = create_initial_context(plan, name, models)
        for stage in task.stages():
            row, requests = next(iter_initial_requests(stage, context, models), (None, ()))
            if row and requests and (preview is None or requests[0].score):
                request, decode = requests[0], models.prompter(requests[0].model).decode
                answers = [[decode([token]) for token in answer] for answer in request.score]
                text, token_count = decode(request.prompt), len(request.prompt)
                preview = PromptPreview(stage.name, row.item.id, text, token_count, answers)
    return preview


def _find_checkpoints(plan: CompiledPlan, name: str) -> dict[str, Checkpoint] | None:
    """Return the run's models from local directories and the hub's cache, with no download."""
    compiled, checkpoints = plan.runs[name], {}
    for model_name, model in plan.lock.runs[name].models.items():
        directory = compiled.directories.get(("models", model_name))
        directory = directory or find_cached_directory(model.weights)
        if directory is None or not any(directory.glob("tokenizer*")):
            return None
        if not model.weights.files and compiled.allows_chat and model.kind == "causal":
            model = replace(model, chat=has_chat_template(directory))
        checkpoints[model_name] = create_checkpoint(model, directory)
    return checkpoints
