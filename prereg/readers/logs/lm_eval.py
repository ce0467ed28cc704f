"""The samples files that lm-evaluation-harness writes with `--log_samples`."""

import re
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.errors import InputError
from ledgers.canonical_json import hash_file
from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import JsonObject, prefix_keys, wrap_objects
from prereg.readers.log_metadata import LogMetadata
from prereg.readers.logs.lm_eval_metrics import convert_metrics
from prereg.readers.logs.summaries import LM_EVAL_KEYS
from prereg.readers.logs.validation import (
    UNKNOWN_START,
    create_incomplete_error,
    parse_file_name_time,
)
from prereg.readers.rows import RowSource, build_locator

_FILE_NAME = re.compile(r"samples_(?P<task>.+)_(?P<time>\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(\.\d+)?)")
_NON_METRIC_KEYS = {
    *("doc_id", "filter", "doc", "target", "arguments", "resps", "filtered_resps", "metrics"),
    *("doc_hash", "prompt_hash", "target_hash"),
}
_HEADER_KEYS = (
    *("config", "configs", "group_subtasks"),
    *("chat_template", "fewshot_as_multiturn", "system_instruction"),
)
_QUESTION_KEYS = ("question", "query", "problem", "prompt", "input", "ctx", "goal", "sentence")
_CHOICES_KEYS = ("choices", "options", "endings")
# lm-eval names the model after the first of these arguments.
_MODEL_ARGUMENTS = ("peft", "delta", "pretrained", "model", "path", "engine")
_MAX_TOKENS_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens")


def matches_file(file: InputFile) -> bool:
    """Return whether `file` is a samples file."""
    return {"doc_id", "resps", "filtered_resps"} <= file.first_object.keys()


def read_rows(file: InputFile) -> RowSource:
    """Return one row for each `doc_id` and `filter`, with its metrics and its document's fields.

    Raises:
        InputError: Rows are missing, according to the results file or to another filter.
    """
    name_match = _FILE_NAME.search(file.uncompressed_path.stem)
    task = name_match["task"] if name_match else None
    results = _read_results(file, name_match["task"], name_match["time"]) if name_match else {}
    rows: dict[int, JsonObject] = {}
    metrics: dict[str, None] = {}
    questions: dict[str, str] = {}
    for line_number, sample in file.iter_objects():
        values = {key: value for key, value in sample.items() if key not in _NON_METRIC_KEYS}
        metrics |= dict.fromkeys(values)
        rows[line_number] = _build_row(sample, task, values)
        if "doc_hash" in sample:
            questions[str(sample["doc_id"])] = str(sample["doc_hash"])
    scores = results.get("results", {}).get(task, {})
    item_count = int(results.get("n-samples", {}).get(task, {}).get("effective", 0))
    try:
        _check_complete(list(rows.values()), item_count, scores, file.name)
    except InputError:
        if not file.allows_incomplete:
            raise
        scores = {}  # The reported scores include the missing rows.
    config = results.get("configs", {}).get(task, {})
    measures, errors = convert_metrics(list(rows.values()), list(metrics), config, scores)

    reasons = []
    began: datetime | None
    if results:
        began = datetime.fromtimestamp(results["date"], UTC)
    else:
        # The time in the file's name is the end of the run, so it is only an upper bound.
        began = parse_file_name_time(name_match["time"]) if name_match else None
        reasons.append(UNKNOWN_START)
    if results.get("config", {}).get("use_cache"):
        reasons.append("it was run with use_cache, so its responses may be from an earlier run")
    locate = build_locator(f"{file.name}, line", list(rows))
    source = wrap_objects(list(rows.values()), file.name, locate)
    return replace(
        source,
        kind="lm-eval",
        id_column="doc_id",
        implicit_factors=("filter",) if "filter" in source.columns else (),
        measures=tuple(measures),
        metadata=_build_metadata(results, task),
        began=began,
        predating_reasons=tuple(reasons),
        questions=questions,
        header={key: results[key] for key in _HEADER_KEYS if key in results},
    ).refuse_columns(errors)


def _read_results(file: InputFile, task: str, timestamp: str) -> JsonObject:
    """Return the results file with the same `timestamp`. Its prefix can be chosen by the user."""
    directory = file.path.parent
    for path in sorted(
        [*directory.glob(f"*_{timestamp}.json"), *directory.glob(f"*_{timestamp}.json.gz")]
    ):
        results = _open_results(path, hash_file(path))
        if results.has_keys(*LM_EVAL_KEYS) and task in results.document["results"]:
            return dict(results.document)
    return {}


@lru_cache(maxsize=1)
def _open_results(path: Path, digest: str) -> InputFile:
    """Share one parse among a suite's samples files. `digest` only keys the cache."""
    return InputFile(path, path.name)


def _build_row(sample: JsonObject, task: str | None, metrics: JsonObject) -> JsonObject:
    document = sample.get("doc", {})
    target = sample.get("target")
    texts = {
        "task": task,
        "question": _get_question(document, target),
        "choices": _get_choices(document, sample.get("arguments")),
        "target": None if target is None else str(target).strip() or None,
    }
    row = {
        "doc_id": sample["doc_id"],
        **({"filter": sample["filter"]} if "filter" in sample else {}),
    }
    row |= metrics
    row |= {key: text for key, text in texts.items() if text is not None and key not in row}
    return row | prefix_keys("doc", document)


def _get_question(document: JsonObject, target: Any) -> str | None:
    """Select from `document` alone, since the prompt varies with the template and the shots."""
    texts = {key.lower(): value for key, value in document.items() if isinstance(value, str)}
    conventional = (texts[key] for key in _QUESTION_KEYS if texts.get(key))
    others = (text for text in texts.values() if text != target)
    return next(conventional, None) or max(others, key=len, default=None) or None


def _get_choices(document: JsonObject, arguments: Any) -> list[str] | None:
    for key in _CHOICES_KEYS:
        choices = document.get(key)
        choices = choices.get("text") if isinstance(choices, dict) else choices
        if choices and isinstance(choices, list) and all(isinstance(c, str) for c in choices):
            return list(choices)
    requests = arguments.values() if isinstance(arguments, dict) else ()
    continuations = [request.get("arg_1") for request in requests]
    choices = list(dict.fromkeys(text.strip() for text in continuations if isinstance(text, str)))
    return choices if len(choices) > 1 else None


def _build_metadata(results: JsonObject, task: str | None) -> LogMetadata:
    config = results.get("config", {})
    task_config = results.get("configs", {}).get(task, {})
    arguments = config.get("model_args") or {}
    if isinstance(arguments, str):
        pairs = (argument.partition("=") for argument in arguments.split(","))
        arguments = {key.strip(): value for key, _, value in pairs}
    generation = task_config.get("generation_kwargs") or {}
    models = (arguments[key] for key in _MODEL_ARGUMENTS if key in arguments)
    return LogMetadata(
        model=next(models, None) or config.get("model") or results.get("model_name"),
        revision=arguments.get("revision") or config.get("model_sha"),
        task=task,
        num_fewshot=results.get("n-shot", {}).get(task, task_config.get("num_fewshot")),
        temperature=generation.get("temperature"),
        max_tokens=next((generation[key] for key in _MAX_TOKENS_KEYS if key in generation), None),
        seed=config.get("random_seed"),
    )


def _check_complete(rows: list[JsonObject], item_count: int, scores: JsonObject, name: str) -> None:
    ids_by_filter: dict[str | None, list[int]] = defaultdict(list)
    for row in rows:
        ids_by_filter[row.get("filter")].append(row["doc_id"])
    present_ids = {row["doc_id"] for row in rows}
    if len(unfiltered_ids := ids_by_filter.get(None, [])) > len(set(unfiltered_ids)):
        raise InputError(
            f'{name} repeats items and has no "filter" field to distinguish the rows. '
            "Run the task again with a newer lm-eval, or with one filter."
        )
    if len(present_ids) < item_count:
        cause = f"its results file counts {item_count} items and it has {len(present_ids)}"
        if not all(0 <= int(doc_id) < item_count for doc_id in present_ids):
            raise create_incomplete_error(name, cause)  # `--samples` chose ids that are not logged.
        missing_ids = (doc_id for doc_id in range(item_count) if doc_id not in present_ids)
        raise create_incomplete_error(name, f"{cause}. Missing doc_id", missing_ids)
    if not unfiltered_ids:
        reported_filters = {key.partition(",")[2] for key in scores if "," in key}
        for filter_name in sorted(reported_filters.union(map(str, ids_by_filter))):
            if absent_ids := present_ids.difference(ids_by_filter.get(filter_name, ())):
                cause = f'the filter "{filter_name}" lacks doc_id'
                raise create_incomplete_error(name, cause, sorted(absent_ids))
