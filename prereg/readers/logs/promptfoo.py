"""The JSON file that `promptfoo eval --output` writes, in version 3 of its format."""

import json
from collections import Counter, defaultdict
from dataclasses import replace

from harness.errors import InputError
from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import JsonObject, prefix_keys, wrap_objects
from prereg.readers.log_metadata import LogMetadata
from prereg.readers.logs.validation import (
    create_incomplete_error,
    describe_mismatch,
    format_edit_error,
    parse_earliest_time,
)
from prereg.readers.rows import RowSource, build_locator

_SUPPORTED_VERSION = 3
_PROVIDER_ERROR = 2  # The value of `failureReason` when no assertion could be evaluated.
_COUNT_KEYS = ("testPassCount", "testFailCount", "testErrorCount")


def matches_file(file: InputFile) -> bool:
    """Return whether `file` is promptfoo's output."""
    summary = file.document["results"] if file.has_keys("results") else None
    return isinstance(summary, dict) and {"version", "results", "stats"} <= summary.keys()


def read_rows(file: InputFile) -> RowSource:
    """Return one row for each test, provider and prompt. A provider's error has null scores.

    Raises:
        InputError: The format's version is unsupported, or results are missing.
    """
    summary = file.document["results"]
    if summary["version"] != _SUPPORTED_VERSION:
        raise InputError(
            f"{file.name} has version {summary['version']} of promptfoo's format; expected "
            f"{_SUPPORTED_VERSION}. Run it with a current promptfoo, or export a CSV."
        )
    results = sorted(summary["results"], key=lambda row: (row["testIdx"], row["promptIdx"]))
    errors = _compare_reported_counts(results, summary["prompts"], file.name)
    repeats = _index_repeats(results)
    rows = [_build_row(result) | repeats.get(result["testIdx"], {}) for result in results]
    providers = {result["provider"]["id"] for result in results}
    labels = [f"{result['testIdx']}, promptIdx {result['promptIdx']}" for result in results]
    return replace(
        wrap_objects(rows, file.name, build_locator(f"{file.name}, testIdx", labels)),
        kind="promptfoo",
        id_column="testIdx",
        implicit_factors=("repeat",) if repeats else (),
        measures=("success", "score"),
        metadata=LogMetadata(model=providers.pop() if len(providers) == 1 else None),
        began=parse_earliest_time(summary["timestamp"]),
        predating_reasons=_get_predating_reasons(results),
    ).refuse_columns(errors)


def _build_row(result: JsonObject) -> JsonObject:
    is_error = result.get("failureReason") == _PROVIDER_ERROR
    variables = result.get("vars") or {}
    texts = [value for _, value in sorted(variables.items()) if isinstance(value, str)]
    usage = (result.get("response") or {}).get("tokenUsage") or {}
    return {
        "testIdx": result["testIdx"],
        "provider": result["provider"].get("label") or result["provider"]["id"],
        "prompt": result["prompt"].get("label"),
        "promptIdx": result["promptIdx"],
        "success": None if is_error else result["success"],
        "score": None if is_error else result["score"],
        **prefix_keys("namedScores", result.get("namedScores")),
        "latencyMs": result.get("latencyMs"),
        "cost": result.get("cost"),
        **prefix_keys("tokenUsage", usage),
        "question": "\n".join(texts) or None,
        **prefix_keys("vars", variables),
        **prefix_keys("metadata", result["testCase"].get("metadata")),
    }


def _index_repeats(results: list[JsonObject]) -> dict[int, JsonObject]:
    """Map each `testIdx` to its test's first index and a `repeat`, if every test is repeated.

    `--repeat` gives each repetition a new index, but repetitions are not independent items.
    """
    indices_by_test: dict[str, dict[int, None]] = defaultdict(dict)
    for result in {result["testIdx"]: result for result in results}.values():
        test = json.dumps([result["testCase"], result.get("vars")], sort_keys=True)
        indices_by_test[test][result["testIdx"]] = None
    repeat_counts = set(map(len, indices_by_test.values()))
    if min(repeat_counts, default=1) == 1:
        return {}
    return {
        index: {"testIdx": min(indices), "repeat": repeat}
        for indices in indices_by_test.values()
        for repeat, index in enumerate(indices)
    }


def _compare_reported_counts(
    results: list[JsonObject], prompts: list[JsonObject], name: str
) -> dict[str, str]:
    """Return the errors for `success` and `score`, where their totals are not the reported ones."""
    row_counts = Counter(result["promptIdx"] for result in results)
    errors = {}
    for index, prompt in enumerate(prompts):
        metrics, row_count = prompt["metrics"], row_counts[index]
        if row_count < (test_count := sum(metrics.get(key, 0) for key in _COUNT_KEYS)):
            cause = f"promptIdx {index} counts {test_count} tests and has {row_count} results"
            raise create_incomplete_error(name, cause)
        for column, key in (("success", "testPassCount"), ("score", "score")) if row_count else ():
            total = sum(result[column] for result in results if result["promptIdx"] == index)
            if mismatch := describe_mismatch(total / row_count, metrics[key] / row_count):
                errors[column] = format_edit_error(mismatch)
    return errors


def _get_predating_reasons(results: list[JsonObject]) -> tuple[str, ...]:
    reasons = []
    if any((result.get("response") or {}).get("cached") for result in results):
        reasons.append("it has responses from promptfoo's cache, which --no-cache turns off")
    gradings = (result.get("gradingResult") or {} for result in results)
    components = (entry for grading in gradings for entry in grading.get("componentResults") or ())
    if any((component.get("assertion") or {}).get("type") == "human" for component in components):
        reasons.append("its scores were edited after the evaluation")
    return tuple(reasons)
