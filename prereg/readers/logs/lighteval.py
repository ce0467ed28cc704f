"""The Parquet files that lighteval writes with `--save-details`."""

import re
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import JsonObject, prefix_keys, wrap_objects
from prereg.readers.log_metadata import LogMetadata
from prereg.readers.logs.summaries import LIGHTEVAL_KEYS
from prereg.readers.logs.validation import (
    compute_mean,
    create_incomplete_error,
    describe_mismatch,
    format_aggregation_error,
    format_edit_error,
    parse_file_name_time,
)
from prereg.readers.parquet_pandas import read_parquet
from prereg.readers.rows import RowSource, build_locator

_FILE_NAME = re.compile(r"details_.+_(?P<time>\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(\.\d+)?)")
_BATCH_ROWS = 256


def matches_file(file: InputFile) -> bool:
    """Return whether `file` is a details file, as lighteval 0.13 writes it."""
    is_parquet = file.path.suffix.lower() == ".parquet"
    return is_parquet and {"doc", "metric", "model_response"} <= set(read_parquet(file).columns)


def read_rows(file: InputFile) -> RowSource:
    """Return one row for each `doc.id`, with a column for each metric.

    Raises:
        InputError: The file has no rows.
    """
    rows, metrics, task_name = _collect_rows(file)
    name_match = _FILE_NAME.fullmatch(file.path.stem)
    results, output_directory = (
        _read_results(file.path, name_match["time"]) if name_match else ({}, None)
    )
    config = results.get("config_general", {})
    began, reasons = None, []
    if name_match and results:
        # `start_time` is from a monotonic clock, and the file's name has the local end time.
        duration = timedelta(seconds=float(config["total_evaluation_time_secondes"]))
        began = parse_file_name_time(name_match["time"]) - duration
    if not _has_private_cache(config, output_directory):
        reasons.append(
            "lighteval reuses cached responses, and its cache_dir is not inside an output "
            "directory that holds only this run"
        )
    errors = _compare_reported_scores(rows, metrics, results, task_name)
    locate = build_locator(f"{file.name}, doc.id", [row["doc.id"] for row in rows])
    return replace(
        wrap_objects(rows, file.name, locate),
        kind="lighteval",
        id_column="doc.id",
        measures=tuple(metrics),
        metadata=_build_metadata(config, task_name),
        began=began,
        predating_reasons=tuple(reasons),
    ).refuse_columns(errors)


def _collect_rows(file: InputFile) -> tuple[list[JsonObject], list[str], str]:
    """Return the rows, the metrics and the task. An item has one detail per sampling method."""
    rows: list[JsonObject] = []
    rows_by_id: dict[str, JsonObject] = {}
    metrics: dict[str, None] = {}
    task_name = None
    for batch in read_parquet(file, _BATCH_ROWS).iter_batches(["doc", "metric"]):
        documents, metric_values = (array.to_pylist() for array in batch.arrays.values())
        for document, values in zip(documents, metric_values, strict=True):
            task_name = document["task_name"]
            scores = {name: value for name, value in values.items() if value is not None}
            metrics |= dict.fromkeys(scores)
            row = rows_by_id.get(document["id"])
            if row is None or row.keys() & scores.keys():
                row = rows_by_id[document["id"]] = _build_row(document)
                rows.append(row)
            row |= scores
    if task_name is None:
        raise create_incomplete_error(file.name, "it has no rows")
    return rows, list(metrics), task_name


def _build_row(document: JsonObject) -> JsonObject:
    choices, gold_index = document.get("choices") or [], document.get("gold_index")
    gold_indices = gold_index if isinstance(gold_index, list) else [gold_index]
    texts = [str(choice).strip() for choice in choices]
    targets = [text for index, text in enumerate(texts) if index in gold_indices]
    return {
        "doc.id": document["id"],
        "task": _split_task_name(document["task_name"])[0],
        "question": document.get("original_query") or document["query"],
        "choices": texts if len(targets) < len(texts) else None,
        "target": "\n".join(targets) or None,
        **prefix_keys("doc.specific", document.get("specific")),
    }


def _split_task_name(task_name: str) -> tuple[str, int | None]:
    """Split a name such as "anli:r1|5" into the task and the number of shots."""
    task, _, shots = task_name.rpartition("|")
    return (task, int(shots)) if task and shots.isdecimal() else (task_name, None)


def _read_results(path: Path, timestamp: str) -> tuple[JsonObject, Path | None]:
    """Return the results and the output directory. `path` is OUTPUT/details/MODEL/TIME/FILE."""
    path = path.resolve()
    for directory in path.parents[1:]:
        if directory.name == "details":
            model = path.parent.parent.relative_to(directory)
            results_path = directory.parent / "results" / model / f"results_{timestamp}.json"
            results = InputFile(results_path, results_path.name)
            if results_path.is_file() and results.has_keys(*LIGHTEVAL_KEYS):
                return results.document, directory.parent
    return {}, None


def _has_private_cache(config: JsonObject, output_directory: Path | None) -> bool:
    cache_directory = Path(config.get("model_config", {}).get("cache_dir") or "")
    if not (cache_directory.is_absolute() and output_directory):
        return False
    run_count = len(list((output_directory / "results").rglob("results_*.json")))
    return run_count == 1 and cache_directory.resolve().is_relative_to(output_directory)


def _build_metadata(config: JsonObject, task_name: str) -> LogMetadata:
    model_config = config.get("model_config", {})
    generation = model_config.get("generation_parameters", {})
    task, shot_count = _split_task_name(task_name)
    seed = generation.get("seed")
    return LogMetadata(
        model=config.get("model_name"),
        revision=model_config.get("revision"),
        task=task,
        num_fewshot=shot_count,
        temperature=generation.get("temperature"),
        max_tokens=generation.get("max_new_tokens"),
        seed=model_config.get("seed") if seed is None else seed,
    )


def _compare_reported_scores(
    rows: list[JsonObject], metrics: list[str], results: JsonObject, task_name: str
) -> dict[str, str]:
    """Return the error for each of `metrics` whose mean is not the reported score."""
    reported = results.get("results", {}).get(task_name, {})
    definitions = results.get("config_tasks", {}).get(task_name, {}).get("metrics", [])
    mean_metrics = [
        entry["metric_name"] for entry in definitions if entry["corpus_level_fn"] == "mean"
    ]
    errors = {}
    for metric in metrics:
        mean = compute_mean(row.get(metric) for row in rows)
        mismatch = describe_mismatch(mean, reported.get(metric))
        if mean is None:
            errors[metric] = "has no per-item score: lighteval computes it over all items."
        elif mismatch and metric in mean_metrics:
            errors[metric] = format_edit_error(mismatch)
        elif mismatch:
            errors[metric] = format_aggregation_error(mismatch, metric)
    return errors
