"""Inspect's score values and epoch reducers as columns."""

from collections import defaultdict
from typing import Any

from prereg.readers.json_objects import JsonObject, prefix_keys
from prereg.readers.logs.validation import (
    compute_mean,
    describe_mismatch,
    format_aggregation_error,
    to_score,
)

# This is Inspect's `value_to_float`, except that Inspect counts any other text as 0.
_GRADES = {"C": 1.0, "I": 0.0, "P": 0.5, "N": 0.0}
_WORDS = {"yes": 1.0, "no": 0.0}
_MEAN_REDUCER = "mean"
_MEAN_METRICS = {"accuracy", "mean"}


def flatten_score(scorer: str, value: Any) -> JsonObject:
    """Return the columns of a score `value`: `scorer`, or `scorer`.KEY for each of its keys."""
    columns = prefix_keys(scorer, value) if isinstance(value, dict) else {scorer: value}
    return {column: _parse_grade(grade) for column, grade in columns.items()}


def get_reducers(header: JsonObject) -> tuple[str, ...]:
    """Return the names of the epoch reducers in the log's `header`. The default is the mean."""
    return tuple(header["eval"].get("config", {}).get("epochs_reducer") or [_MEAN_REDUCER])


def apply_reducers(
    header: JsonObject, rows: list[JsonObject], score_columns: list[str]
) -> tuple[list[str], dict[str, str], dict[str, str]]:
    """Add a column SCORE_REDUCER to `rows`, in place, for each reducer other than the mean.

    It holds the item's reduced score from the log, in the row of each scored epoch.

    Returns:
        The columns whose mean is Inspect's score, the notes on the other `score_columns`, and
        the error for each column that contradicts the reported score.
    """
    reducers = get_reducers(header)
    has_epochs = len({row["epoch"] for row in rows}) > 1
    is_unreduced = header["eval"].get("config", {}).get("epochs_reducer") == []
    measures, notes, errors = [], {}, {}
    for reducer in reducers:
        reduced_scores = _get_reduced_scores(header, reducer)
        for column in score_columns:
            measure = column if reducer == _MEAN_REDUCER else f"{column}_{reducer}"
            if measure != column:
                for row in rows:
                    if row.get(column) is not None:
                        row[measure] = reduced_scores[row["id"]].get(column)
                if _MEAN_REDUCER not in reducers and has_epochs:
                    notes[column] = (
                        f'"{column}" is the score of one epoch. Inspect combines epochs with the '
                        f'reducer {reducer}, and its score is the measure "{measure}".'
                    )
            mean = _compute_score(rows, measure, is_unreduced)
            reported = _get_reported_mean(header, column, reducer)
            if mismatch := describe_mismatch(mean, reported):
                errors[measure] = format_aggregation_error(mismatch, measure)
            elif mean is not None:
                measures.append(measure)
    return measures, notes, errors


def _parse_grade(value: Any) -> Any:
    return _GRADES.get(value, _WORDS.get(value.lower(), value)) if isinstance(value, str) else value


def _get_reduced_scores(header: JsonObject, reducer: str) -> dict[Any, JsonObject]:
    """Return the score columns of each sample id, as the log's own `reductions` give them."""
    scores: dict[Any, JsonObject] = defaultdict(dict)
    reductions = header.get("reductions") or (header.get("results") or {}).get("sample_reductions")
    for reduction in reductions or ():
        if _get_reducer_name(reduction) == reducer:
            for sample in reduction["samples"]:
                scores[sample["sample_id"]] |= flatten_score(reduction["scorer"], sample["value"])
    return scores


def _get_reducer_name(entry: JsonObject) -> str:
    """Return the reducer of a reduction or a reported score. A log omits the default's name."""
    return str(entry.get("reducer") or _MEAN_REDUCER)


def _get_reported_mean(header: JsonObject, column: str, reducer: str) -> Any:
    for score in (header.get("results") or {}).get("scores") or ():
        scorer = score.get("scorer", score["name"])
        reported_column = scorer if score["name"] == scorer else f"{scorer}.{score['name']}"
        if (reported_column, _get_reducer_name(score)) == (column, reducer):
            for key, metric in score["metrics"].items():
                # A custom metric has a package prefix, or returns several values as a group.
                names = {metric.get("name", key), metric.get("group") or key}
                if names <= _MEAN_METRICS and not (metric.get("params") or metric.get("options")):
                    return metric["value"]
    return None


def _compute_score(rows: list[JsonObject], column: str, is_unreduced: bool) -> float | None:
    """Return the mean of the items' means, or of all rows if `is_unreduced`.

    Returns None if a grade is not a number.
    """
    values_by_id = defaultdict(list)
    for row in rows:
        value = row.get(column)
        if isinstance(value, str | list) and to_score(value) is None:
            return None
        values_by_id[row["id"], row["epoch"] if is_unreduced else None].append(value)
    return compute_mean(map(compute_mean, values_by_id.values()))
