"""The instance-level files of Every Eval Ever, with the aggregate file that names them."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import PurePosixPath

from harness.errors import InputError
from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import JsonObject, prefix_keys, wrap_objects
from prereg.readers.log_metadata import LogMetadata
from prereg.readers.logs.summaries import EVERY_EVAL_EVER_KEYS
from prereg.readers.logs.validation import (
    compute_mean,
    create_incomplete_error,
    describe_mismatch,
    format_aggregation_error,
    parse_earliest_time,
)
from prereg.readers.rows import RowSource, build_locator

_SCORE = "score"
_HASH_FUNCTIONS = {"sha256": hashlib.sha256, "md5": hashlib.md5}


def matches_file(file: InputFile) -> bool:
    """Return whether `file` has instance-level records."""
    keys = {"schema_version", "evaluation_id", "model_id", "sample_id", "evaluation"}
    return keys <= file.first_object.keys()


def read_rows(file: InputFile) -> RowSource:
    """Return one row for each task, `sample_id` and epoch. A sample with an error has no score.

    The measure is `score`. If a task has several metrics, each `evaluation_result_id` is one.

    Raises:
        InputError: The file does not match the row count or the checksum in its aggregate file.
    """
    records = dict(file.iter_objects())
    aggregate = _read_aggregate(file)
    _check_integrity(file, len(records), aggregate.get("detailed_evaluation_results", {}))
    result_keys = {(r["evaluation_name"], r.get("evaluation_result_id")) for r in records.values()}
    tasks = {task for task, _ in result_keys}
    rows: dict[int, JsonObject] = {}
    rows_by_key: dict[tuple[object, ...], JsonObject] = {}
    measures: dict[str, None] = {}
    for line_number, record in records.items():
        result_id = record.get("evaluation_result_id")
        measure = result_id if result_id and len(result_keys) > len(tasks) else _SCORE
        measures[measure] = None
        row = _build_row(record)
        key = (row["task"], row["sample_id"], row.get("epoch"))
        if key not in rows_by_key or measure in rows_by_key[key]:
            rows[line_number] = rows_by_key[key] = row
        rows_by_key[key][measure] = None if record.get("error") else record["evaluation"][_SCORE]
    errors = {}
    for measure in measures:
        if mismatch := _compare_reported_score(list(records.values()), measure, aggregate):
            errors[measure] = format_aggregation_error(mismatch, measure)
    locate = build_locator(f"{file.name}, line", list(rows))
    source = wrap_objects(list(rows.values()), file.name, locate)
    return replace(
        source,
        kind="every-eval-ever",
        id_column="sample_id",
        implicit_factors=("epoch",) if "epoch" in source.columns else (),
        measures=tuple(measures),
        metadata=_build_metadata(file.first_object["model_id"], tasks, aggregate),
        began=_parse_start_time(aggregate),
    ).refuse_columns(errors)


def _build_row(record: JsonObject) -> JsonObject:
    metadata = dict(record.get("metadata") or {})
    reference = record["input"].get("reference")
    return {
        "sample_id": record["sample_id"],
        **({"epoch": metadata.pop("epoch")} if "epoch" in metadata else {}),
        "task": record["evaluation_name"],
        "question": record["input"]["raw"],
        "choices": record["input"].get("choices") or None,
        "target": ("\n".join(reference) if isinstance(reference, list) else reference) or None,
        **prefix_keys("token_usage", record.get("token_usage")),
        **prefix_keys("performance", record.get("performance")),
        **prefix_keys("metadata", metadata),
    }


def _read_aggregate(file: InputFile) -> JsonObject:
    """Return the aggregate that names `file`, from its directory or the parent directory."""
    directory = file.path.resolve().parent
    conventional_name = file.uncompressed_path.stem.removesuffix("_samples") + ".json"
    globs = (sorted(parent.glob("*.json")) for parent in (directory, directory.parent))
    for path in chain([directory / conventional_name], chain.from_iterable(globs)):
        candidate = InputFile(path, path.name)
        with suppress(InputError, OSError, UnicodeError):
            if candidate.has_keys(*EVERY_EVAL_EVER_KEYS):
                details = candidate.document.get("detailed_evaluation_results") or {}
                if PurePosixPath(details.get("file_path", "")).name == file.uncompressed_path.name:
                    return dict(candidate.document)
    return {}


def _check_integrity(file: InputFile, row_count: int, details: JsonObject) -> None:
    if row_count < (details.get("total_rows") or 0):
        cause = f"its aggregate file counts {details['total_rows']} rows and it has {row_count}"
        raise create_incomplete_error(file.name, cause)
    hash_function = _HASH_FUNCTIONS.get(details.get("hash_algorithm", ""))
    if hash_function and details.get("checksum"):
        # Git may have converted the line endings of either the original or this copy.
        contents = ["".join(file.iter_lines(newline)).encode() for newline in ("", None)]
        digests = [hash_function(data).hexdigest() for data in contents]
        if details["checksum"] not in digests:
            raise InputError(
                f"{file.name} has the checksum {digests[0][:12]}, but its aggregate file gives "
                f"{details['checksum'][:12]}. Import the file unedited."
            )


def _compare_reported_score(
    records: list[JsonObject], measure: str, aggregate: JsonObject
) -> str | None:
    """Describe the first aggregate result of `measure` that is not the mean of its records."""
    for result in aggregate.get("evaluation_results", ()):
        result_id = result.get("evaluation_result_id")
        if result_id and measure in (_SCORE, result_id):
            mean = compute_mean(
                record["evaluation"][_SCORE]
                for record in records
                if record.get("evaluation_result_id") == result_id and not record.get("error")
            )
            if mismatch := describe_mismatch(mean, result["score_details"][_SCORE]):
                return mismatch
    return None


def _build_metadata(model: str, tasks: set[str], aggregate: JsonObject) -> LogMetadata:
    result: JsonObject = next(iter(aggregate.get("evaluation_results", ())), {})
    generation = (result.get("generation_config") or {}).get("generation_args") or {}
    return LogMetadata(
        model=model,
        task=min(tasks) if len(tasks) == 1 else None,
        temperature=generation.get("temperature"),
        max_tokens=generation.get("max_tokens"),
    )


def _parse_start_time(aggregate: JsonObject) -> datetime | None:
    """Return the earliest `evaluation_timestamp`, which is a POSIX time or an ISO timestamp."""
    times = []
    for entry in (aggregate, *aggregate.get("evaluation_results", ())):
        if timestamp := entry.get("evaluation_timestamp"):
            is_posix = str(timestamp).replace(".", "", 1).isdecimal()
            times.append(
                datetime.fromtimestamp(float(timestamp), UTC)
                if is_posix
                else parse_earliest_time(timestamp)
            )
    return min(times, default=None)
