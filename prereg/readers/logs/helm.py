"""HELM's `per_instance_stats.json`, with the other files of its run directory."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import JsonObject, wrap_objects
from prereg.readers.log_metadata import LogMetadata
from prereg.readers.logs.validation import (
    compute_mean,
    create_incomplete_error,
    describe_mismatch,
    format_aggregation_error,
)
from prereg.readers.rows import RowSource, build_locator

_TRIAL = "train_trial_index"
# These statistics describe the request, and are not scores.
_REQUEST_STATISTIC = re.compile(
    r"num_.*|finish_reason_.*|training_.*|inference_.*|batch_size|prompt_truncated|max_prob|logprob"
)


def matches_file(file: InputFile) -> bool:
    """Return whether `file` is an array of per-instance statistics."""
    first = file.document[0] if isinstance(file.document, list) and file.document else None
    return isinstance(first, dict) and {"instance_id", _TRIAL, "stats"} <= first.keys()


def read_rows(file: InputFile) -> RowSource:
    """Return one row for each unperturbed instance and trial, with a column for each statistic.

    HELM never pools splits. The rows are those of the split `test`, or of `valid` without one.

    Raises:
        InputError: An instance of `scenario_state.json` has no statistics.
    """
    split, rows = _collect_rows(file.document)
    if not rows:
        raise create_incomplete_error(file.name, "it has no statistics of an unperturbed instance")
    statistics = list({name: None for row in rows.values() for name in row})
    run_spec = _read_sibling(file, "run_spec.json") or {}
    metadata = _build_metadata(run_spec)
    states = (_read_sibling(file, "scenario_state.json") or {}).get("request_states", [])
    instances = {
        state["instance"]["id"]: state["instance"]
        for state in states
        if state["instance"].get("split") == split and not state["instance"].get("perturbation")
    }
    if missing_ids := instances.keys() - {instance_id for instance_id, _ in rows}:
        cause = "these instances have no statistics"
        raise create_incomplete_error(file.name, cause, sorted(missing_ids))
    errors = _compare_reported_scores(rows, statistics, split, _read_sibling(file, "stats.json"))
    objects = [
        {"instance_id": instance_id, _TRIAL: trial, **row}
        | ({"task": metadata.task} if metadata.task else {})
        | (_get_texts(instances[instance_id]) if instance_id in instances else {})
        for (instance_id, trial), row in rows.items()
    ]
    # A response from HELM's cache keeps the time of its original request.
    request_times = [state.get("result", {}).get("request_datetime") for state in states]
    is_dated = bool(request_times) and all(request_times)
    locate = build_locator(f"{file.name}, instance", [instance_id for instance_id, _ in rows])
    return replace(
        wrap_objects(objects, file.name, locate),
        kind="helm",
        id_column="instance_id",
        implicit_factors=(_TRIAL,),
        measures=tuple(name for name in statistics if not _REQUEST_STATISTIC.fullmatch(name)),
        metadata=metadata,
        began=datetime.fromtimestamp(min(request_times), UTC) if is_dated else None,
    ).refuse_columns(errors)


def _collect_rows(entries: list[JsonObject]) -> tuple[str, dict[tuple[str, int], JsonObject]]:
    """Return the split and its rows. An instance has one entry for each metric class."""
    rows_by_split: dict[str, dict[tuple[str, int], JsonObject]] = {}
    for entry in entries:
        for statistic in entry["stats"]:
            name = statistic["name"]
            if "mean" in statistic and not (entry.get("perturbation") or name.get("perturbation")):
                rows = rows_by_split.setdefault(name.get("split", "test"), {})
                row = rows.setdefault((entry["instance_id"], entry[_TRIAL]), {})
                row[name["name"]] = statistic["mean"]
    split = "test" if "test" in rows_by_split else "valid"
    return split, rows_by_split.get(split, {})


def _read_sibling(file: InputFile, name: str) -> Any:
    paths = (file.path.with_name(name), file.path.with_name(f"{name}.gz"))
    return next((InputFile(path, name).document for path in paths if path.is_file()), None)


def _get_texts(instance: JsonObject) -> JsonObject:
    references = instance.get("references", [])
    texts = [reference["output"]["text"] for reference in references]
    targets = [entry["output"]["text"] for entry in references if "correct" in entry["tags"]]
    return {
        "question": instance["input"].get("text") or None,
        "choices": texts if len(targets) < len(texts) else None,
        "target": "\n".join(targets) or None,
    }


def _build_metadata(run_spec: JsonObject) -> LogMetadata:
    adapter = run_spec.get("adapter_spec", {})
    # The run's name also has the model, so the task is rebuilt from the scenario's arguments.
    scenario = run_spec.get("name", "").partition(":")[0]
    arguments = run_spec.get("scenario_spec", {}).get("args", {})
    suffix = ",".join(f"{key}={value}" for key, value in sorted(arguments.items()))
    return LogMetadata(
        model=adapter.get("model"),
        task=f"{scenario}:{suffix}" if suffix else scenario,
        num_fewshot=adapter.get("max_train_instances"),
        temperature=adapter.get("temperature"),
        max_tokens=adapter.get("max_tokens"),
    )


def _compare_reported_scores(
    rows: dict[tuple[str, int], JsonObject],
    statistics: list[str],
    split: str,
    summary: list[JsonObject] | None,
) -> dict[str, str]:
    """Return the error for each of `statistics` whose mean is not the one in `summary`."""
    reported = {
        entry["name"]["name"]: entry.get("mean")
        for entry in summary or ()
        if entry["name"] == {"name": entry["name"]["name"], "split": split}
    }
    errors = {}
    for name in statistics:
        mean = compute_mean(row.get(name) for row in rows.values())
        if mismatch := describe_mismatch(mean, reported.get(name)):
            errors[name] = format_aggregation_error(mismatch, name)
    return errors
