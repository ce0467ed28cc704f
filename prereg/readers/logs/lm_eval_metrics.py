"""Convert lm-eval's per-item values, which are inputs to an aggregation function, to measures.

A metric keeps its name only if the mean of its column is the score that lm-eval reports.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prereg.readers.json_objects import JsonObject
from prereg.readers.logs.validation import (
    compute_mean,
    describe_mismatch,
    format_aggregation_error,
    format_edit_error,
    to_score,
)


@dataclass(frozen=True)
class _Conversion:
    """How one kind of per-item value becomes columns.

    Attributes:
        convert: Maps a value to its columns, where "{}" in a name stands for the metric.
        error: Why the metric itself is not a column, with the same placeholder.
    """

    convert: Callable[[Any], JsonObject]
    error: str | None = None


def _compute_brier_score(value: Any) -> float:
    target, probabilities = value
    if isinstance(probabilities, str):  # lm-eval writes a NumPy array with str().
        probabilities = probabilities.strip("[]").split()
    return sum((float(p) - (index == target)) ** 2 for index, p in enumerate(probabilities))


_RATIO_TEST = "Test it with {statistic: ratio, measure: {}.total, over: {measure: {}.count}}"
_PERPLEXITY = _Conversion(
    lambda value: {"log_{}": -float(value)},
    'holds log-likelihoods, which rise as the perplexity falls. Use the measure "log_{}": its '
    "mean is the logarithm of the perplexity that lm-eval reports.",
)
_WEIGHTED_PERPLEXITY = _Conversion(
    lambda value: {"{}.total": -float(value[0]), "{}.count": value[1]},
    f"is computed from sums over all items. {_RATIO_TEST}, which is the logarithm of the "
    "perplexity that lm-eval reports.",
)
_RATIO_ERROR = f"is a ratio of sums over all items, and not a mean. {_RATIO_TEST}."
_BITS_PER_BYTE = _Conversion(
    lambda value: {"{}.total": -float(value[0]) / math.log(2), "{}.count": value[1]}, _RATIO_ERROR
)
_POOLED_OUTCOMES = _Conversion(
    lambda value: {"{}.total": sum(value), "{}.count": len(value)}, _RATIO_ERROR
)
_CLASSIFICATION = _Conversion(
    lambda value: {"{}.target": value[0], "{}.prediction": value[1]},
    'holds a target and a prediction, and no per-item score. Import the measures "{}.target" and '
    '"{}.prediction", and test them with the statistic f1 or mcc.',
)
_CORPUS_METRIC = _Conversion(
    lambda value: {},
    "holds lists or objects, and no per-item score: lm-eval aggregates them over all items with "
    "its own function. Add a per-item metric, such as exact_match, to the task.",
)
_BRIER_SCORE = _Conversion(lambda value: {"{}": _compute_brier_score(value)})
_SCALAR = _Conversion(lambda value: {})

_CONVERSIONS = {
    "perplexity": _PERPLEXITY,
    "weighted_perplexity": _WEIGHTED_PERPLEXITY,
    "bits_per_byte": _BITS_PER_BYTE,
    "brier_score": _BRIER_SCORE,
}
_DEFAULT_AGGREGATIONS = {
    **dict.fromkeys(("acc", "acc_norm", "acc_bytes", "acc_mutual_info", "exact_match"), "mean"),
    **dict.fromkeys(("word_perplexity", "byte_perplexity"), "weighted_perplexity"),
}


def convert_metrics(
    rows: list[JsonObject], metrics: list[str], config: JsonObject, scores: JsonObject
) -> tuple[list[str], dict[str, str]]:
    """Add the columns of each of `metrics` to `rows`, in place.

    Args:
        config: The task's entry in the results file's `configs`. It is empty without that file.
        scores: The task's entry in the results file's `results`.

    Returns:
        The columns whose mean is a reported score, and the error for each metric that is not one.
    """
    aggregations = {
        str(entry.get("metric")): entry.get("aggregation")
        for entry in config.get("metric_list") or ()
    }
    measures, errors = [], {}
    for metric in metrics:
        scored_rows = [row for row in rows if row.get(metric) is not None]
        aggregation = aggregations.get(metric) or _DEFAULT_AGGREGATIONS.get(metric, metric)
        conversion = _select_conversion(str(aggregation), [row[metric] for row in scored_rows])
        for row in scored_rows:
            columns = conversion.convert(row[metric])
            row |= {name.replace("{}", metric): value for name, value in columns.items()}
        if conversion.error:
            errors[metric] = conversion.error.replace("{}", metric)
            if conversion is _PERPLEXITY:
                measures.append(f"log_{metric}")
        elif mismatch := _compare_reported_scores(scored_rows, metric, scores):
            is_custom = aggregation not in ("mean", "nanmean", "brier_score")
            errors[metric] = (
                format_aggregation_error(mismatch, metric)
                if is_custom
                else format_edit_error(mismatch)
            )
        elif compute_mean(row[metric] for row in scored_rows) is not None:
            measures.append(metric)
    return measures, errors


def _select_conversion(aggregation: str, values: list[Any]) -> _Conversion:
    if aggregation in _CONVERSIONS:
        return _CONVERSIONS[aggregation]
    if not any(isinstance(value, list | dict) for value in values):
        return _SCALAR
    if not all(isinstance(value, list) for value in values):
        return _CORPUS_METRIC
    elements = [element for value in values for element in value]
    # IFEval logs one truth value for each instruction, and pools them over all prompts.
    if "agg_inst_level_acc" in aggregation or aggregation.startswith("inst_level_"):
        return _POOLED_OUTCOMES
    are_pairs = all(len(value) == 2 for value in values)
    are_classes = all(isinstance(to_score(element), float) for element in elements)
    is_classification = "f1" in aggregation or aggregation in ("mcc", "matthews_corrcoef")
    return _CLASSIFICATION if are_pairs and are_classes and is_classification else _CORPUS_METRIC


def _compare_reported_scores(rows: list[JsonObject], metric: str, scores: JsonObject) -> str | None:
    """Describe the first filter under which the mean of `metric` is not the reported score."""
    reported = {
        key.partition(",")[2]: score
        for key, score in scores.items()
        if key.startswith(f"{metric},")
    }
    values_by_filter = defaultdict(list)
    for row in rows:
        # An old log has no `filter` field, and only the rows of its task's one filter.
        values_by_filter[row.get("filter") or next(iter(reported), "")].append(row[metric])
    mismatches = (
        describe_mismatch(compute_mean(values), reported.get(filter_name))
        for filter_name, values in values_by_filter.items()
    )
    return next(filter(None, mismatches), None)
