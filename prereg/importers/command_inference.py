"""Draft the `command` that repeats the evaluation of lm-eval or Inspect logs on other models."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InputError
from prereg import readers
from prereg.study.command_arguments import (
    MAX_ARGUMENT_BYTES,
    escape_placeholders,
    find_secret_option,
)

LM_EVAL_DUMMY, INSPECT_NO_MODEL, INSPECT_MOCK = "dummy", "none/none", "mockllm/model"
DEFAULT_BATCH_SIZE = 8
# These arguments of lm-eval select the weights, which the plan's levels replace.
_WEIGHTS_ARGUMENTS = ("pretrained", "model", "peft", "delta", "revision")
_LM_EVAL_DEFAULT_SEEDS = {
    "random_seed": 0,
    "numpy_seed": 1234,
    "torch_seed": 1234,
    "fewshot_seed": 1234,
}
# Inspect has an option of the same name for each of these settings.
_INSPECT_METADATA = ("temperature", "max_tokens", "seed")
_INSPECT_GENERATION = (
    *("system_message", "top_p", "top_k", "stop_seqs", "best_of", "num_choices", "verbosity"),
    *("frequency_penalty", "presence_penalty", "effort", "reasoning_effort", "reasoning_tokens"),
)
_INSPECT_LIMITS = ("message_limit", "token_limit", "time_limit", "working_limit")


@dataclass(frozen=True)
class CommandDraft:
    """A command's `arguments`, and the local `files` that it reads, by relative path."""

    arguments: list[str]
    files: list[Path]


def is_placeholder_model(rows: readers.RowSource) -> bool:
    """Return whether the log `rows` is of its tool's dummy model, and so holds no result."""
    is_dummy = (
        rows.kind == "lm-eval" and rows.header.get("config", {}).get("model") == LM_EVAL_DUMMY
    )
    return is_dummy or rows.metadata.model in (INSPECT_NO_MODEL, INSPECT_MOCK)


def infer_command(logs: Sequence[readers.RowSource]) -> CommandDraft:
    """Return the command that evaluates `{model}` on the tasks and settings of `logs`.

    Raises:
        InputError: The logs are not of lm-eval, with their results file, or of Inspect, or they
            differ in a setting that the command needs.
    """
    if logs[0].kind == "lm-eval" and all(log.header for log in logs):
        return _infer_lm_eval_command(logs)
    if logs[0].kind == "inspect":
        return _infer_inspect_command(logs)
    raise InputError(
        f"--model drafts a command from logs of Inspect, or of lm-eval with their results file, "
        f"and {logs[0].name} is neither. Omit --model, and write `command` in the plan."
    )


def _infer_lm_eval_command(logs: Sequence[readers.RowSource]) -> CommandDraft:
    config, is_dummy = logs[0].header.get("config", {}), is_placeholder_model(logs[0])
    model_arguments = config.get("model_args") or {}
    if isinstance(model_arguments, str):
        model_arguments = dict(pair.partition("=")[::2] for pair in model_arguments.split(","))
    weights_key = "model" if "model" in model_arguments else "pretrained"
    pairs = [f"{k}={v}" for k, v in model_arguments.items() if k and k not in _WEIGHTS_ARGUMENTS]
    public_pairs = (escape_placeholders(pair) for pair in pairs if not find_secret_option([pair]))
    arguments = [
        *("lm_eval", "--model", "hf" if is_dummy else config.get("model", "hf")),
        *("--model_args", ",".join([f"{weights_key}={{model}}", *public_pairs])),
        *("--batch_size", str(DEFAULT_BATCH_SIZE if is_dummy else config.get("batch_size") or 1)),
    ]
    shot_counts = {log.metadata.num_fewshot for log in logs}
    if len(shot_counts) == 1 and None not in shot_counts:
        arguments += ["--num_fewshot", str(*shot_counts)]
    if generation := config.get("gen_kwargs"):
        arguments += [
            "--gen_kwargs",
            generation if isinstance(generation, str) else json.dumps(generation),
        ]
    arguments += _list_lm_eval_prompt_options(logs)

    tasks = [log.header.get("configs", {}).get(log.metadata.task, {}) for log in logs]
    sources = (task.get("metadata", {}).get("config_source") for task in tasks)
    directories = sorted({path.parent for path in _select_local_files(sources)})
    files = _select_local_files(
        name for task in tasks for name in _iter_strings(task.get("dataset_kwargs"))
    )
    if directories:
        # lm-eval takes one directory, and searches below it.
        root = next(
            p
            for p in (directories[0], *directories[0].parents)
            if all(d.is_relative_to(p) for d in directories)
        )
        arguments += ["--include_path", root.as_posix()]
        paths = (path for directory in directories for path in sorted(directory.iterdir()))
        files += _select_local_files(str(path) for path in paths if _is_task_definition(path))
    arguments += ["--tasks", "{item_tasks}", "--samples", "{item_ids_by_task}", "--log_samples"]
    return CommandDraft([*arguments, "--output_path", "{output_directory}"], files)


def _list_lm_eval_prompt_options(logs: Sequence[readers.RowSource]) -> list[str]:
    """Return the options for the chat template, the system instruction and the seeds of `logs`."""
    arguments = []
    if _get_shared_value(logs, "chat_template", lambda header: bool(header.get("chat_template"))):
        is_multiturn = bool(_get_shared_value(logs, "fewshot_as_multiturn"))
        arguments += ["--apply_chat_template", "--fewshot_as_multiturn", json.dumps(is_multiturn)]
    if instruction := _get_shared_value(logs, "system_instruction"):
        arguments += ["--system_instruction", escape_placeholders(instruction)]
    config = logs[0].header.get("config", {})
    seeds = {key: config.get(key, default) for key, default in _LM_EVAL_DEFAULT_SEEDS.items()}
    if seeds != _LM_EVAL_DEFAULT_SEEDS:
        arguments += ["--seed", ",".join(map(str, seeds.values()))]
    return arguments


def _infer_inspect_command(logs: Sequence[readers.RowSource]) -> CommandDraft:
    specs = {log.metadata.task: log.header for log in logs}
    tasks, files = [], []
    for spec in specs.values():
        task_files = _select_local_files([spec.get("task_file")])
        name = spec.get("task_registry_name") or spec["task"]
        tasks.append(f"{task_files[0].as_posix()}@{name}" if task_files else name)
        location = spec.get("dataset", {}).get("location") or ""
        files += task_files + _select_local_files(
            str(path.parent / location) for path in task_files
        )
    arguments = ["inspect", "eval", *tasks, "--model", "{model}"]
    arguments += _format_pairs("-T", _get_shared_value(logs, "task_args_passed"))
    arguments += _format_pairs("-M", logs[0].header.get("model_args"))
    # A listing with no model replaces the task's solver, which the evaluation must keep.
    solver = _get_shared_value(logs, "solver")
    if solver and logs[0].metadata.model != INSPECT_NO_MODEL:
        arguments += ["--solver", escape_placeholders(solver)]
        arguments += _format_pairs("-S", _get_shared_value(logs, "solver_args_passed"))
    # Without its role, a grader would default to the evaluated model.
    roles = _get_shared_value(logs, "model_roles") or {}
    arguments += _format_pairs("--model-role", {k: _to_role_value(v) for k, v in roles.items()})
    arguments += _list_inspect_settings(logs)
    config = logs[0].header.get("config", {})
    if (config.get("epochs") or 1) > 1:
        arguments += ["--epochs", str(config["epochs"])]
        arguments += ["--epochs-reducer", ",".join(logs[0].reducers)]
    if len(specs) == 1 and len(",".join(logs[0].questions).encode()) <= MAX_ARGUMENT_BYTES:
        arguments += ["--sample-id", "{item_ids}"]
    elif limit := config.get("limit"):
        arguments += [
            "--limit",
            "-".join(map(str, limit)) if isinstance(limit, list) else str(limit),
        ]
    return CommandDraft(
        [*arguments, "--display", "plain", "--log-dir", "{output_directory}"], files
    )


def _list_inspect_settings(logs: Sequence[readers.RowSource]) -> list[str]:
    """Return the options for the generation settings and the limits that all of `logs` share."""
    settings = [
        {key: log.metadata.to_dict().get(key) for key in _INSPECT_METADATA}
        | {key: log.header.get("model_generate_config", {}).get(key) for key in _INSPECT_GENERATION}
        | {key: log.header.get("config", {}).get(key) for key in _INSPECT_LIMITS}
        for log in logs
    ]
    arguments = []
    for key, value in settings[0].items():
        if value is not None and all(other[key] == value for other in settings):
            text = ",".join(value) if isinstance(value, list) else str(value)
            arguments += [f"--{key.replace('_', '-')}", escape_placeholders(text)]
    return arguments


def _to_role_value(role: Any) -> Any:
    """Return a model role of an Inspect log as `--model-role` takes it."""
    if isinstance(role, list):
        return [_to_role_value(member) for member in role]
    model_arguments = {"model_args": role["args"]} if role.get("args") else {}
    return {"model": role["model"], **role.get("config", {}), **model_arguments}


def _format_pairs(option: str, values: Mapping[str, Any] | None) -> list[str]:
    """Return `option NAME=VALUE` for each of `values` that is no credential."""
    arguments = []
    for name, value in (values or {}).items():
        pair = f"{name}={value if isinstance(value, str) else json.dumps(value)}"
        if not find_secret_option([pair]):
            arguments += [option, escape_placeholders(pair)]
    return arguments


def _get_shared_value(
    logs: Sequence[readers.RowSource],
    key: str,
    get_value: Callable[[Mapping[str, Any]], Any] | None = None,
) -> Any:
    """Return the setting `key` of `logs`, as `get_value` reads it from a header if it is given.

    Raises:
        InputError: Two logs differ in it.
    """
    values = [get_value(log.header) if get_value else log.header.get(key) or None for log in logs]
    for log, value in zip(logs, values, strict=True):
        if value != values[0]:
            raise InputError(
                f"{logs[0].name} and {log.name} differ in {key}, and a drafted command varies only "
                "the model. Draft from the logs of one setting."
            )
    return values[0]


def _select_local_files(names: Iterable[str | None]) -> list[Path]:
    """Return those of `names` that are files below the working directory, and are not hidden.

    A task that is installed in a virtual environment there is not local.
    """
    root = Path.cwd().resolve()
    paths = (Path(name).resolve() for name in names if name and "\0" not in name)
    relative_paths = (path.relative_to(root) for path in paths if path.is_relative_to(root))
    return [
        path
        for path in relative_paths
        if path.is_file() and not any(p.startswith(".") or p == "site-packages" for p in path.parts)
    ]


def _is_task_definition(path: Path) -> bool:
    return path.name.endswith(("yaml", ".yml", ".py")) and path.name != "prereg.yaml"


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(member)
